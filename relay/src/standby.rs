//! Finds the primary, stands by, and leads when the lease is free.

use std::time::{Duration, Instant};

use outbox_crds::{
    Problem, Reason, Secrets,
    status::{Activity, Role},
};
use outbox_postgres::{
    Session, Target,
    state::{self, Lease, Row},
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    backoff::Backoff, core::Backlog, kafka::Outlet, leader, replica::Replica, rotation, walsender,
};

const POLL: Duration = Duration::from_millis(250);

impl Replica {
    /// Returns once it has been told to stop, and has drained.
    pub async fn run(&self) {
        let mut backoff = Backoff::default();
        loop {
            let started = Instant::now();
            let outcome = self.serve().await;
            self.metrics.figures().backlog.interrupt();
            let problem = match outcome {
                Err(problem) => problem,
                Ok(()) if self.stop.is_cancelled() => return,
                Ok(()) => continue,
            };
            if started.elapsed() > Duration::from_secs(10) {
                backoff = Backoff::default();
            }
            // A new primary is to be found at once, and a refused login need not fill the server's log.
            let urgent = matches!(problem.reason, Reason::DatabaseUnreachable | Reason::NoPrimary);
            let pause = backoff.next(Duration::from_millis(if urgent { 500 } else { 2000 }));
            self.board.post_role(Role::Starting);
            self.board.post(Activity::stopped(problem));
            if self.stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return;
            }
        }
    }

    /// Lasts as long as one connection to the primary, and one set of Secrets.
    async fn serve(&self) -> Result<(), Problem> {
        let (secrets, stop) = (self.config.secrets()?, self.stop.child_token());
        tokio::select! {
            outcome = self.serve_with(secrets.clone(), &stop) => outcome,
            never = rotation::watch(&self.config, &secrets, &stop) => match never {},
        }
    }

    async fn serve_with(&self, secrets: Secrets, stop: &CancellationToken) -> Result<(), Problem> {
        let elected = async {
            let target = self.config.target(&secrets)?;
            let session = target.connect().await?;
            // Made before it is needed, since a producer's first send would otherwise delay a takeover.
            let outlet = Outlet::new(&self.config.pipeline, &secrets)?.observed_by(&self.metrics);
            self.await_row(&session, &target).await?;
            let (lease, row) = self.stand_by(&session).await?;
            let office =
                leader::Office { secrets, target, session, lease, row, stop: stop.clone() };
            Ok::<_, Problem>((office, outlet))
        };
        let Some(elected) = stop.run_until_cancelled(elected).await else { return Ok(()) };
        let (office, outlet) = elected?;
        leader::lead(self, office, outlet).await
    }

    async fn own_row(&self, session: &Session) -> Result<Row, Problem> {
        let pipeline = &self.config.pipeline;
        let row = Row::read(session, pipeline).await?.filter(|row| row.belongs_to(&pipeline.owner));
        row.ok_or_else(|| {
            let cause = format!("{} has no row {} of its own", pipeline.owner, pipeline.slot);
            Problem::new(Reason::NotProvisioned, cause)
        })
    }

    /// Waits until the pipeline is provisioned, and records a fork if this server lacks what was sent.
    async fn await_row(&self, session: &Session, target: &Target) -> Result<(), Problem> {
        let row = loop {
            match self.own_row(session).await {
                Err(problem) if problem.reason == Reason::NotProvisioned => {
                    self.board.post(Activity::stopped(problem));
                    sleep(POLL).await;
                }
                row => break row?,
            }
        };
        self.board.post_fork(row.fork.as_ref());
        // Positions from another cluster, whose dump this is, cannot be compared.
        if row.progress.delivered.is_none() {
            self.frontier.set(None);
        }
        if let Some(sent) = self.frontier.get() {
            let mut wire = target.replicate(session).await?;
            let history = walsender::history(&mut wire).await?;
            wire.close().await;
            if let Some(fork) = history.fork(sent, jiff::Timestamp::now()) {
                tracing::error!(reason = %Reason::TimelineForked, "{}", fork.problem().message());
                state::record_fork(session, &self.config.pipeline, &fork).await?;
                self.board.post_fork(Some(&fork));
                self.frontier.set(None);
            }
        }
        Ok(())
    }

    async fn stand_by(&self, session: &Session) -> Result<(Lease, Row), Problem> {
        let pipeline = &self.config.pipeline;
        // Staleness is judged by this process's own clock, which no other can set.
        let mut last_beat = (String::new(), Instant::now());
        let mut poll = 0;
        loop {
            poll = (poll + 1) % 4;
            if let Some(elected) = Lease::acquire(session, pipeline, &self.name).await? {
                return Ok(elected);
            }
            if poll == 1 {
                let row = self.own_row(session).await?;
                self.mirror(&row);
                if row.heartbeat_at != last_beat.0 {
                    last_beat = (row.heartbeat_at, Instant::now());
                } else if last_beat.1.elapsed() >= Lease::STALE {
                    tracing::warn!(
                        holder = row.holder,
                        "the leader is silent, so its connections are ended"
                    );
                    Lease::evict(session, pipeline).await?;
                    continue;
                }
            }
            sleep(POLL).await;
        }
    }

    fn mirror(&self, row: &Row) {
        let report = row.fresh_report();
        let silent =
            || Problem::new(Reason::RelayUnavailable, "the relay that holds the lease is silent");
        self.metrics.figures().backlog = Backlog::default();
        self.board.post_role(Role::Standby);
        self.board.post(
            report.map_or_else(|| Activity::stopped(silent()), |report| report.activity.clone()),
        );
        self.board.post_gap(row.progress.gap.as_ref());
        self.board.post_fork(row.fork.as_ref());
        self.standby_wait.update(|known| report.map_or(known, |report| report.standby_wait));
        self.frontier.set(self.frontier.get().max(report.and_then(|report| report.frontier)));
    }
}
