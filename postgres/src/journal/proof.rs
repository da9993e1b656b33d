//! What the journal can tell a recovery.

use std::{collections::BTreeMap, time::Duration};

use outbox_crds::{Pipeline, TableName};
use outbox_model::{Fingerprint, HaltCause, Progress, Proof, Snapshot, Table};
use outbox_wire::{Charset, Result, Session};
use serde::Deserialize;

use crate::{
    scan::{self, Ask, Leaf, Marks, NO_TEMPORARY_FILES, Statements},
    xid::{NEXT_XID, hides},
};

/// Holds for the entries of transactions that `since` does not cover. One from a dump may lie in the future.
fn uncovered(since: &Snapshot) -> String {
    format!("kind <> 'start' AND tx < {NEXT_XID}::text::xid8 AND {}", hides(since, "tx"))
}

/// Holds if no entry of a transaction that `since` does not cover has been trimmed.
fn reaches_back(journal: &str, since: &Snapshot) -> String {
    format!("(SELECT bool_and(tx <= '{}') FROM {journal} WHERE kind = 'start') IS TRUE", since.xmin)
}

/// Transactions are counted in this many buckets, so that no count spills to disk.
const BUCKETS: u64 = 4096;

/// By bucket: a number of rows, and a sum that tells apart the transactions that they are of.
type Counts = Vec<(u64, i64, i64)>;

/// A query for the [`Counts`] of `source`, which gives `tx` and `rows`, and then for `more` aggregates.
fn count(source: &str, more: &str) -> String {
    format!(
        "SELECT id % {BUCKETS} AS bucket, coalesce(sum(rows), 0) AS rows,
            coalesce(sum(rows * (id / {BUCKETS} % 65521)), 0) AS digest {more}
         FROM (SELECT tx::text::bigint AS id, * FROM ({source}) source OFFSET 0) counted GROUP BY 1"
    )
}

const AS_COUNTS: &str = "coalesce(json_agg(json_build_array(bucket, rows, digest)), '[]')";

#[derive(Deserialize)]
struct Recorded {
    reaches_back: bool,
    has_updates: bool,
    /// With `session_replication_role = replica` an insert gets no entry at commit.
    has_uncounted: bool,
    counts: Counts,
}

/// Compares the journal with the table, one leaf at a time, in the snapshot of the transaction that is open.
async fn compare(
    connection: &mut impl Ask,
    (outbox, charset): (&Table, &Charset),
    proof: &Proof,
) -> Result<Option<HaltCause>> {
    let (table, journal) = (outbox.name.to_string(), super::name(&outbox.name).to_string());
    // Which entries count, whether none of those was trimmed, and which rows they are to be found among.
    let (recent, is_complete, (tx, wanted)) = match proof {
        Proof::SinceCheckpoint(since) => (
            uncovered(since),
            reaches_back(&journal, since),
            ("outbox.tx", scan::uncovered_by_tx(since)),
        ),
        Proof::BeforeFirstSlot(since) => (uncovered(since), "true".into(), ("0", "true".into())),
        Proof::SinceDetaching { position, rows } => (
            format!("kind = 'update' OR (kind = 'commit' AND position > {position})"),
            "true".into(),
            ("outbox.tx", Marks::new(outbox, &rows.columns, charset)?.within(rows)),
        ),
    };
    let is_since_detaching = matches!(proof, Proof::SinceDetaching { .. });
    let settings =
        format!("{NO_TEMPORARY_FILES} SET LOCAL enable_sort = off; SET LOCAL enable_hashagg = on;");
    let entries = count(
        &format!("SELECT tx, rows, kind FROM {journal} WHERE {recent}"),
        // An update has no position, so after a detach it counts only beside a commit that does.
        &format!(
            ", bool_or(kind = 'update') AND (NOT {is_since_detaching} OR bool_or(kind = 'commit')) AS updated,
             count(*) FILTER (WHERE kind IN ('insert', 'unlogged')) > count(*) FILTER (WHERE kind = 'commit') AS uncounted"
        ),
    );
    let summary = format!(
        "SELECT json_build_object('reaches_back', {is_complete}, 'has_updates', bool_or(updated) IS TRUE,
            'has_uncounted', bool_or(uncounted) IS TRUE, 'counts', {AS_COUNTS}) FROM ({entries}) buckets"
    );
    let recorded: Recorded = connection.ask(&settings, &summary).await?;
    if !recorded.reaches_back {
        return Ok(Some(HaltCause::JournalTrimmed));
    } else if recorded.has_updates {
        return Ok(Some(HaltCause::RowsChanged));
    }

    let mut missing = BTreeMap::from_iter(
        recorded.counts.into_iter().map(|(bucket, rows, digest)| (bucket, (rows, digest))),
    );
    if is_since_detaching && missing.values().all(|(rows, _)| *rows == 0) {
        return Ok(None);
    }
    for mut leaf in
        Leaf::all(connection, &table, "", None).await?.into_iter().filter(|leaf| leaf.blocks > 0)
    {
        let rows = format!(
            "SELECT {tx} AS tx, 1 AS rows FROM {} AND {wanted}",
            leaf.source(connection, &table).await?
        );
        let found = format!("SELECT {AS_COUNTS} FROM ({}) buckets", count(&rows, ""));
        for (bucket, rows, digest) in connection.ask::<Counts>(&settings, &found).await? {
            let (missing_rows, missing_digest) = missing.entry(bucket).or_default();
            (*missing_rows, *missing_digest) =
                (missing_rows.wrapping_sub(rows), missing_digest.wrapping_sub(digest));
        }
    }
    if let Proof::BeforeFirstSlot(_) = proof {
        let rows = missing.values().fold(0, |sum: i64, (rows, _)| sum.wrapping_add(*rows));
        return Ok((rows > 0).then_some(HaltCause::RowsRemoved));
    }
    Ok(if missing.values().any(|(rows, digest)| *rows > 0 || (*rows == 0 && *digest != 0)) {
        Some(HaltCause::RowsRemoved)
    } else {
        let has_more = missing.values().any(|(rows, _)| *rows < 0);
        // On attaching, the stored proof has found those rows too.
        (!is_since_detaching && (recorded.has_uncounted || has_more))
            .then_some(HaltCause::RowsUnrecorded)
    })
}

