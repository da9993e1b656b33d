//! The engine's ports, on the models. A fault can strike at every `await`.

mod broker;
mod proofs;
mod reader;
mod registry;
mod replication;
mod store;
mod tasks;
mod verify;

use std::{rc::Rc, time::Instant};

use outbox_crds::{Problem, Reason, Secrets};
use outbox_engine::{ScanSizes, ports::Environment};

use self::{broker::Cluster, registry::EmptyRegistry, store::Session};
use crate::{host::Host, postgres::Connection, run::Run, setup, world::World};

pub const PAGE_ROWS: usize = 6;

/// The world, as one process has it.
#[derive(Clone)]
pub struct Surroundings {
    pub world: Rc<World>,
    pub host: Rc<Host>,
    /// Its spec has `onBadEvent: DeadLetter`.
    pub parks: bool,
}

impl Surroundings {
    fn log(&self, what: std::fmt::Arguments<'_>) {
        self.world.run.log(format_args!("{}: {what}", self.host.name));
    }

    fn log_in(&self, secrets: &Secrets) -> Result<Connection, Problem> {
        let credentials = self.world.credentials.borrow();
        if *secrets == credentials.secrets && self.world.run.now() >= credentials.accepted_at {
            if credentials.generation > 0 {
                self.world.run.cover("a relay uses new Secrets");
            }
        } else if *secrets == credentials.secrets
            || self.world.run.now() >= credentials.others_revoked_at
        {
            return Err(Problem::new(Reason::AuthenticationFailed, "the password is wrong"));
        }
        Ok(Connection::open(&self.world.postgres)?)
    }
}

/// The Secrets that the relays have mounted, and which ones PostgreSQL takes.
pub struct Credentials {
    generation: usize,
    secrets: Secrets,
    pub accepted_at: Instant,
    others_revoked_at: Instant,
}

impl Credentials {
    pub fn new(now: Instant) -> Self {
        Self { generation: 0, secrets: setup::secrets(0), accepted_at: now, others_revoked_at: now }
    }

    pub fn rotate(&mut self, run: &Run) {
        let generation = self.generation + 1;
        *self = Self {
            generation,
            secrets: setup::secrets(generation),
            accepted_at: run.within(5000),
            others_revoked_at: run.within(20_000),
        };
    }
}

impl Environment for Surroundings {
    type Clock = Run;
    type Store = Session;
    type Broker = Cluster;
    type Registry = EmptyRegistry;

    const SCAN_SIZES: ScanSizes = ScanSizes {
        page_rows: PAGE_ROWS,
        page_bytes: 700,
        listing_rows: 6,
        sort_bytes: 800,
        proof_buckets: 32,
        longest_held_pause: std::time::Duration::from_secs(20),
    };

    fn clock(&self) -> &Run {
        &self.world.run
    }

    fn secrets(&self) -> Result<Secrets, Problem> {
        Ok(self.world.credentials.borrow().secrets.clone())
    }

    async fn connect(&self, secrets: &Secrets) -> Result<Session, Problem> {
        Ok(Session {
            connection: Rc::new(self.log_in(secrets)?),
            secrets: secrets.clone(),
            around: self.clone(),
        })
    }

    fn broker(&self, _: &Secrets) -> Result<Cluster, Problem> {
        Ok(Cluster(self.clone()))
    }

    fn registry(&self, _: &Secrets) -> Result<EmptyRegistry, Problem> {
        Ok(EmptyRegistry)
    }

    /// The world repairs the publication unasked.
    fn request_maintenance(&self) {}
}
