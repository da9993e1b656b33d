//! Shows the quorum how far the standbys are, as often as it asks.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, status::Activity};
use outbox_postgres::{Error, Lsn, catalog, state::StandbyWait};
use tokio::time::{sleep, sleep_until};

use super::Term;
use crate::core::Quorum;

/// Takes what [`Quorum::next_look`] gives.
pub(super) async fn look_is_due(time: Option<Instant>) {
    match time {
        // A timer would round up to the next millisecond.
        Some(time) if time <= Instant::now() => {}
        Some(time) => sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}

impl Term<'_> {
    pub(super) async fn look_at_standbys(&self, quorum: &mut Quorum) -> Result<(), Error> {
        let mut reader = self.replication.lock().await;
        let asked = Instant::now();
        quorum.observe(reader.read(self.session()).await?, asked);
        Ok(())
    }

    /// A look on behalf of the stream or a recovery, whose outcome the next leader inherits.
    pub(super) async fn observe_standbys(&self, quorum: &mut Quorum) -> Result<(), Error> {
        let is_first = !quorum.has_looked();
        self.look_at_standbys(quorum).await?;
        let wait = quorum.standby_wait();
        if self.replica.standby_wait.replace(wait) != wait || (is_first && wait.is_some()) {
            match wait {
                Some(StandbyWait::Waiting) => tracing::info!("events now wait for a standby"),
                Some(StandbyWait::GivenUp) => tracing::warn!("gave up waiting for a standby"),
                None => tracing::info!("there is no standby to wait for"),
            }
            self.news.notify_one();
        }
        Ok(())
    }

    /// Waits until the standbys have all that precedes `end`.
    pub(super) async fn await_quorum(&self, quorum: &mut Quorum, end: Lsn) -> Result<(), Problem> {
        self.await_synchronized_standby_slots(end).await?;
        while !quorum.admits(end.before(), Instant::now()) {
            look_is_due(quorum.next_look(Instant::now())).await;
            self.observe_standbys(quorum).await?;
            if let Some(trouble) = quorum.trouble(Instant::now()) {
                self.post(Activity::stopped(trouble.detail));
            }
        }
        Ok(())
    }

    /// The server holds back a stream for these, but not a query.
    async fn await_synchronized_standby_slots(&self, end: Lsn) -> Result<(), Problem> {
        let since = Instant::now();
        loop {
            let awaited = catalog::awaited_standbys(self.session(), end).await?;
            if awaited.is_empty() {
                return Ok(());
            } else if since.elapsed() > Duration::from_secs(2) {
                let cause = format!(
                    "the table is read once the standbys {awaited:?} of synchronized_standby_slots have caught up"
                );
                self.post(Activity::stopped(Problem::new(Reason::WaitingForStandby, cause)));
            }
            sleep((since.elapsed() / 4).min(Duration::from_millis(250))).await;
        }
    }
}
