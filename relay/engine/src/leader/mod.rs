//! One term as the holder of the lease. It ends with the SQL session, and takes the stream with it, so that the
//! relay never outstays a shutdown or a takeover.
//!
//! Delivery, the heartbeat, the tasks and the watch for tables take turns on one thread. They share only what [`Leader`] holds.

mod attach;
mod blocked;
pub(crate) mod checkpoints;
mod dead_letters;
mod delivery;
mod detach;
mod earlier_writers;
mod heartbeat;
mod joining;
mod new_slot;
pub mod next_action;
mod progress_store;
mod recovery;
mod relations;
mod scan;
mod slot_errors;
pub(crate) mod standby_watch;
mod stream;
mod table_scans;
pub(crate) mod tables;
mod unreadable_slot;
mod wal_frames;

use std::cell::Cell;

use outbox_crds::{
    Pipeline, Problem, Reason, Secrets,
    spec::Guarantee,
    status::{Activity, Role},
};
use outbox_model::{CheckpointCandidate, Lease, ObservedState, PipelineState, Progress, Timeline};
use outbox_wire::Error;
use tokio_util::sync::CancellationToken;

use self::{delivery::Delivery, progress_store::ProgressStore};
use crate::{
    Relay,
    kafka::KafkaSink,
    ports::{
        Catalog, ConnectionOf, Environment, LeaseStore, ProofStore, ReplicationConnection, Store,
    },
    standbys::Quorum,
    status,
    tasks::{self, Tasks},
};

/// What winning the lease comes with.
pub struct LeaderSession<E: Environment> {
    pub secrets: Secrets,
    pub store: E::Store,
    pub lease: Lease,
    /// As it was when the lease was taken.
    pub state: PipelineState,
    /// Ends the term in good order: the relay is stopping, or moving to new Secrets.
    pub stop: CancellationToken,
}

pub struct Leader<'a, E: Environment> {
    pub relay: &'a Relay<E>,
    pub session: &'a LeaderSession<E>,
    pub pipeline: &'a Pipeline,
    pub clock: &'a E::Clock,
    pub store: &'a E::Store,
    pub progress: ProgressStore<'a, E>,
    pub tasks: Tasks,
    dead_letters: dead_letters::Room,
    waiting_room: tables::WaitingRoom,
    /// For `spec.detached`: the stored proofs hold, and the term is ending for that.
    has_proofs: Cell<bool>,
}

pub async fn lead<'a, E: Environment>(
    relay: &'a Relay<E>,
    session: &'a LeaderSession<E>,
    mut sink: KafkaSink<'a, E>,
) -> Result<(), Problem> {
    let (pipeline, LeaderSession { store, lease, state, .. }) = (&relay.pipeline, session);
    if pipeline.spec.detached && state.is_detached() {
        return detach::drop_slot(store).await;
    } else if state.was_detached {
        store.forget_positions().await?;
    }
    if pipeline.spec.delivery.guarantee == Guarantee::ExactlyOnce {
        let id = format!("outbox-operator.{}.{}", pipeline.slot.as_str(), state.id);
        sink.use_transactions(id, state.progress.source_offset)?;
    }
    relay.stats.lock().backlog.resume(lease.undelivered_since);
    let inherited = lease.standby_wait.or(relay.standby_wait.get());
    relay.standby_wait.set(Quorum::of(pipeline, inherited).standby_wait());
    let (clock, progress) = (relay.clock(), ProgressStore::new(relay, session));
    let leader = Leader {
        relay,
        session,
        pipeline,
        clock,
        store,
        progress,
        tasks: Tasks::default(),
        dead_letters: Default::default(),
        waiting_room: Default::default(),
        has_proofs: Cell::new(false),
    };
    relay.status.set_activity(status::starting());
    relay.status.set_role(Role::Leader);
    let mut delivery = Delivery::new(&leader, sink);
    tokio::select! {
        biased;
        error = store.closed() => return Err(error.into()),
        Err(problem) = heartbeat::run(&leader) => return Err(problem),
        Err(problem) = tasks::run(&leader) => return Err(problem),
        Err(problem) = tables::watch(&leader) => return Err(problem),
        never = tasks::verify::watch(&leader) => match never {},
        never = detach::prepare(&leader) => match never {},
        outcome = delivery.run() => outcome?,
    }
    if leader.has_proofs.get() && leader.progress.read(Progress::is_whole) {
        return detach::finish(&leader).await;
    }
    leader.set_stopped(Problem::new(Reason::Starting, "the leader is handing over"));
    leader.progress.store().await
}

impl<E: Environment> Leader<'_, E> {
    /// A change reaches the pipeline's row at once.
    pub fn set_activity(&self, activity: Activity) {
        if self.relay.status.set_activity(activity) {
            self.progress.request_heartbeat();
        }
    }

    pub fn set_stopped(&self, problem: Problem) {
        self.set_activity(Activity::stopped(problem));
    }

    /// Opens the leader's one replication connection.
    async fn replicate(&self) -> Result<ConnectionOf<E>, Problem> {
        // The last one may linger on the server, with the slot.
        self.store.end_leaders_connections().await?;
        let mut connection = self.store.replicate().await?;
        connection.mark_as_leaders().await?;
        Ok(connection)
    }

    /// Of the streamed tables, or `only` of one. It is examined if it `may_wait` for a lock, and no gap is known.
    async fn read_candidate(
        &self,
        only: Option<u32>,
        may_wait: bool,
    ) -> Result<CheckpointCandidate, Error> {
        loop {
            let (stored, membership) = (self.progress.get(), self.membership());
            let oids = only.map_or_else(|| stored.oids(), |oid| vec![oid]);
            let mut candidate = self.store.read_candidate(&oids).await?;
            if may_wait && stored.is_whole() {
                self.store.examine(&mut candidate, &stored).await?;
            }
            // With a gap or a scan in hand, it becomes no checkpoint.
            if membership == self.membership() || !self.progress.read(Progress::is_whole) {
                return Ok(candidate);
            }
        }
    }

    /// For a stream that runs, and must not end because someone has locked a partition.
    async fn read_candidate_unless_locked(
        &self,
        only: Option<u32>,
    ) -> Result<CheckpointCandidate, Error> {
        match self.read_candidate(only, true).await {
            Err(error) if error.problem.reason == Reason::DatabaseBusy => {
                self.read_candidate(only, false).await
            }
            read => read,
        }
    }

    fn membership(&self) -> u64 {
        self.progress.update(|checkpoints| checkpoints.membership())
    }

    async fn observe(&self, timeline: Timeline) -> Result<ObservedState, Problem> {
        let candidate = self.read_candidate(None, true).await?;
        Ok(ObservedState { candidate, slot: self.store.read_slot().await?, timeline })
    }
}
