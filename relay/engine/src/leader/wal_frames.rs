//! What every reader of the replication stream does: it sorts the server's frames, and answers with a status.

use std::time::Duration;

use outbox_model::Lsn;
use outbox_wire::{Frame, Result, SqlState};

use crate::ports::ReplicationConnection;

/// Well under `wal_sender_timeout`: while Kafka holds us back, we cannot see the server ask for a status.
pub(super) const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// A WAL sender that says nothing for this long, and is not busy, is taken for dead.
pub(super) const SILENCE: Duration = Duration::from_secs(20);

/// The next CopyData message, if all of it has arrived.
pub(super) fn next_data(connection: &mut impl ReplicationConnection) -> Result<Option<Frame>> {
    while let Some(frame) = connection.buffered()? {
        match frame.tag() {
            b'd' => return Ok(Some(frame)),
            b'E' => return Err(frame.into_error()),
            b'N' => {
                // PostgreSQL 18 only warns when it skips rows for want of the publication.
                let warning = frame.into_error();
                if warning.is(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE)
                    && !warning.problem.cause.contains("synchronized_standby_slots")
                {
                    return Err(warning);
                }
            }
            b'S' => {}
            _ => return Err(std::io::Error::other("the server ended the stream").into()),
        }
    }
    Ok(None)
}

/// Reports a flush position only with a new one to `confirm`. A repeated old one would block a shutdown, since the
/// server waits for flush to catch up, and falls back on the received position only when flush is 0.
pub(super) async fn send_status(
    connection: &mut impl ReplicationConnection,
    received: Lsn,
    confirm: Option<Lsn>,
    ping: bool,
) -> Result<()> {
    connection.send_status(received, confirm.unwrap_or(Lsn(0)), ping).await
}
