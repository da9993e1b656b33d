//! The watch and an encoder, with a registry and a clock that a test moves by hand.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use outbox_model::Lsn;
use outbox_schemas::{SchemaText, schema_id};

use super::*;
use crate::{
    kafka::Position,
    ports::{Clock, RegisteredSchema, SchemaRegistry},
};

/// Every subject has the same versions, and each version's id is its number.
struct World {
    now: Cell<Instant>,
    versions: RefCell<Vec<&'static str>>,
    is_down: Cell<bool>,
    /// Answers are made at once, and held back on their way.
    is_slow: Cell<bool>,
    requests: Cell<usize>,
}

async fn until(holds: impl Fn() -> bool) {
    poll_fn(|_| if holds() { Poll::Ready(()) } else { Poll::Pending }).await;
}

impl Clock for World {
    fn now(&self) -> Instant {
        self.now.get()
    }

    fn wall_time(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH
    }

    fn random(&self) -> u32 {
        0
    }

    async fn sleep_until(&self, time: Instant) {
        until(|| self.now() >= time).await;
    }

    async fn yield_now(&self) {}
}

impl SchemaRegistry for World {
    async fn version(
        &self,
        _: &str,
        number: Option<u32>,
    ) -> Result<Option<RegisteredSchema>, Problem> {
        self.requests.update(|count| count + 1);
        self.ping().await?;
        let version = number.unwrap_or(self.versions.borrow().len() as u32);
        let text = self.schema("", version).await?;
        until(|| !self.is_slow.get()).await;
        Ok(text.map(|text| RegisteredSchema { id: version, version, text }))
    }

    async fn schema(&self, _: &str, id: u32) -> Result<Option<SchemaText>, Problem> {
        let schema = self.versions.borrow().get((id as usize).wrapping_sub(1)).copied();
        Ok(schema.map(|schema| SchemaText { schema: schema.into(), ..SchemaText::default() }))
    }

    async fn ping(&self) -> Result<(), Problem> {
        if self.is_down.get() { Err(Problem::new(Reason::RegistryUnreachable, "")) } else { Ok(()) }
    }
}

#[derive(Debug, PartialEq)]
enum Fate {
    Encoded(u32),
    Waits,
    Bad,
    Stopped(Reason),
}
use Fate::*;

struct Rig {
    world: Rc<World>,
    watch: Pin<Box<dyn Future<Output = ()>>>,
    encoder: ValueEncoder,
}

const INT: &str = r#""int""#;
const INT_OR_STRING: &str = r#"["int", "string"]"#;

impl Rig {
    fn new(pinned: Option<u32>, versions: &[&'static str]) -> Self {
        let world = Rc::new(World {
            now: Instant::now().into(),
            versions: versions.to_vec().into(),
            is_down: false.into(),
            is_slow: false.into(),
            requests: 0.into(),
        });
        let subjects = Rc::new(Subjects::new(pinned));
        let (encoder, seen) = (ValueEncoder::new(subjects.clone()), world.clone());
        let watch = Box::pin(async move { match watch(&subjects, &*seen, &*seen).await {} });
        Self { world, watch, encoder }
    }

    fn pass(&mut self, seconds: u64) {
        self.world.now.update(|now| now + Duration::from_secs(seconds));
        assert!(self.watch.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }

    /// Offers the streamed event `index` for as long as that leads anywhere. 0 stands for a row of a page.
    fn offer(&mut self, index: u64, json: &str) -> Fate {
        let streamed = (index > 0).then_some(Position { commit: Lsn(1), index });
        loop {
            match self.encoder.encode(("s", json.as_bytes()), streamed, self.world.now()) {
                Ok(Encoding::Done(out)) => return Encoded(schema_id(out.value()).unwrap()),
                Ok(Encoding::Bad(_)) => return Bad,
                Err(problem) => return Stopped(problem.reason),
                Ok(Encoding::Later) => self.pass(0),
            }
            if pin!(self.encoder.answered())
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
            {
                return Waits;
            }
        }
    }
}

#[test]
fn a_new_version_is_used_within_a_minute_and_at_once_by_an_event_that_needs_it() {
    let mut rig = Rig::new(None, &[INT]);
    assert_eq!([rig.offer(1, "1"), rig.offer(2, "\"a\"")], [Encoded(1), Bad]);
    rig.world.versions.borrow_mut().push(INT_OR_STRING);
    assert_eq!([rig.offer(2, "\"a\""), rig.offer(3, "1")], [Encoded(2), Encoded(2)]);
    rig.world.versions.borrow_mut().push(INT);
    assert_eq!((rig.offer(4, "1"), rig.world.requests.get()), (Encoded(2), 3));
    rig.pass(31);
    assert_eq!((rig.offer(5, "1"), rig.world.requests.get()), (Encoded(3), 4));
}

#[test]
fn an_answer_from_before_the_event_does_not_make_it_bad() {
    let mut rig = Rig::new(None, &[INT]);
    assert_eq!(rig.offer(1, "1"), Encoded(1));
    rig.world.is_slow.set(true);
    rig.pass(31);
    rig.world.versions.borrow_mut().push(INT_OR_STRING);
    assert_eq!([rig.offer(2, "1"), rig.offer(3, "\"a\"")], [Encoded(1), Waits]);
    rig.world.is_slow.set(false);
    assert_eq!(rig.offer(3, "\"a\""), Encoded(2));
}

#[test]
fn trouble_at_the_registry_makes_no_event_bad_and_stops_none_that_fits() {
    let mut rig = Rig::new(None, &[]);
    assert_eq!(rig.offer(1, "1"), Stopped(Reason::SubjectMissing));
    rig.world.versions.borrow_mut().push(INT);
    assert_eq!(rig.offer(1, "1"), Encoded(1));

    rig.world.is_down.set(true);
    rig.pass(3600);
    assert_eq!(
        [rig.offer(2, "1"), rig.offer(3, "[]")],
        [Encoded(1), Stopped(Reason::RegistryUnreachable)]
    );
    rig.world.is_down.set(false);
    rig.world.versions.borrow_mut().push(r#""Undefined""#);
    assert_eq!(
        [rig.offer(3, "[]"), rig.offer(4, "1")],
        [Stopped(Reason::SchemaUnusable), Encoded(1)]
    );

    rig.world.versions.borrow_mut().clear();
    rig.pass(31);
    assert_eq!(rig.offer(5, "1"), Stopped(Reason::SubjectMissing));
}

#[test]
fn a_pinned_version_judges_alone() {
    let mut rig = Rig::new(Some(1), &[INT, INT_OR_STRING]);
    assert_eq!(rig.offer(1, "1"), Encoded(1));
    rig.world.is_down.set(true);
    assert_eq!(rig.offer(2, "\"a\""), Bad);
}

#[test]
fn the_rows_of_one_page_share_a_lookup() {
    let mut rig = Rig::new(None, &[INT]);
    assert_eq!([rig.offer(0, "[]"), rig.offer(0, "\"a\"")], [Bad, Bad]);
    assert_eq!(rig.world.requests.get(), 1);
    rig.world.versions.borrow_mut().push(INT_OR_STRING);
    rig.encoder.begin();
    assert_eq!(rig.offer(0, "\"a\""), Encoded(2));
}
