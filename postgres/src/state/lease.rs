//! The right to write a pipeline's progress and to touch its slot.
//!
//! An advisory lock makes a dead holder hand over at once. An epoch, which every write compares, stops one
//! that only seemed dead.

use outbox_crds::{Pipeline, Reason};
use outbox_model::{Lease, PipelineState, Progress, Report, StandbyWait, WalSender};
use outbox_wire::{Error, RawConnection, Result, Session};
use sha2::{Digest, Sha256};
use tokio_postgres::types::Json;

use super::text::storable;
use super::{
    FORMAT_VERSION,
    pipelines::{OURS, identity, stamp},
    schema::migrate,
};
use crate::state;

fn lost() -> Error {
    Error::new(Reason::LeaseLost, "the pipeline's row was changed by someone else")
}

/// Relays of different versions must agree on this. It is even, and the mark is the next number.
fn key(pipeline: &Pipeline) -> i64 {
    let name = format!("outbox-operator {}.{}", pipeline.state_schema, pipeline.slot);
    let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = Sha256::digest(name.as_bytes()).into();
    i64::from_be_bytes([a & 0x7F, b, c, d, e, f, g, h & 0xFE])
}

fn lockers(key: i64) -> String {
    format!(
        "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1
            AND classid::bigint = {} AND objid::bigint = {}
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        key >> 32,
        key & 0xFFFF_FFFF
    )
}

/// Takes the lease if it is free, and gives the row as it then is. The lease ends with the session.
pub async fn acquire(
    session: &Session,
    pipeline: &Pipeline,
    holder: &str,
) -> Result<Option<(Lease, PipelineState)>> {
    if !session.value::<bool>("pg_try_advisory_lock($1)", &[&key(pipeline)]).await? {
        return Ok(None);
    }
    // With no other replica to end it, the server ends the session of a frozen holder.
    session.batch("SET idle_session_timeout = '20s'").await?;
    let [slot, namespace, name, uid] = identity(pipeline);
    let statement = format!(
        "UPDATE {0}.pipelines SET epoch = epoch + 1, holder = $5, report = NULL, heartbeat_at = now(), {1}
         WHERE {OURS} AND NOT released AND format_version <= {FORMAT_VERSION} RETURNING epoch,
            (SELECT report -> 'undelivered_since' FROM {0}.pipelines WHERE slot = $1) AS undelivered_since,
            (SELECT report -> 'standby_wait' FROM {0}.pipelines WHERE slot = $1) AS standby_wait",
        pipeline.state_schema,
        stamp()
    );
    #[derive(serde::Deserialize)]
    struct Taken {
        epoch: i64,
        undelivered_since: Option<i64>,
        standby_wait: Option<StandbyWait>,
    }
    let taken: Option<Taken> =
        session.optional(&statement, &[&slot, &namespace, &name, &uid, &holder]).await?;
    if let Some(Taken { epoch, .. }) = taken {
        evict(session, pipeline).await?;
        migrate(session, pipeline, epoch).await?;
    }
    let (taken, row) = taken.zip(state::read(session, pipeline).await?).ok_or_else(lost)?;
    let Taken { epoch, undelivered_since, standby_wait } = taken;
    Ok(Some((Lease { epoch, undelivered_since, standby_wait }, row)))
}

/// The heartbeat. Fails if the lease has passed to another, or the row is no longer as we left it.
/// With no fingerprint in `progress`, the stored one stays.
pub async fn write_heartbeat(
    lease: &Lease,
    session: &Session,
    pipeline: &Pipeline,
    progress: &Progress,
    report: &Report,
) -> Result<()> {
    // An unchanged fingerprint or recovery keeps its stored value, which with many partitions is large.
    let statement = format!(
        "UPDATE {0}.pipelines old SET started = new.started, delivered = new.delivered,
            snapshot = new.snapshot, gap = new.gap, timeline = new.timeline, bookmark = new.bookmark,
            recovery = CASE WHEN old.recovery = new.recovery THEN old.recovery ELSE new.recovery END,
            fingerprint = CASE WHEN new.fingerprint IS NULL OR old.fingerprint = new.fingerprint
                THEN old.fingerprint ELSE new.fingerprint END,
            report = $4::text::jsonb, heartbeat_at = now(), writer = pg_current_xact_id()::xid
         FROM jsonb_populate_record(NULL::{0}.pipelines, $3) new
         WHERE old.slot = $1 AND old.epoch = $2 AND old.writer = old.xmin
            AND old.format_version <= {FORMAT_VERSION}",
        pipeline.state_schema
    );
    let slot = pipeline.slot.as_str();
    let report = storable(session, &serde_json::json!(report).to_string()).await?;
    match session.execute(&statement, &[&slot, &lease.epoch, &Json(progress), &report]).await? {
        0 => Err(lost()),
        _ => Ok(()),
    }
}

/// Marks a replication connection as the holder's, so that the next holder can end it.
pub async fn mark(connection: &mut RawConnection, pipeline: &Pipeline) -> Result<()> {
    connection
        .run(&format!("SELECT pg_advisory_lock_shared({})", key(pipeline) ^ 1))
        .await
        .map(drop)
}

/// Ends every other connection that holds the lease or carries a holder's mark, and no others.
pub async fn evict(session: &Session, pipeline: &Pipeline) -> Result<()> {
    let key = key(pipeline);
    let statement = format!(
        "SELECT pg_terminate_backend(pid, 1000) FROM ({} UNION {}) holders WHERE pid <> pg_backend_pid()",
        lockers(key),
        lockers(key ^ 1)
    );
    let ended = session.execute(&statement, &[]).await;
    ended.map(drop).map_err(|error| error.during("ending the connections of the last relay"))
}

pub(super) fn holders(pipeline: &Pipeline) -> String {
    lockers(key(pipeline))
}

pub async fn wal_sender(session: &Session, pipeline: &Pipeline) -> Result<WalSender> {
    let expression = format!(
        "SELECT CASE WHEN count(*) = 0 THEN 'Gone'
            WHEN bool_or(wait_event_type IN ('Client', 'Activity')) THEN 'Waiting'
            WHEN bool_or(wait_event_type = 'Lock') THEN 'Blocked' ELSE 'Busy' END
         FROM pg_stat_activity WHERE pid IN ({})",
        lockers(key(pipeline) ^ 1)
    );
    session.value(&expression, &[]).await
}
