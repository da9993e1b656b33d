//! The machine of one relay: what can be seen of its process from outside, and done to it.

use std::{
    cell::{Cell, RefCell},
    pin::Pin,
    rc::{Rc, Weak},
    task::{Context, Waker},
    time::{Duration, Instant},
};

use outbox_crds::{Reason, status::Role};
use outbox_engine::{Identity, Relay};
use outbox_model::StandbyWait;

use crate::{kafka::Source, ports::Surroundings, world::World};

/// How long the program lets a stop take.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Host {
    pub name: &'static str,
    relay: RefCell<Weak<Relay<Surroundings>>>,
    pub flowing_since: Cell<Option<Instant>>,
    /// Since when an open stream has not been read.
    pub unread_since: Cell<Option<Instant>>,
    /// When the process is killed, unless it has ended by then.
    pub killed_at: Cell<Option<Instant>>,
    pub frozen_until: Cell<Instant>,
    /// What the leader's replication connection is giving.
    pub source: Cell<Source>,
    /// The events that it has handed to Kafka, and is to report if a failover undoes them.
    pub sent: RefCell<Vec<usize>>,
    reason: Cell<Reason>,
}

/// A relay's memory, which is gone when this is dropped.
pub type Process = Option<Pin<Box<dyn Future<Output = ()>>>>;

impl Host {
    pub fn new(name: &'static str, now: Instant) -> Self {
        Self {
            name,
            relay: RefCell::default(),
            flowing_since: None.into(),
            unread_since: None.into(),
            killed_at: None.into(),
            frozen_until: now.into(),
            source: Source::Scan(0).into(),
            sent: RefCell::default(),
            reason: Reason::Starting.into(),
        }
    }

    fn relay(&self) -> Option<Rc<Relay<Surroundings>>> {
        self.relay.borrow().upgrade()
    }

    pub fn leads(&self) -> bool {
        self.relay().is_some_and(|relay| relay.status().role() == Role::Leader)
    }

    pub fn reason(&self) -> Reason {
        self.reason.get()
    }

    pub fn has_given_up_on_standbys(&self) -> bool {
        self.relay().is_some_and(|relay| relay.standby_wait() == Some(StandbyWait::GivenUp))
    }

    /// As SIGTERM does.
    pub fn stop(&self, now: Instant) {
        if let Some(relay) = self.relay() {
            relay.stop();
            self.killed_at.update(|earlier| earlier.or(Some(now + STOP_TIMEOUT)));
        }
    }

    /// Lets the process run until it waits, and starts a new one some time after it has ended.
    pub fn step(self: &Rc<Self>, world: &Rc<World>, process: &mut Process) {
        let (run, now) = (&world.run, world.run.now());
        if self.killed_at.get().is_some_and(|time| time <= now) {
            return self.end(world, process);
        }
        if now < self.frozen_until.get() {
            // A process that does not run cannot be blamed for what it does not notice.
            for since in [&self.flowing_since, &self.unread_since] {
                since.update(|since| since.and(Some(now)));
            }
            return;
        }
        let running = process.get_or_insert_with(|| self.start(world));
        if running.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            run.cover("a relay has stopped cleanly");
            return self.end(world, process);
        }
        let Some(relay) = self.relay() else { return };
        let (status, is_flowing) = (relay.status(), self.leads() && relay.status().is_flowing());
        self.flowing_since.update(|since| since.or(Some(now)).filter(|_| is_flowing));
        if self.reason.replace(status.reason()) != status.reason() {
            run.log(format_args!(
                "{}: {}, {}",
                self.name,
                status.role(),
                status.get().activity.detail.cause
            ));
            match status.reason() {
                Reason::WaitingForStandby => run.cover("an event waits for the quorum"),
                Reason::BadEvent => run.cover("a bad event halts the pipeline"),
                Reason::Detached => run.cover("the pipeline is detached"),
                _ => {}
            }
        }
    }

    fn start(self: &Rc<Self>, world: &Rc<World>) -> Pin<Box<dyn Future<Output = ()>>> {
        let mut pipeline = world.setup.pipeline(world.halts_at_bad_events.get());
        pipeline.spec.detached = world.is_detached.get();
        let surroundings = Surroundings {
            world: world.clone(),
            host: self.clone(),
            parks: !world.halts_at_bad_events.get(),
        };
        let identity = Identity {
            name: self.name.into(),
            revision: String::new(),
            task_command: String::new(),
        };
        let relay = Rc::new(Relay::new(surroundings, pipeline, identity));
        self.relay.replace(Rc::downgrade(&relay));
        Box::pin(async move { relay.run().await })
    }

    fn end(&self, world: &World, process: &mut Process) {
        world.run.log(format_args!("{}: ends", self.name));
        *process = None;
        self.sent.take();
        for time in [&self.flowing_since, &self.unread_since, &self.killed_at] {
            time.set(None);
        }
        self.frozen_until.set(world.run.within(3000));
    }
}
