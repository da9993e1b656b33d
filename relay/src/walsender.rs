//! The commands of a replication connection.

use std::time::Duration;

use outbox_crds::{Pipeline, SlotName};
use outbox_postgres::{Error, Frame, Lsn, Result, Snapshot, SqlState, Wire};

use crate::core::History;

pub async fn history(wire: &mut Wire) -> Result<History> {
    let [_system, timeline, head] = wire.row("IDENTIFY_SYSTEM").await?;
    let timeline = timeline.parse().map_err(Error::protocol)?;
    let [_name, file] = match timeline {
        1 => Default::default(),
        _ => wire.row(&format!("TIMELINE_HISTORY {timeline}")).await?,
    };
    Ok(History::new(timeline, head.parse().map_err(Error::protocol)?, &file))
}

/// Makes the pipeline's slot or a `temporary` one, and leaves a transaction open that sees exactly what precedes it. A snapshot taken
/// afterwards would not do: it misses a commit that is waiting for a synchronous standby.
///
/// PostgreSQL waits for every transaction that is writing, for at most `patience` each. Nothing else ends
/// that wait, not even closing the connection.
pub async fn create_slot(
    wire: &mut Wire,
    (slot, temporary): (&SlotName, bool),
    version: u32,
    patience: Duration,
) -> Result<(Lsn, Snapshot)> {
    wire.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    wire.run(&format!("SET LOCAL lock_timeout = {}", patience.as_millis())).await?;
    let kind = match version {
        _ if temporary => "TEMPORARY LOGICAL pgoutput USE_SNAPSHOT",
        17.. => "LOGICAL pgoutput (SNAPSHOT 'use', FAILOVER true)",
        _ => "LOGICAL pgoutput USE_SNAPSHOT",
    };
    wire.start(&format!("CREATE_REPLICATION_SLOT {slot} {kind}")).await?;
    let made = wire.finish().await?;
    let start = made.get(1).map_or("", String::as_str).parse().map_err(Error::protocol)?;
    let [snapshot, _] =
        wire.row("SELECT pg_current_snapshot(), set_config('lock_timeout', '2s', true)").await?;
    Ok((start, snapshot.parse().map_err(Error::protocol)?))
}

pub async fn drop_slot(wire: &mut Wire, slot: &SlotName) -> Result<()> {
    wire.run(&format!("DROP_REPLICATION_SLOT {slot}")).await.map(drop)
}

pub async fn enable_failover(wire: &mut Wire, pipeline: &Pipeline) -> Result<()> {
    wire.run(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", pipeline.slot)).await.map(drop)
}

pub async fn start_streaming(wire: &mut Wire, pipeline: &Pipeline, from: Lsn) -> Result<()> {
    let publication = pipeline.publication.to_string().replace('\'', "''");
    let messages = pipeline.message_prefix().is_some();
    wire.start(&format!(
        "START_REPLICATION SLOT {} LOGICAL {from} \
         (proto_version '1', publication_names '{publication}', messages '{messages}')",
        pipeline.slot
    ))
    .await?;
    match tokio::time::timeout(Duration::from_secs(20), wire.answer()).await {
        Ok(answer) if answer.as_ref().map_err(Error::clone)?.tag() == b'W' => Ok(()),
        Ok(_) => Err(Error::protocol("no stream after START_REPLICATION")),
        Err(_) => Err(std::io::Error::other("START_REPLICATION got no answer").into()),
    }
}

/// The next CopyData message of a stream, if all of it has arrived.
pub fn buffered_data(wire: &mut Wire) -> Result<Option<Frame>> {
    while let Some(frame) = wire.buffered()? {
        match frame.tag() {
            b'd' => return Ok(Some(frame)),
            b'E' => return Err(frame.complaint()),
            b'N' => {
                // PostgreSQL 18 only warns when it skips rows for want of the publication.
                let warning = frame.complaint();
                if warning.is(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE)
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

/// Reports a flush position only with news to confirm. A repeated old one would block a shutdown, since
/// the server waits for flush to catch up, and falls back on write only when flush is 0.
pub async fn send_status(
    wire: &mut Wire,
    received: Lsn,
    confirm: Option<Lsn>,
    ping: bool,
) -> Result<()> {
    let flush = confirm.unwrap_or_default().0.to_be_bytes();
    let status = [&b"r"[..], &received.0.to_be_bytes(), &flush, &flush, &[0; 8], &[ping.into()]];
    wire.copy_data(&status.concat()).await
}
