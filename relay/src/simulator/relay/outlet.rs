//! A producer, and the dispatcher that it reports to.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason};
use outbox_postgres::state::Bookmark;

use super::Relay;
use crate::{
    core::{Dispatcher, Record, Refusal, Sink},
    simulator::{
        application::{LARGE_BYTES, POISON},
        kafka::{Request, Sent},
        world::World,
    },
};

/// For a commit, for a request while Kafka is down, and between two probes.
const TIMEOUT: Duration = Duration::from_secs(10);
const GIVE_UP: Duration = Duration::from_secs(30);
/// Shorter than the relay's, so that it often meets other things.
const REFRESH: Duration = Duration::from_secs(8);

pub struct Client<'w, 'a> {
    world: &'w World<'a>,
    relay: &'w Relay,
    producer: usize,
    pub era: Option<u32>,
}

impl Sink for Client<'_, '_> {
    fn send(
        &mut self,
        ticket: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), Refusal> {
        let event = str::from_utf8(record.id).unwrap().parse().unwrap();
        let sent = Sent {
            event,
            ticket,
            partition: partition * 2 + usize::from(record.topic.ends_with('a')),
            is_poison: record.value.is_some_and(|value| value.starts_with(POISON.as_bytes())),
            era: self.era,
        };
        self.world.run.log(format_args!("{}: sends event {event}", self.relay.name));
        self.world.kafka.borrow_mut().producer(self.producer).send(sent)?;
        self.relay.sent.borrow_mut().push(event);
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        LARGE_BYTES
    }
}

impl Drop for Client<'_, '_> {
    fn drop(&mut self) {
        self.world.kafka.borrow_mut().disconnect(self.producer);
    }
}

pub struct Outlet<'w, 'a> {
    pub dispatcher: Dispatcher,
    pub client: Client<'w, 'a>,
    /// It needs no transactions, or has fenced its predecessors.
    is_open: bool,
    /// The group's offset, as last stored or read.
    offset: Option<u64>,
    requested_at: Option<Instant>,
    committed_at: Option<Instant>,
    asked_at: Option<Instant>,
    /// The lookup under way will never return.
    is_lookup_lost: bool,
    heard_at: Option<Instant>,
    lost_at: Option<Instant>,
}

fn unreachable(what: &str) -> Problem {
    Problem::new(Reason::KafkaUnreachable, what)
}

impl<'w, 'a> Outlet<'w, 'a> {
    pub fn new(world: &'w World<'a>, relay: &'w Relay, bookmark: Option<Bookmark>) -> Self {
        let exactly_once = world.setup.exactly_once;
        Self {
            dispatcher: if exactly_once {
                Dispatcher::transactional(bookmark)
            } else {
                Dispatcher::default()
            },
            client: Client {
                world,
                relay,
                producer: world.kafka.borrow_mut().connect(),
                era: None,
            },
            is_open: !exactly_once,
            offset: None,
            requested_at: None,
            committed_at: None,
            asked_at: None,
            is_lookup_lost: false,
            heard_at: None,
            lost_at: None,
        }
    }

    pub fn parts(&mut self) -> (&mut Dispatcher, &mut Client<'w, 'a>) {
        (&mut self.dispatcher, &mut self.client)
    }

    /// Tells the dispatcher what Kafka has said since the last tick.
    pub fn listen(&mut self) -> Result<(), Problem> {
        self.listen_while(false)
    }

    fn listen_while(&mut self, preparing: bool) -> Result<(), Problem> {
        let now = self.client.world.run.now();
        let heard = self.hear(preparing, now);
        if let Err(problem) = &heard {
            self.heard_at = None;
            let since = self.lost_at.unwrap_or(now);
            self.lost_at = (problem.reason == Reason::KafkaUnreachable).then_some(since);
            if self.lost_at.is_some_and(|since| now - since >= GIVE_UP) {
                self.dispatcher.fail(problem.clone());
            }
        }
        heard
    }

