//! One term as the holder of the lease. It ends with the SQL session, and takes the stream with it, so that the
//! relay never outstays a shutdown or a takeover.
//!
//! Delivery, the heartbeat and the tasks take turns on one thread. They share only what [`Leader`] holds.

mod blocked;
mod checkpoints;
mod dead_letters;
mod delivery;
mod heartbeat;
mod new_slot;
pub mod next_action;
mod progress_store;
mod recovery;
mod scan;
mod slot_errors;
pub(crate) mod standby_watch;
mod stream;
mod unreadable_slot;
mod wal_frames;

use outbox_crds::{
    Pipeline, Problem, Reason, Secrets,
    spec::Guarantee,
    status::{Activity, Role},
};
use outbox_model::{CheckpointCandidate, Lease, ObservedState, PipelineState, Table, Timeline};
use outbox_wire::Error;
use tokio_util::sync::CancellationToken;

use self::{delivery::Delivery, progress_store::ProgressStore};
use crate::{
    Relay,
    kafka::KafkaSink,
    ports::{Catalog, ConnectionOf, Environment, LeaseStore, ReplicationConnection, Store},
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
}

pub async fn lead<'a, E: Environment>(
    relay: &'a Relay<E>,
    session: &'a LeaderSession<E>,
    mut sink: KafkaSink<'a, E>,
) -> Result<(), Problem> {
    let (pipeline, LeaderSession { store, lease, state, .. }) = (&relay.pipeline, session);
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
    };
    relay.status.set_activity(status::starting());
    relay.status.set_role(Role::Leader);
    let mut delivery = Delivery::new(&leader, sink);
    tokio::select! {
        biased;
        error = store.closed() => return Err(error.into()),
        Err(problem) = heartbeat::run(&leader) => return Err(problem),
        Err(problem) = tasks::run(&leader) => return Err(problem),
        outcome = delivery.run() => outcome?,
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

    /// Examined, unless a gap is known already.
    async fn read_candidate(&self) -> Result<CheckpointCandidate, Error> {
        let (stored, mut candidate) = (self.progress.get(), self.store.read_candidate().await?);
        if stored.is_whole() {
            self.store.examine(&mut candidate, &stored).await?;
        }
        Ok(candidate)
    }

    /// For a stream that runs, and must not end because someone has locked a partition.
    async fn read_candidate_unless_locked(&self) -> Result<CheckpointCandidate, Error> {
        match self.read_candidate().await {
            Err(error) if error.problem.reason == Reason::DatabaseBusy => {
                self.store.read_candidate().await
            }
            read => read,
        }
    }

    async fn observe(&self, timeline: Timeline) -> Result<ObservedState, Problem> {
        let candidate = self.read_candidate().await?;
        Ok(ObservedState { candidate, slot: self.store.read_slot().await?, timeline })
    }

    /// The table, if the pipeline names one. Fails unless it exists and `spec.record` suits it.
    pub async fn require_table(&self) -> Result<Option<Table>, Problem> {
        let Some(name) = &self.pipeline.table else { return Ok(None) };
        let table = self.store.read_table().await?.ok_or_else(|| Table::missing(name))?;
        outbox_records::resolve(&self.pipeline.spec.record, &table)?;
        Ok(Some(table))
    }
}
