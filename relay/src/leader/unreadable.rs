//! A slot that could not be read is tried again: now and then while the pipeline is halted, and always before
//! anything drops it.

use std::time::Instant;

use outbox_crds::{Problem, task::Phase};
use outbox_postgres::{
    Error, Lsn, Wire, catalog,
    state::{GapCause, Sender, Task},
};
use tokio::time::{MissedTickBehavior, interval};

use super::{
    Term,
    stream::{SILENT, TICK},
};
use crate::{
    core::{
        pgoutput::{self, Message},
        slot_errors::{self, SlotErrors},
    },
    walsender,
};

impl Term<'_> {
    /// Takes the error that ended a stream from `from`, and opens a gap once such errors have lasted.
    pub(super) async fn stream_failed(
        &self,
        error: Error,
        from: Lsn,
        errors: &mut SlotErrors,
    ) -> Result<(), Problem> {
        if slot_errors::may_be_of_slot(&error) && errors.proves_unreadable(from, Instant::now()) {
            return self.open_gap(GapCause::SlotUnreadable(error.problem.cause), None).await;
        }
        Err(error.problem)
    }

    /// Gives whether the slot can be read after all. Then the gap is closed, which is all that `task` wanted.
    pub(super) async fn retry_slot(
        &self,
        mut wire: Wire,
        task: Option<&Task>,
        errors: &mut SlotErrors,
    ) -> Result<bool, Problem> {
        let began = Instant::now();
        let outcome = self.read_to_end(&mut wire).await;
        wire.close().await;
        errors.retried(began, Instant::now());
        match outcome {
            Err(error) if slot_errors::may_be_of_slot(&error) => return Ok(false),
            outcome => outcome?,
        }
        tracing::info!("the slot can be read again, so nothing is missing");
        if let Some(task) = task {
            Task::tell(self.session(), self.pipeline, task.id, Phase::Running, "").await?;
        }
        self.recovered.set(0);
        self.record(|all| (all.progress.gap, all.progress.recovery) = (None, None)).await?;
        Ok(true)
    }

    /// Reads all that the slot holds now, and neither sends nor confirms any of it.
    async fn read_to_end(&self, wire: &mut Wire) -> Result<(), Error> {
        let end = catalog::flushed(self.session()).await?;
        let from = self.progress().delivered.unwrap_or_default();
        walsender::start_streaming(wire, self.pipeline, from).await?;
        let (mut received, mut moved_at, mut ticks) = (Lsn(0), Instant::now(), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while let Some(frame) = walsender::buffered_data(wire)? {
                match pgoutput::parse(frame.body())? {
                    Message::Keepalive { sent, .. } if sent <= received => continue,
                    Message::Keepalive { sent: passed, .. } | Message::Commit { end: passed } => {
                        received = passed;
                    }
                    _ => {}
                }
                moved_at = Instant::now();
            }
            if received >= end {
                return Ok(());
            }
            // The heartbeat shares this thread.
            tokio::task::yield_now().await;
            tokio::select! {
                filled = wire.fill() => drop(filled?),
                _ = ticks.tick() => {
                    walsender::send_status(wire, received, None, true).await?;
                    if moved_at.elapsed() >= SILENT && Sender::read(self.session(), self.pipeline).await? != Sender::Busy {
                        return Err(std::io::Error::other("the replication stream stood still for 20 s").into());
                    }
                }
            }
        }
    }
}
