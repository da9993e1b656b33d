//! Stands in for the relay's edges, which move bytes and time into the core. It keeps their order of steps,
//! and leaves the decisions to the core. A fault can strike at every `await`.

mod outlet;
mod recover;
mod stream;
mod term;

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use outbox_crds::Problem;
use outbox_postgres::state::{Frontier, Lease};

use super::{application::Fate, postgres::Connection, world::World};

/// What can be seen of one replica from outside, and done to it.
pub struct Relay {
    pub name: &'static str,
    pub leads: Cell<bool>,
    pub flowing_since: Cell<Option<Instant>>,
    /// Since when one message has waited for Kafka, with the stream open.
    pub unread_since: Cell<Option<Instant>>,
    pub is_killed: Cell<bool>,
    pub frozen_until: Cell<Instant>,
    frontier: Cell<Option<Frontier>>,
    /// The events that it has handed to Kafka, and is to report if a failover undoes them.
    sent: RefCell<Vec<usize>>,
}

impl Relay {
    pub fn new(name: &'static str, now: Instant) -> Self {
        Self {
            name,
            leads: false.into(),
            flowing_since: None.into(),
            unread_since: None.into(),
            is_killed: false.into(),
            frozen_until: now.into(),
            frontier: None.into(),
            sent: RefCell::default(),
        }
    }

    /// For a new process, which runs from `start`.
    pub fn reset(&self, start: Instant) {
        self.step_down();
        self.forget();
        self.frozen_until.set(start);
    }

    /// A process that does not run cannot be blamed for what it does not notice.
    pub fn excuse(&self, now: Instant) {
        for since in [&self.flowing_since, &self.unread_since] {
            since.update(|since| since.and(Some(now)));
        }
    }

    fn step_down(&self) {
        self.leads.set(false);
        self.flowing_since.set(None);
        self.unread_since.set(None);
    }

    fn forget(&self) {
        self.frontier.set(None);
        self.sent.take();
    }
}

pub async fn run(world: &World<'_>, relay: &Relay) {
    loop {
        if let Err(problem) = serve(world, relay).await {
            world.run.log(format_args!("{}: starts over: {}", relay.name, problem.cause));
        }
        relay.step_down();
        world.run.sleep(300).await;
    }
}

async fn serve(world: &World<'_>, relay: &Relay) -> Result<(), Problem> {
    let session = Connection::open(&world.postgres)?;
    look_for_fork(world, relay);
    stand_by(world, &session).await?;
    world.run.log(format_args!("{}: leads", relay.name));
    relay.leads.set(true);
    term::lead(world, relay, session).await
}

fn look_for_fork(world: &World<'_>, relay: &Relay) {
    let postgres = world.postgres.borrow();
    let fork =
        relay.frontier.get().and_then(|sent| postgres.history().fork(sent, Default::default()));
    if fork.is_some() {
        world.run.see("a phantom is reported");
        relay.forget();
    }
    let sent = relay.sent.borrow();
    if let Some(phantom) =
        sent.iter().map(|id| postgres.events[*id]).find(|event| event.fate == Fate::Lost)
    {
        panic!("untrue status: relay {} sent {phantom}, and reports no fork", relay.name);
    }
}

async fn stand_by(world: &World<'_>, session: &Connection<'_, '_>) -> Result<(), Problem> {
    let (run, pid) = (world.run, session.pid);
    let mut last_beat = (None, run.now());
    loop {
        let (holder, beats) = session
            .call(|postgres| {
                (*postgres.backends.holder.get_or_insert(pid), postgres.backends.beats)
            })
            .await?;
        if holder == pid {
            return session.call(|postgres| postgres.backends.evict(pid)).await;
        } else if last_beat.0 != Some((holder, beats)) {
            last_beat = (Some((holder, beats)), run.now());
        } else if run.now() - last_beat.1 >= Lease::STALE {
            run.see("a silent leader is evicted");
            session.call(|postgres| postgres.backends.evict(pid)).await?;
        }
        run.sleep(500).await;
    }
}
