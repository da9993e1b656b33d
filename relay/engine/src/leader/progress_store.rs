//! The leader's progress, and its writes to the pipeline's row.

use std::cell::{Cell, RefCell};

use outbox_crds::{Problem, TableName};
use outbox_model::{Gap, GapCause, HaltCause, Progress, Report};
use tokio::sync::{Mutex, Notify};

use super::{LeaderSession, checkpoints::Checkpoints};
use crate::{
    Relay,
    ports::{Catalog, Clock, Environment, LeaseStore},
};

pub struct ProgressStore<'a, E: Environment> {
    relay: &'a Relay<E>,
    session: &'a LeaderSession<E>,
    checkpoints: RefCell<Checkpoints>,
    /// Keeps writes to the row in the order in which their contents were read.
    writing: Mutex<()>,
    heartbeat_now: Notify,
    /// Events were delivered since the last heartbeat.
    is_busy: Cell<bool>,
    /// For [`Report::tables`].
    waiting_tables: RefCell<Vec<(TableName, Problem)>>,
}

impl<'a, E: Environment> ProgressStore<'a, E> {
    pub(super) fn new(relay: &'a Relay<E>, session: &'a LeaderSession<E>) -> Self {
        Self {
            relay,
            session,
            checkpoints: Checkpoints::new(session.state.progress.clone()).into(),
            writing: Mutex::new(()),
            heartbeat_now: Notify::new(),
            is_busy: Cell::new(true),
            waiting_tables: RefCell::default(),
        }
    }

    pub fn get(&self) -> Progress {
        self.read(Progress::clone)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        look(self.checkpoints.borrow().progress())
    }

    /// The next heartbeat stores the change.
    pub fn update<T>(&self, change: impl FnOnce(&mut Checkpoints) -> T) -> T {
        change(&mut self.checkpoints.borrow_mut())
    }

    /// Returns once the row has the change.
    pub async fn record(&self, change: impl FnOnce(&mut Checkpoints)) -> Result<(), Problem> {
        self.update(change);
        self.store().await
    }

    /// `finding` is what is known already to stand against a recovery.
    pub async fn open_gap(
        &self,
        cause: GapCause,
        finding: Option<HaltCause>,
    ) -> Result<(), Problem> {
        let id = self.new_gap_id();
        tracing::warn!(gap = id, "the slot may lack events: {cause}");
        self.record(|checkpoints| checkpoints.open_gap(Gap { id, cause, finding })).await
    }

    /// It begins with a letter, so that YAML never reads it as a number.
    pub fn new_gap_id(&self) -> String {
        format!("{:08x}", self.relay.clock().random() % 0x6000_0000 + 0xA000_0000)
    }

    /// A change reaches the pipeline's row at once.
    pub fn report_waiting_tables(&self, tables: Vec<(TableName, Problem)>) {
        if *self.waiting_tables.borrow() != tables {
            self.waiting_tables.replace(tables);
            self.request_heartbeat();
        }
    }

    pub async fn store(&self) -> Result<(), Problem> {
        self.store_then(async |_| Ok(())).await
    }

    /// Writes the row, and runs `follow_up` on what it wrote before any other write.
    pub(super) async fn store_then(
        &self,
        follow_up: impl AsyncFnOnce(&Progress) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let _turn = self.writing.lock().await;
        let (progress, relay, LeaderSession { store, lease, .. }) =
            (self.get(), self.relay, self.session);
        let report = Report {
            revision: relay.identity.revision.clone(),
            activity: relay.status.activity(),
            sent_lsn: relay.sent_lsn.get(),
            undelivered_since: relay.stats.lock().backlog.since(),
            standby_wait: relay.standby_wait.get(),
            tables: self.waiting_tables.borrow().clone(),
            token_failure: relay.status.token_failure(),
            detaching: relay.status.detaching(),
        };
        store.write_heartbeat(lease, &progress, &report).await?;
        relay.status.set_gap(&progress);
        if let Some(delivered) = progress.delivered {
            let (written, replicated) = store.flushed_here_and_on_standbys().await?;
            self.update(|checkpoints| {
                checkpoints.stored(delivered, written);
                checkpoints.confirmable(replicated)
            });
        }
        follow_up(&progress).await
    }

    pub fn request_heartbeat(&self) {
        self.heartbeat_now.notify_one();
    }

    pub(super) async fn heartbeat_requested(&self) {
        self.heartbeat_now.notified().await;
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.get()
    }

    /// Gives what it was before.
    pub(super) fn set_busy(&self, is_busy: bool) -> bool {
        self.is_busy.replace(is_busy)
    }
}
