//! Reads and writes a pipeline's row.

use outbox_crds::{Owner, Pipeline, Reason, status::Fork};
use outbox_model::{Fingerprint, PipelineState};
use outbox_wire::{Error, Result, Session};
use tokio_postgres::types::Json;

use super::{Presence, schema::FORMAT_VERSION};
use crate::state::lease;

/// The columns that a dump makes meaningless.
const POSITIONS: [&str; 6] = ["delivered", "snapshot", "gap", "recovery", "timeline", "bookmark"];

/// Follows the table of pipelines in a `FROM`. It gives the `print` of each of a row's tables, whether it `waits`,
/// and its `checkpoint`.
pub(crate) const STORED_TABLES: &str = "LATERAL (
    SELECT value AS print, false AS waits, snapshot AS checkpoint FROM jsonb_array_elements(fingerprint -> 'tables')
    UNION ALL SELECT value -> 'print', true, (value #>> '{owed,since}')::pg_snapshot
    FROM jsonb_array_elements(fingerprint -> 'waiting')) stored";

/// What every update sets, beside its own columns.
pub(super) fn stamp() -> String {
    let voided =
        POSITIONS.map(|column| format!("{column} = CASE WHEN writer = xmin THEN {column} END"));
    format!("{}, writer = pg_current_xact_id()::xid", voided.join(", "))
}

/// Matches the row, if it is this pipeline's. `$1` to `$4` are from [`identity`].
pub(super) const OURS: &str =
    "slot = $1 AND (owner_namespace, owner_name, owner_uid) = ($2, $3, $4)";

pub(super) fn identity(pipeline: &Pipeline) -> [&str; 4] {
    let Owner { namespace, name, uid } = &pipeline.owner;
    [pipeline.slot.as_str(), namespace, name, uid]
}

/// Makes the row or takes it over. `fingerprint` is from before any repair, for a slot that is adopted.
pub(crate) async fn claim(
    session: &Session,
    pipeline: &Pipeline,
    found_empty: bool,
    fingerprint: &Fingerprint,
) -> Result<()> {
    let [slot, namespace, name, uid] = identity(pipeline);
    let (schema, publication) = (&pipeline.state_schema, pipeline.publication.as_str());
    let update = format!(
        "UPDATE {schema}.pipelines SET owner_namespace = $2, owner_name = $3, owner_uid = $4, publication = $5,
            released = false, epoch = epoch + 1, holder = NULL, report = NULL, heartbeat_at = now(), {}
         WHERE slot = $1",
        stamp()
    );
    if session.execute(&update, &[&slot, &namespace, &name, &uid, &publication]).await? == 0 {
        let insert = format!(
            "INSERT INTO {schema}.pipelines (slot, owner_namespace, owner_name, owner_uid, publication,
                found_empty, fingerprint, format_version, heartbeat_at, writer)
             VALUES ($1, $2, $3, $4, $5, $6, $7, {FORMAT_VERSION}, now(), pg_current_xact_id()::xid)"
        );
        let fingerprint = Json(fingerprint);
        session
            .execute(
                &insert,
                &[&slot, &namespace, &name, &uid, &publication, &found_empty, &fingerprint],
            )
            .await?;
    }
    Ok(())
}

async fn update(
    session: &Session,
    pipeline: &Pipeline,
    assignments: &str,
    value: &(dyn tokio_postgres::types::ToSql + Sync),
) -> Result<()> {
    let [slot, namespace, name, uid] = identity(pipeline);
    let statement = format!(
        "UPDATE {}.pipelines SET {assignments}, {} WHERE {OURS}",
        pipeline.state_schema,
        stamp()
    );
    session.execute(&statement, &[&slot, &namespace, &name, &uid, value]).await.map(drop)
}

pub(crate) async fn note_publication(session: &Session, pipeline: &Pipeline) -> Result<()> {
    update(session, pipeline, "made_publication = $5", &pipeline.publication.as_str()).await
}

/// Ends the lease for good: no relay of this owner can write or take it again.
pub(crate) async fn release(session: &Session, pipeline: &Pipeline) -> Result<()> {
    update(session, pipeline, "released = $5, epoch = epoch + 1, holder = NULL", &true).await
}

/// Any relay may, since the one that knows how far events were sent need not win the next lease.
pub async fn record_fork(session: &Session, pipeline: &Pipeline, fork: &Fork) -> Result<()> {
    let further = "fork = CASE WHEN fork -> 'from' = $5::jsonb -> 'from'
        AND (fork ->> 'to')::pg_lsn >= ($5 ->> 'to')::pg_lsn THEN fork
        WHEN fork -> 'from' = $5 -> 'from' AND fork ->> 'since' < $5 ->> 'since' THEN fork || jsonb_build_object('to', $5 -> 'to')
        ELSE $5 END";
    update(session, pipeline, further, &Json(fork)).await
}

/// Reads positions from a dump as absent, as the next write will leave them.
pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Option<PipelineState>> {
    read_columns(session, pipeline, "*").await
}

/// The same with no fingerprint and no scan, which grow with the number of tables.
pub async fn read_summary(session: &Session, pipeline: &Pipeline) -> Result<Option<PipelineState>> {
    let columns = "format_version, id, owner_namespace, owner_name, owner_uid, released, publication, made_publication,
        found_empty, epoch, holder, heartbeat_at, report, started, delivered, snapshot, gap, timeline, fork, bookmark,
        writer, recovery - 'scan' AS recovery";
    read_columns(session, pipeline, columns).await
}

async fn read_columns(
    session: &Session,
    pipeline: &Pipeline,
    columns: &str,
) -> Result<Option<PipelineState>> {
    // Asking a table that is not there would fill the server's log while a relay waits for it.
    if Presence::read(session, pipeline).await? == Presence::Missing {
        return Ok(None);
    }
    let expression = format!(
        "SELECT to_jsonb(p) - CASE WHEN writer = row_xmin THEN '{{}}' ELSE $2::text[] END
            || jsonb_build_object('held', EXISTS ({holders}),
                'dead_letters', (SELECT count(*) FROM (SELECT FROM {schema}.dead_letters WHERE slot = $1 LIMIT 10000) few),
                'silent_seconds', extract(epoch FROM clock_timestamp() - heartbeat_at))
         FROM (SELECT {columns}, xmin AS row_xmin,
                CASE WHEN delivered IS NULL THEN fingerprint ? 'detached' END IS TRUE AS was_detached
            FROM {schema}.pipelines WHERE slot = $1) p",
        holders = lease::holders(pipeline),
        schema = pipeline.state_schema,
    );
    let slot = pipeline.slot.as_str();
    let found: Result<Option<serde_json::Value>> =
        session.value(&expression, &[&slot, &&POSITIONS[..]]).await;
    let format = match &found {
        Ok(row) => row.as_ref().and_then(|row| row["format_version"].as_i64()),
        // A later version may have changed all but these two columns.
        Err(error) if error.problem.reason == Reason::DatabaseError => {
            let schema = &pipeline.state_schema;
            let alone = format!("SELECT format_version FROM {schema}.pipelines WHERE slot = $1");
            session.value(&alone, &[&slot]).await.unwrap_or_default()
        }
        Err(_) => None,
    };
    if let Some(format) = format.filter(|format| *format > FORMAT_VERSION.into()) {
        let cause = format!(
            "the pipeline's row has format {format}, and this version reads {FORMAT_VERSION}"
        );
        return Err(Error::new(Reason::StateTooNew, cause));
    }
    found?.map(serde_json::from_value).transpose().map_err(Error::protocol)
}