/// Gives why the proof fails, if it does. It may take any time, and sees the snapshot that is held, if one is.
pub async fn prove(
    Statements { connection, holds_snapshot, .. }: Statements<'_>,
    outbox: &Table,
    proof: &Proof,
) -> Result<Option<HaltCause>> {
    let charset = connection.charset().await?;
    if !holds_snapshot {
        connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    }
    let mut statements = Statements { connection, holds_snapshot: true, silence: Duration::MAX };
    let finding = compare(&mut statements, (outbox, &charset), proof).await;
    let finding = finding.map_err(|error| error.during("reading the journal"))?;
    if !holds_snapshot {
        connection.run("COMMIT").await?;
    }
    Ok(finding)
}

/// The first cause to halt that the journal of a streamed table would give after a lost slot, as they are `now`.
pub async fn first_finding(
    session: &Session,
    pipeline: &Pipeline,
    progress: &Progress,
    now: &Fingerprint,
) -> Result<Option<HaltCause>> {
    for table in now.tables.iter() {
        if let Some(proof) = progress.checkpoint_of(table).and_then(|it| it.proof(table))
            && let Some(finding) =
                prove_briefly(session, &Table::named(table.id(), table.name.clone()), &proof)
                    .await?
            && progress.halts_for(pipeline, table, finding)
        {
            return Ok(Some(finding));
        }
    }
    Ok(None)
}

/// Like [`prove`], with each statement within the usual time. A proof since a checkpoint needs only the name of `outbox`.
async fn prove_briefly(
    mut session: &Session,
    outbox: &Table,
    proof: &Proof,
) -> Result<Option<HaltCause>> {
    session
        .transaction(async move {
            session.batch("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
            compare(&mut session, (outbox, &Charset::default()), proof).await
        })
        .await
}

/// The place in commit order of the last commit that the journal has, or 0.
pub async fn last_position(session: &Session, outbox: &TableName) -> Result<i64> {
    session
        .value(&format!("SELECT coalesce(max(position), 0) FROM {}", super::name(outbox)), &[])
        .await
}

/// The leaves that were written to while unlogged, or `None` if the journal does not reach back to `checkpoint`.
pub(crate) async fn unlogged_since(
    session: &Session,
    outbox: &TableName,
    checkpoint: &Snapshot,
) -> Result<Option<Vec<u32>>> {
    let journal = super::name(outbox).to_string();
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
    outbox: &TableName,
    tx: &str,
    leaf: u32,
) -> Result<bool> {
    let any = format!(
        "EXISTS (SELECT FROM {} WHERE relation = $1 AND tx = $2::text::xid8 AND kind <> 'update')",
        super::name(outbox)
    );
    session.value(&any, &[&leaf, &tx]).await
}

/// Whether a transaction from `horizon` on may have written to `leaf`.
pub(crate) async fn has_insert_since(
    session: &Session,
    outbox: &TableName,
    horizon: u64,
    leaf: u32,
) -> Result<bool> {
    let (journal, since) = (super::name(outbox).to_string(), Snapshot::before(horizon));
    let any = format!(
        "NOT {} OR EXISTS (SELECT FROM {journal} WHERE relation = $1 AND {})",
        reaches_back(&journal, &since),
        uncovered(&since)
    );
    session.value(&any, &[&leaf]).await
}
