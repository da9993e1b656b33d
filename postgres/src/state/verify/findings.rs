//! The progress and the findings of each verification. `task` is the id of its task.

use outbox_crds::Pipeline;
use outbox_model::verify::{Finding, PERIODIC, Verdict, Verification};
use outbox_wire::{Result, Session};
use serde_json::json;

use crate::state::text::storable;

/// One statement deletes no more.
const DELETE_ROWS: u64 = 5000;
/// The findings of earlier tasks are kept, newest first, within both of these.
const KEPT_TASKS: u32 = 100;
const KEPT_FINDINGS: u32 = 1_000_000;

pub async fn read_progress(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
) -> Result<Option<Verification>> {
    let schema = &pipeline.state_schema;
    let progress =
        format!("SELECT progress FROM {schema}.verifications WHERE (slot, task) = ($1, $2)");
    session.value(&progress, &[&pipeline.slot.as_str(), &task]).await
}

pub async fn store_progress(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    progress: &Verification,
) -> Result<()> {
    let statement = format!(
        "INSERT INTO {}.verifications (slot, task, progress) VALUES ($1, $2, $3::text::jsonb)
         ON CONFLICT (slot, task) DO UPDATE SET progress = excluded.progress",
        pipeline.state_schema
    );
    let progress = storable(session, &json!(progress).to_string()).await?;
    session.execute(&statement, &[&pipeline.slot.as_str(), &task, &progress]).await.map(drop)
}

pub async fn read_verdict(session: &Session, pipeline: &Pipeline) -> Result<Verdict> {
    let schema = &pipeline.state_schema;
    let verdict =
        format!("SELECT verdict FROM {schema}.verifications WHERE (slot, task) = ($1, {PERIODIC})");
    let found: Option<Verdict> = session.value(&verdict, &[&pipeline.slot.as_str()]).await?;
    Ok(found.unwrap_or_default())
}

/// With no trouble in it, the round has ended, and its progress is forgotten.
pub async fn store_verdict(
    session: &Session,
    pipeline: &Pipeline,
    verdict: &Verdict,
) -> Result<()> {
    let statement = format!(
        "INSERT INTO {}.verifications AS old (slot, task, verdict) VALUES ($1, {PERIODIC}, $2::text::jsonb)
         ON CONFLICT (slot, task) DO UPDATE SET verdict = excluded.verdict, progress = CASE WHEN $3 THEN old.progress END",
        pipeline.state_schema
    );
    let (text, goes_on) =
        (storable(session, &json!(verdict).to_string()).await?, verdict.trouble.is_some());
    session.execute(&statement, &[&pipeline.slot.as_str(), &text, &goes_on]).await.map(drop)
}

pub async fn add(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    findings: &[Finding],
) -> Result<()> {
    let columns = "kind, event_id, outbox_table, topic, kafka_partition, kafka_offset, detail, repaired, digest";
    let statement = format!(
        "INSERT INTO {0}.findings (slot, task, {columns})
         SELECT $1, $2, {columns} FROM json_populate_recordset(NULL::{0}.findings, $3::text::json)",
        pipeline.state_schema
    );
    let findings = storable(session, &json!(findings).to_string()).await?;
    session.execute(&statement, &[&pipeline.slot.as_str(), &task, &findings]).await.map(drop)
}

/// Deletes some of the task's findings from `digest` on, and gives whether there may be more.
pub async fn delete_from(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    digest: i64,
) -> Result<bool> {
    let statement = format!(
        "DELETE FROM {0}.findings WHERE ctid = ANY (ARRAY(SELECT ctid FROM {0}.findings
            WHERE slot = $1 AND task = $2 AND digest >= $3 LIMIT {DELETE_ROWS}))",
        pipeline.state_schema
    );
    let deleted = session.execute(&statement, &[&pipeline.slot.as_str(), &task, &digest]).await?;
    Ok(deleted == DELETE_ROWS)
}

/// Deletes some findings of the tasks that are no longer kept, and gives whether there may be more.
pub async fn delete_expired(session: &Session, pipeline: &Pipeline) -> Result<bool> {
    let (schema, slot) = (&pipeline.state_schema, pipeline.slot.as_str());
    let expired = format!(
        "SELECT min(task) FROM (SELECT task, count(*) OVER newer AS tasks,
                sum((progress #>> '{{tally,kept}}')::bigint) OVER newer AS findings
            FROM {schema}.verifications v WHERE slot = $1 AND task <> {PERIODIC}
                AND NOT EXISTS (SELECT FROM {schema}.tasks WHERE id = v.task AND phase IN ('Pending', 'Running'))
            WINDOW newer AS (ORDER BY task DESC)) ended
         WHERE tasks > {KEPT_TASKS} OR findings > {KEPT_FINDINGS}"
    );
    let Some(task) = session.value::<Option<i64>>(&expired, &[&slot]).await? else {
        return Ok(false);
    };
    if !delete_from(session, pipeline, task, 0).await? {
        let forget = format!("DELETE FROM {schema}.verifications WHERE (slot, task) = ($1, $2)");
        session.execute(&forget, &[&slot, &task]).await?;
    }
    Ok(true)
}

/// Those of `digests` whose events the task is to send, each with whether it has.
pub async fn repairs(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    digests: &[i64],
) -> Result<Vec<(i64, bool)>> {
    // One descent of the index for each, whatever the planner knows of the table.
    let expression = format!(
        "ARRAY(SELECT json_build_array(wanted, repaired) FROM unnest($3::bigint[]) wanted,
            LATERAL (SELECT repaired FROM {}.findings WHERE (slot, task, digest) = ($1, $2, wanted)
                AND repaired IS NOT NULL ORDER BY seq LIMIT 1) found)",
        pipeline.state_schema
    );
    session.value(&expression, &[&pipeline.slot.as_str(), &task, &digests]).await
}

pub async fn mark_repaired(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    digests: &[i64],
) -> Result<()> {
    let statement = format!(
        "UPDATE {0}.findings SET repaired = true WHERE ctid = ANY (ARRAY(SELECT place FROM unnest($3::bigint[]) wanted,
            LATERAL (SELECT ctid AS place FROM {0}.findings WHERE (slot, task, digest) = ($1, $2, wanted)
                AND NOT repaired ORDER BY seq LIMIT 1) found))",
        pipeline.state_schema
    );
    session.execute(&statement, &[&pipeline.slot.as_str(), &task, &digests]).await.map(drop)
}