    fn hear(&mut self, preparing: bool, now: Instant) -> Result<(), Problem> {
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)?;
        if self.dispatcher.is_spoiled() {
            self.replace_producer();
        }
        let has_reports = self.take_reports(now);
        if has_reports {
            (self.heard_at, self.lost_at) = (Some(now), None);
        }
        if self.client.world.setup.exactly_once && self.dispatcher.failure().is_none() {
            self.conclude(preparing, now);
            self.request_what_is_due(now);
        }
        self.look_up(now)?;
        if !has_reports && self.dispatcher.stalls_at().is_some_and(|at| at <= now) {
            return Err(unreachable(&self.dispatcher.stall_cause()));
        }
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)
    }

    fn take_reports(&mut self, now: Instant) -> bool {
        let reports = self.client.world.kafka.borrow_mut().reports(self.client.producer);
        reports
            .into_iter()
            .map(|(ticket, outcome)| self.dispatcher.report(ticket, outcome, now))
            .count()
            > 0
    }

    fn look_up(&mut self, now: Instant) -> Result<(), Problem> {
        let (world, wanted) = (self.client.world, self.dispatcher.wanted_topic());
        if !self.is_open || (wanted.is_none() && self.was_heard_lately() && self.asked_at.is_none())
        {
            return Ok(());
        }
        let (mut kafka, wanted) = (world.kafka.borrow_mut(), wanted.map(String::from));
        let asked_at = *self.asked_at.get_or_insert(now);
        self.dispatcher.asked(now);
        self.is_lookup_lost = self.is_lookup_lost || kafka.loses_this_request();
        if self.is_lookup_lost {
            return Ok(());
        }
        if kafka.is_up() {
            (self.asked_at, self.heard_at) = (None, Some(now));
            self.dispatcher.answered();
            if let Some(topic) = wanted.filter(|_| !kafka.omits_topics()) {
                self.dispatcher.learn(&topic, Ok(world.setup.partitions), now);
            }
        } else if now - asked_at >= TIMEOUT {
            self.asked_at = None;
            self.dispatcher.answered();
            return Err(unreachable("a lookup has timed out"));
        }
        Ok(())
    }

    fn request_what_is_due(&mut self, now: Instant) {
        if self.requested_at.is_some()
            || self.dispatcher.failure().is_some()
            || self.dispatcher.is_spoiled()
        {
            return;
        }
        let mut request = Some(Request::Open);
        if self.is_open {
            if self.offset.is_some() && self.committed_at.is_none_or(|at| now - at >= REFRESH) {
                self.dispatcher.refresh_bookmark("a", now);
            }
            let offset = self.offset.unwrap_or_default() + 1;
            request =
                self.dispatcher.due_commit(now).map(|due| Request::Commit((offset, due.bookmark)));
        } else {
            self.dispatcher.asked(now);
        }
        self.requested_at = request.and(Some(now));
        self.client.world.kafka.borrow_mut().producer(self.client.producer).request = request;
    }

    fn conclude(&mut self, preparing: bool, now: Instant) {
        let Some(requested_at) = self.requested_at else { return };
        let failed = |cause| Problem::new(Reason::TransactionFailed, cause);
        let answer =
            self.client.world.kafka.borrow_mut().producer(self.client.producer).answer.take();
        match answer {
            // Only the dispatcher bounds the opening of a producer.
            None if !self.is_open || now - requested_at < TIMEOUT => return,
            None => self.dispatcher.fail(unreachable("a request has timed out")),
            Some(Err(())) => self.dispatcher.fail(failed("the producer is fenced")),
            Some(Ok(stored)) => {
                let (offset, bookmark) = stored.unzip();
                let has_moved = std::mem::replace(&mut self.offset, offset) != offset;
                if std::mem::replace(&mut self.is_open, true) {
                    self.committed_at = Some(now);
                    self.dispatcher.committed();
                } else if let Some(bookmark) = bookmark.filter(|_| has_moved) {
                    self.dispatcher.set_bookmark(bookmark);
                    if !preparing {
                        self.dispatcher
                            .fail(failed("another relay has written to Kafka meanwhile"));
                    }
                }
            }
        }
        (self.requested_at, self.heard_at) = (None, Some(now));
        if self.asked_at.is_none() {
            self.dispatcher.answered();
        }
    }

    fn replace_producer(&mut self) {
        let Client { world, relay, era, .. } = self.client;
        let producer = world.kafka.borrow_mut().connect();
        self.client = Client { world, relay, producer, era };
        self.dispatcher.start_over();
        (self.is_open, self.is_lookup_lost) = (!world.setup.exactly_once, false);
        (self.requested_at, self.asked_at, self.lost_at) = (None, None, None);
    }

    pub async fn drain(&mut self) -> Result<(), Problem> {
        while !self.dispatcher.is_idle() {
            self.client.world.run.pause().await;
            self.listen()?;
        }
        Ok(())
    }

    fn was_heard_lately(&self) -> bool {
        self.heard_at.is_some_and(|at| self.client.world.run.now() - at < TIMEOUT)
    }

    pub fn is_prepared(&self) -> bool {
        self.dispatcher.is_idle()
            && self.dispatcher.failure().is_none()
            && !self.dispatcher.is_spoiled()
            && self.is_open
            && self.dispatcher.wanted_topic().is_none()
            && self.was_heard_lately()
    }

    pub async fn prepare(&mut self) -> Result<(), Problem> {
        let (run, began) = (self.client.world.run, self.client.world.run.now());
        if self.dispatcher.failure().is_some() {
            self.take_reports(began);
            self.replace_producer();
        }
        self.dispatcher.hold(began);
        while !self.is_prepared() {
            self.listen_while(true)?;
            run.pause().await;
        }
        self.dispatcher.release();
        self.lost_at = None;
        Ok(())
    }
}
