//! One relay process. It finds the primary, follows, and leads when the lease is free.

use std::{cell::Cell, future::pending, rc::Rc, time::Duration};

use outbox_crds::{
    Pipeline, Problem, Reason, Secrets,
    status::{Activity, Role},
};
use outbox_model::{SentLsn, StandbyWait};
use tokio_util::sync::CancellationToken;

use crate::{
    SharedStatus,
    backoff::Backoff,
    follower,
    kafka::KafkaSink,
    leader::{self, LeaderSession},
    ports::{Clock, Environment, Store},
    rotation,
    schemas::{self, Subjects, ValueEncoder},
    stats::SharedStats,
};

/// How status and messages name this process.
pub struct Identity {
    /// The holder of the lease, while it leads.
    pub name: String,
    /// Of the manifest that it runs.
    pub revision: String,
    /// How a person runs a task for this pipeline, up to the action.
    pub task_command: String,
}

/// What a relay keeps for as long as it runs, whether it leads or follows.
pub struct Relay<E: Environment> {
    pub(crate) environment: E,
    pub(crate) pipeline: Pipeline,
    pub(crate) identity: Identity,
    pub(crate) status: SharedStatus,
    pub(crate) stats: SharedStats,
    stop: CancellationToken,
    /// How far any relay is known to have sent. It outlives connections, to be compared with the next primary.
    pub(crate) sent_lsn: Cell<Option<SentLsn>>,
    /// As the leader last reported it. The pipeline's row lacks it for a moment at each takeover.
    pub(crate) standby_wait: Cell<Option<StandbyWait>>,
    /// With `record.schema`.
    subjects: Option<Rc<Subjects>>,
}

impl<E: Environment> Relay<E> {
    pub fn new(environment: E, pipeline: Pipeline, identity: Identity) -> Self {
        let record = &pipeline.spec.record;
        // A pipeline with a version that is no number has been refused.
        let subjects = || Rc::new(Subjects::new(record.pinned_version().ok().flatten()));
        Self {
            subjects: record.schema.is_some().then(subjects),
            environment,
            pipeline,
            status: SharedStatus::new(&identity.revision),
            identity,
            stats: SharedStats::default(),
            stop: CancellationToken::new(),
            sent_lsn: Cell::new(None),
            standby_wait: Cell::new(None),
        }
    }

    pub fn status(&self) -> &SharedStatus {
        &self.status
    }

    pub fn stats(&self) -> &SharedStats {
        &self.stats
    }

    pub fn standby_wait(&self) -> Option<StandbyWait> {
        self.standby_wait.get()
    }

    /// Has [`Relay::run`] finish the transaction in hand, wait for Kafka and return.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub(crate) fn clock(&self) -> &E::Clock {
        self.environment.clock()
    }

    /// Tries again after every failure, until it has been told to stop.
    pub async fn run(&self) {
        let (clock, mut backoff) = (self.clock(), Backoff::default());
        loop {
            let started = clock.now();
            let outcome = self.serve().await;
            self.stats.lock().backlog.interrupt();
            self.status.set_detaching(None);
            let problem = match outcome {
                Err(problem) => problem,
                Ok(()) if self.stop.is_cancelled() => return,
                Ok(()) => continue,
            };
            if clock.now() - started > Duration::from_secs(10) {
                backoff = Backoff::default();
            }
            // A new primary is to be found at once, and a refused login need not fill the server's log.
            let urgent = matches!(problem.reason, Reason::DatabaseUnreachable | Reason::NoPrimary);
            let longest = Duration::from_millis(if urgent { 500 } else { 2000 });
            self.status.set_role(Role::Starting);
            let is_detached = problem.reason == Reason::Detached;
            self.status.set_activity(Activity::stopped(problem));
            if is_detached {
                // That ends the connections of maintenance too. Only another spec attaches.
                self.environment.request_maintenance();
                return self.stop.cancelled().await;
            }
            if self.stop.run_until_cancelled(backoff.wait(clock, longest)).await.is_none() {
                return;
            }
        }
    }

    /// Lasts as long as one session with the primary, and one set of Secrets.
    async fn serve(&self) -> Result<(), Problem> {
        let (secrets, stop) = (self.environment.secrets()?, self.stop.child_token());
        tokio::select! {
            biased;
            outcome = self.follow_then_lead(secrets.clone(), &stop) => outcome,
            never = rotation::watch(&self.environment, &self.pipeline, &secrets, &stop) => match never {},
            problem = self.watch_schemas(&secrets) => Err(problem),
        }
    }

    /// Ends only if the settings for the registry cannot be used.
    async fn watch_schemas(&self, secrets: &Secrets) -> Problem {
        let Some(subjects) = &self.subjects else { return pending().await };
        match self.environment.registry(secrets) {
            Ok(registry) => match schemas::watch(subjects, &registry, self.clock()).await {},
            Err(problem) => problem,
        }
    }

    async fn follow_then_lead(
        &self,
        secrets: Secrets,
        stop: &CancellationToken,
    ) -> Result<(), Problem> {
        let elected = async {
            let store = self.environment.connect(&secrets).await?;
            // Made before it is needed, since a producer's first send would otherwise delay a takeover.
            let sink = self.sink(&secrets)?;
            let (lease, state) = tokio::select! {
                biased;
                elected = follower::await_lease(self, &store) => elected?,
                error = store.closed() => return Err(error.into()),
            };
            Ok::<_, Problem>((
                LeaderSession { secrets, store, lease, state, stop: stop.clone() },
                sink,
            ))
        };
        let Some(elected) = stop.run_until_cancelled(elected).await else { return Ok(()) };
        let (session, sink) = elected?;
        leader::lead(self, &session, sink).await
    }

    /// A new producer, whose deliveries count in the stats.
    pub(crate) fn sink(&self, secrets: &Secrets) -> Result<KafkaSink<'_, E>, Problem> {
        let mut sink = KafkaSink::new(&self.environment, secrets, self.stats.clone())?;
        sink.parts().0.encoder = self.subjects.clone().map(ValueEncoder::new);
        Ok(sink)
    }
}
