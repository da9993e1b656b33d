//! What the journal can tell a recovery.

use outbox_crds::Pipeline;
use outbox_model::{HaltCause, Proof, Snapshot};
use outbox_wire::{Error, RawConnection, Result, Session};

use super::name_in_sql;
use crate::{
    scan,
    xid::{NEXT_XID, hides, widened},
};

/// Holds for the entries of transactions that `since` does not cover. One from a dump may lie in the future.
fn uncovered(since: &Snapshot) -> String {
    format!("kind <> 'start' AND tx < {NEXT_XID}::text::xid8 AND {}", hides(since, "tx"))
}

/// Holds if no entry of a transaction that `since` does not cover has been trimmed.
fn reaches_back(journal: &str, since: &Snapshot) -> String {
    format!("(SELECT bool_and(tx <= '{}') FROM {journal} WHERE kind = 'start') IS TRUE", since.xmin)
}

/// A query that compares the journal with the table. It reads all rows that a recovery would.
fn statement(pipeline: &Pipeline, proof: &Proof) -> String {
    let journal = name_in_sql(pipeline);
    match proof {
        // With `session_replication_role = replica` an insert gets no entry at commit.
        Proof::SinceCheckpoint(since) => format!(
            "SELECT CASE WHEN NOT {reaches_back} THEN 'journalTrimmed'
                    WHEN bool_or(updated) THEN 'rowsChanged'
                    WHEN bool_or(recorded.rows > coalesce(found.rows, 0)) THEN 'rowsRemoved'
                    WHEN bool_or(uncounted OR coalesce(recorded.rows, 0) < found.rows) THEN 'rowsUnrecorded' ELSE '' END
             FROM (SELECT tx, sum(rows) AS rows, bool_or(kind = 'update') AS updated,
                    count(*) FILTER (WHERE kind IN ('insert', 'unlogged')) > count(*) FILTER (WHERE kind = 'commit') AS uncounted
                FROM {journal} WHERE {entries} GROUP BY tx) recorded
             FULL JOIN (SELECT outbox.tx, count(*) AS rows FROM {outbox} outbox WHERE {rows} GROUP BY 1) found USING (tx)",
            reaches_back = reaches_back(&journal, since),
            entries = uncovered(since),
            outbox = pipeline.outbox(),
            rows = scan::uncovered_by_tx(since),
),
        Proof::BeforeFirstSlot(since) => format!(
                "SELECT CASE WHEN bool_or(kind = 'update') THEN 'rowsChanged'
                    WHEN sum(rows) > (SELECT count(*) FROM {}) THEN 'rowsRemoved' ELSE '' END
                 FROM {} WHERE {}",
                pipeline.outbox(),
                name_in_sql(pipeline),
                uncovered(since)
),
    }
}

/// Gives why the proof fails, if it does. It may take any time, and sees what the connection's transaction sees.
pub async fn prove(
    connection: &mut RawConnection,
    pipeline: &Pipeline,
    proof: &Proof,
) -> Result<Option<HaltCause>> {
    connection.start(&statement(pipeline, proof)).await?;
    let answer = connection.finish().await.map_err(|error| error.during("reading the journal"))?;
    read(answer.concat())
}

/// Like [`prove`], within the time of an ordinary statement.
pub async fn prove_briefly(
    session: &Session,
    pipeline: &Pipeline,
    proof: &Proof,
) -> Result<Option<HaltCause>> {
    read(session.value(&statement(pipeline, proof), &[]).await?)
}

fn read(answer: String) -> Result<Option<HaltCause>> {
    let cause = (!answer.is_empty()).then(|| serde_json::from_value(answer.into()));
    cause.transpose().map_err(Error::protocol)
}

/// A join that gives each row `outbox` its place in commit order as `commits.position`, unless that is trimmed.
pub(crate) fn commit_order(journal: &str, since: Option<&Snapshot>) -> String {
    let xmin = |row: &str| widened(&format!("{row}.xmin"));
    let tx = match since {
        // A row that is read though its `tx` is covered, or lies in the future, was given that value.
        Some(since) => format!(
            "CASE WHEN {} AND outbox.tx < {NEXT_XID}::text::xid8 THEN outbox.tx::text::bigint ELSE {} END",
            hides(since, "outbox.tx"),
            xmin("outbox")
        ),
        None => "outbox.tx::text::bigint".into(),
    };
    // After a restore from a dump, transaction ids are used again. What the dump brought has an `xmin` below such an id.
    format!(
        "LEFT JOIN (SELECT tx::text::bigint, {} < tx::text::bigint AS restored, max(position) AS position
            FROM {journal} entry WHERE kind IN ('commit', 'overtaken') GROUP BY 1, 2) commits
         ON commits.tx = {tx} AND commits.restored = ({} < {tx})",
        xmin("entry"),
        xmin("outbox"),
    )
}

/// The leaves that were written to while unlogged, or `None` if the journal does not reach back to `checkpoint`.
pub(crate) async fn unlogged_since(
    session: &Session,
    pipeline: &Pipeline,
    checkpoint: &Snapshot,
) -> Result<Option<Vec<u32>>> {
    let journal = name_in_sql(pipeline);
    let leaves = format!(
        "CASE WHEN {} THEN ARRAY(SELECT DISTINCT relation::bigint FROM {journal} WHERE kind = 'unlogged' AND {}) END",
        reaches_back(&journal, checkpoint),
        uncovered(checkpoint)
    );
    session.value(&leaves, &[]).await
}

/// Whether the transaction `tx` inserted into `leaf` while that was a part of the outbox.
pub(crate) async fn has_insert(
    session: &Session,
    pipeline: &Pipeline,
    tx: &str,
    leaf: u32,
) -> Result<bool> {
    let any = format!(
        "EXISTS (SELECT FROM {} WHERE relation = $1 AND tx = $2::text::xid8 AND kind <> 'update')",
        name_in_sql(pipeline)
    );
    session.value(&any, &[&leaf, &tx]).await
}

/// Whether a transaction from `horizon` on may have written to `leaf`.
pub(crate) async fn has_insert_since(
    session: &Session,
    pipeline: &Pipeline,
    horizon: u64,
    leaf: u32,
) -> Result<bool> {
    let (journal, since) = (name_in_sql(pipeline), Snapshot::before(horizon));
    let any = format!(
        "NOT {} OR EXISTS (SELECT FROM {journal} WHERE relation = $1 AND {})",
        reaches_back(&journal, &since),
        uncovered(&since)
    );
    session.value(&any, &[&leaf]).await
}
