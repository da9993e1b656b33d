//! Writes the row, come what may. The write keeps the lease, and gives the stream something to pass: on an
//! idle database, keepalives can stay short of a sample's position for good.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use outbox_crds::Problem;
use outbox_postgres::{
    catalog::{self, Server},
    state::{Progress, Report},
};
use tokio::time::sleep;

use super::Term;

const BUSY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(5);
/// However much news there is.
const SOONEST: Duration = Duration::from_millis(100);

impl Term<'_> {
    pub(super) async fn beat(&self) -> Result<Infallible, Problem> {
        let mut quiet_beats = 0_u8;
        loop {
            let time = self.read_clock().await?;
            let sample = self.sample().await?;
            self.replica.metrics.figures().backlog.probe(sample.lsn, time);
            self.checkpoints.borrow_mut().offer(sample);
            {
                let _turn = self.writing.lock().await;
                let stored = self.write().await?;
                self.settle_tasks(&stored).await?;
            }
            if self.replica.board.activity().flowing {
                Server::read(self.session(), self.pipeline).await?.refuse_synchronous()?;
            }
            // It takes two more beats to store a checkpoint past the last event.
            quiet_beats = if self.busy.take() { 0 } else { quiet_beats.saturating_add(1) };
            sleep(SOONEST).await;
            let mut waited = Duration::ZERO;
            while waited < IDLE {
                tokio::select! {
                    () = sleep(BUSY) => waited += BUSY,
                    () = self.news.notified() => break,
                }
                if quiet_beats < 2 || self.busy.get() {
                    break;
                }
            }
        }
    }

    /// Gives the database's time in Unix milliseconds.
    async fn read_clock(&self) -> Result<i64, Problem> {
        let asked = Instant::now();
        let micros = catalog::unix_micros(self.session()).await?;
        self.replica.metrics.figures().clock.set(micros, asked, Instant::now());
        Ok(micros / 1000)
    }

    pub(super) async fn store(&self) -> Result<(), Problem> {
        let _turn = self.writing.lock().await;
        self.write().await.map(drop)
    }

    async fn write(&self) -> Result<Progress, Problem> {
        let (progress, board) = (self.progress(), &self.replica.board);
        let report = Report {
            revision: self.replica.config.revision.clone(),
            activity: board.activity(),
            frontier: self.replica.frontier.get(),
            undelivered_since: self.replica.metrics.figures().backlog.since(),
            standby_wait: self.replica.standby_wait.get(),
        };
        self.office.lease.store(self.session(), self.pipeline, &progress, &report).await?;
        board.post_gap(progress.gap.as_ref());
        if let Some(delivered) = progress.delivered {
            let written = catalog::flushed(self.session()).await?;
            self.checkpoints.borrow_mut().stored(delivered, written);
        }
        Ok(progress)
    }
}
