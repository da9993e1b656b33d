//! The commands of a replication connection.

use std::time::Duration;

use outbox_crds::{Identifier, SlotName};
use outbox_model::{History, Lsn, Snapshot};

use crate::{CALL_TIMEOUT, Error, Frame, RawConnection, Result, SqlState, pgoutput};

pub async fn history(connection: &mut RawConnection) -> Result<History> {
    let [_system, timeline, head] = connection.row("IDENTIFY_SYSTEM").await?;
    let timeline = timeline.parse().map_err(Error::protocol)?;
    let file =
        if timeline == 1 { String::new() } else { history_file(connection, timeline).await? };
    Ok(History::new(timeline, head.parse().map_err(Error::protocol)?, &file))
}

/// Empty if the server lacks it, as one that was restored may. PostgreSQL runs and streams without it.
async fn history_file(connection: &mut RawConnection, timeline: u32) -> Result<String> {
    let (mut file, mut cells) = (String::new(), Vec::new());
    let keep = |_, row: Frame| {
        pgoutput::split(pgoutput::Encoding::DataRow, row.body(), &mut cells);
        let content = cells.get(1).cloned().flatten().and_then(|cell| row.body().get(cell));
        let content = content.ok_or_else(|| Error::protocol("a malformed timeline history"))?;
        file = String::from_utf8_lossy(content).into_owned();
        Ok(())
    };
    match connection.query(&format!("TIMELINE_HISTORY {timeline}"), CALL_TIMEOUT, keep).await {
        Err(error) if !error.is(SqlState::UNDEFINED_FILE) => Err(error),
        _ => Ok(file),
    }
}

/// Makes the pipeline's slot or a `temporary` one, and leaves a transaction open that sees exactly what precedes it. A snapshot taken
/// afterwards would not do: it misses a commit that is waiting for a synchronous standby.
///
/// PostgreSQL waits for every transaction that is writing, for at most `lock_timeout` each. Nothing else ends
/// that wait, not even closing the connection.
pub async fn create_slot(
    connection: &mut RawConnection,
    slot: &SlotName,
    temporary: bool,
    version: u32,
    lock_timeout: Duration,
) -> Result<(Lsn, Snapshot)> {
    connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    connection.run(&format!("SET LOCAL lock_timeout = {}", lock_timeout.as_millis())).await?;
    let kind = match version {
        _ if temporary => "TEMPORARY LOGICAL pgoutput USE_SNAPSHOT",
        17.. => "LOGICAL pgoutput (SNAPSHOT 'use', FAILOVER true)",
        _ => "LOGICAL pgoutput USE_SNAPSHOT",
    };
    connection.start(&format!("CREATE_REPLICATION_SLOT {slot} {kind}")).await?;
    let made = connection.finish().await?;
    let start = made.get(1).map_or("", String::as_str).parse().map_err(Error::protocol)?;
    let [snapshot, _] = connection
        .row("SELECT pg_current_snapshot(), set_config('lock_timeout', '2s', true)")
        .await?;
    Ok((start, snapshot.parse().map_err(Error::protocol)?))
}

/// Opens a transaction as [`create_slot`] does, and gives a position that follows every commit which it sees.
pub async fn hold_snapshot(connection: &mut RawConnection) -> Result<(Lsn, Snapshot)> {
    connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    let [snapshot, end, _] = connection
        .row("SELECT pg_current_snapshot(), pg_current_wal_insert_lsn(), set_config('lock_timeout', '1s', true)")
        .await?;
    Ok((end.parse().map_err(Error::protocol)?, snapshot.parse().map_err(Error::protocol)?))
}

pub async fn drop_slot(connection: &mut RawConnection, slot: &SlotName) -> Result<()> {
    connection.run(&format!("DROP_REPLICATION_SLOT {slot}")).await.map(drop)
}

pub async fn enable_failover(connection: &mut RawConnection, slot: &SlotName) -> Result<()> {
    connection.run(&format!("ALTER_REPLICATION_SLOT {slot} (FAILOVER true)")).await.map(drop)
}

pub async fn start_streaming(
    connection: &mut RawConnection,
    slot: &SlotName,
    publication: &Identifier,
    messages: bool,
    from: Lsn,
) -> Result<()> {
    connection.take_over_conversion().await?;
    let publication = publication.to_string().replace('\'', "''");
    connection
        .start(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} \
         (proto_version '1', publication_names '{publication}', messages '{messages}')"
        ))
        .await?;
    match tokio::time::timeout(Duration::from_secs(20), connection.answer()).await {
        Ok(answer) if answer.as_ref().map_err(Error::clone)?.tag() == b'W' => Ok(()),
        Ok(_) => Err(Error::protocol("no stream after START_REPLICATION")),
        Err(_) => Err(std::io::Error::other("START_REPLICATION got no answer").into()),
    }
}

/// `ping` asks for a keepalive in return.
pub async fn send_status(
    connection: &mut RawConnection,
    received: Lsn,
    flushed: Lsn,
    ping: bool,
) -> Result<()> {
    let flush = flushed.0.to_be_bytes();
    let status = [&b"r"[..], &received.0.to_be_bytes(), &flush, &flush, &[0; 8], &[ping.into()]];
    connection.copy_data(&status.concat()).await
}
