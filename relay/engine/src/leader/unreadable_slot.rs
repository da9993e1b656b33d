//! A slot that could not be read is tried again: now and then while the pipeline is halted, and always before
//! anything drops it.

use outbox_crds::Problem;
use outbox_model::{GapCause, Lsn, Task};
use outbox_wire::{
    Error,
    pgoutput::{self, Message},
};

use super::{
    Leader,
    checkpoints::Checkpoints,
    slot_errors::{self, SlotErrors},
    wal_frames::{self, SILENCE, STATUS_INTERVAL},
};
use crate::{
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    tasks,
};

#[derive(Default)]
pub(super) struct UnreadableSlot {
    errors: SlotErrors,
}

impl UnreadableSlot {
    /// Takes the error that ended a stream from `from`, and opens a gap once such errors have lasted.
    pub async fn classify_stream_error<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        error: Error,
        from: Lsn,
    ) -> Result<(), Problem> {
        if slot_errors::may_be_of_slot(&error)
            && self.errors.proves_unreadable(from, leader.clock.now())
        {
            return leader
                .progress
                .open_gap(GapCause::SlotUnreadable(error.problem.cause), None)
                .await;
        }
        Err(error.problem)
    }

    pub fn is_retry_due<E: Environment>(&self, leader: &Leader<'_, E>) -> bool {
        self.errors.is_retry_due(leader.clock.now())
    }

    /// Gives whether the slot can be read after all. Then the gap is closed, which is all that `task` wanted.
    pub async fn retry<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        mut connection: ConnectionOf<E>,
        task: Option<&Task>,
    ) -> Result<bool, Problem> {
        let began = leader.clock.now();
        let outcome = read_to_end(leader, &mut connection).await;
        connection.close().await;
        self.errors.retried(began, leader.clock.now());
        match outcome {
            Err(error) if slot_errors::may_be_of_slot(&error) => return Ok(false),
            outcome => outcome?,
        }
        tracing::info!("the slot can be read again, so nothing is missing");
        if let Some(task) = task {
            tasks::gap::mark_running(leader, task).await?;
        }
        leader.progress.record(Checkpoints::withdraw_gap).await.map(|()| true)
    }
}

/// Reads all that the slot holds now, and neither sends nor confirms any of it.
async fn read_to_end<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
) -> Result<(), Error> {
    let Leader { clock, store, .. } = *leader;
    let end = store.flushed_lsn().await?;
    connection.start_streaming(leader.progress.get().delivered.unwrap_or_default()).await?;
    let (mut received, mut moved_at, mut ticks_at) = (Lsn(0), clock.now(), clock.now());
    loop {
        while let Some(frame) = wal_frames::next_data(connection)? {
            match pgoutput::parse(frame.body())? {
                Message::Keepalive { sent, .. } if sent <= received => continue,
                Message::Keepalive { sent: passed, .. } | Message::Commit { end: passed } => {
                    received = passed
                }
                _ => {}
            }
            moved_at = clock.now();
        }
        if received >= end {
            return Ok(());
        }
        clock.yield_now().await;
        tokio::select! {
            biased;
            () = clock.wake_at(Some(ticks_at)) => {
                wal_frames::send_status(connection, received, None, true).await?;
                if clock.now() - moved_at >= SILENCE && !store.wal_sender().await?.is_at_work() {
                    return Err(std::io::Error::other("the replication stream stood still for 20 s").into());
                }
                ticks_at = clock.now() + STATUS_INTERVAL;
            }
            filled = connection.fill() => drop(filled?),
        }
    }
}
