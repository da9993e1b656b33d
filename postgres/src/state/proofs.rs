//! What a detached pipeline keeps, and what attaching resets.

use outbox_crds::{Pipeline, TableName};
use outbox_model::DeliveredRows;
use outbox_wire::{Result, Session, SqlState};
use tokio_postgres::types::Json;

use super::schema::explain_absence;

/// The one table of `outbox.table` may be renamed while it is detached.
fn key(pipeline: &Pipeline, table: &TableName) -> String {
    if pipeline.has_table_list() { table.to_string() } else { String::new() }
}

pub async fn store(
    session: &Session,
    pipeline: &Pipeline,
    table: &TableName,
    proof: &DeliveredRows,
) -> Result<()> {
    let statement = format!(
        "INSERT INTO {}.proofs (slot, outbox, proof) VALUES ($1, $2, $3)
         ON CONFLICT (slot, outbox) DO UPDATE SET proof = excluded.proof",
        pipeline.state_schema
    );
    let (slot, key) = (pipeline.slot.as_str(), key(pipeline, table));
    let stored = session.execute(&statement, &[&slot, &key, &Json(proof)]).await;
    stored.map(drop).map_err(|error| explain_absence(error, pipeline))
}

pub async fn read(
    session: &Session,
    pipeline: &Pipeline,
    table: &TableName,
) -> Result<Option<DeliveredRows>> {
    let proof = format!(
        "SELECT proof FROM {}.proofs WHERE slot = $1 AND outbox = $2",
        pipeline.state_schema
    );
    session.value(&proof, &[&pipeline.slot.as_str(), &key(pipeline, table)]).await
}

/// A journal that is installed after a detach says nothing of what was written since.
pub(crate) async fn forget_journal(
    session: &Session,
    pipeline: &Pipeline,
    table: &TableName,
) -> Result<()> {
    let statement = format!(
        "UPDATE {}.proofs SET proof = proof - 'journal_position' WHERE slot = $1 AND outbox = $2",
        pipeline.state_schema
    );
    match session.execute(&statement, &[&pipeline.slot.as_str(), &key(pipeline, table)]).await {
        // A role that cannot use the table has stored no proof.
        Err(error)
            if error.is(SqlState::UNDEFINED_TABLE)
                || error.is(SqlState::INSUFFICIENT_PRIVILEGE) =>
        {
            Ok(())
        }
        outcome => outcome.map(drop),
    }
}

pub async fn remove(session: &Session, pipeline: &Pipeline) -> Result<()> {
    let statement = format!("DELETE FROM {}.proofs WHERE slot = $1", pipeline.state_schema);
    let removed = session.execute(&statement, &[&pipeline.slot.as_str()]).await;
    removed.map(drop).map_err(|error| explain_absence(error, pipeline))
}

/// Resets whatever rests on a transaction id, an OID or an LSN, and cannot tell by itself that it is from another
/// server. Each leader of a pipeline that is being attached does this first.
///
/// Detaching has voided the pipeline's row. The journal, `tx` and `removals` are judged by their own `xmin`, and the
/// position in Kafka counts only if its very transaction comes again.
pub async fn forget_positions(session: &Session, pipeline: &Pipeline) -> Result<()> {
    let cursors = format!(
        "UPDATE {}.tasks SET tally = NULL, events = 0
         WHERE slot = $1 AND phase IN ('Pending', 'Running') AND tally IS NOT NULL",
        pipeline.state_schema
    );
    session.execute(&cursors, &[&pipeline.slot.as_str()]).await.map(drop)
}
