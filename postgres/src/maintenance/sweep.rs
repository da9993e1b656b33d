//! Deletes expired, delivered rows in small batches. It walks the table by block, and so needs no index.

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use outbox_wire::{Result, SqlState};
use serde::Deserialize;

use super::{Maintenance, Observed, partitioning::Relation, readers::Readers};
use crate::{calendar::literal, removals, scan::written_by, script, state::SweepCursor};

const STRIDE_BLOCKS: u64 = 256;
const BATCH_ROWS: usize = 1000;

/// The rows that have expired, of the stride that begins at `block`.
fn expired(observed: &Observed, cutoff: Timestamp, block: u64) -> String {
    format!(
        "outbox.ctid >= '({block},0)' AND outbox.ctid < '({},0)' AND outbox.{} < {}",
        block + STRIDE_BLOCKS,
        observed.policy.time_column,
        literal(cutoff)
    )
}

impl Maintenance<'_> {
    pub(super) async fn sweep(&mut self, relation: &Relation, block: u64, cutoff: Timestamp) {
        if let Err(held) = self.observed.readers.require_examined(&self.observed.print, relation) {
            self.notes.sweep_trouble = Some(held);
            return;
        }
        if self.observed.notes.cursor.is_none_or(|cursor| cursor.relation != relation.oid) {
            self.notes.awaited = None;
        }
        let walked = self.walk(relation, block, cutoff).await;
        self.notes.sweep_trouble = walked.err().map(|error| {
            let name = &relation.name;
            let cause = format!("could not delete from {name}: {}", script::why(&error));
            let trouble = Problem::new(Reason::RetentionFailed, cause);
            if !error.is(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) {
                return trouble;
            }
            trouble.with_remedy(format!(
                "Have the publication publish only inserts, or run ALTER TABLE {name} REPLICA IDENTITY FULL;"
            ))
        });
    }

    async fn walk(&mut self, relation: &Relation, mut block: u64, cutoff: Timestamp) -> Result<()> {
        #[derive(Deserialize)]
        struct Stride {
            lowest: Option<u64>,
            highest: Option<u64>,
            blocks: u64,
        }
        let Relation { name, oid } = relation;
        let (horizon, written_by) = (self.observed.readers.horizon()?, written_by());
        self.notes.cursor = Some(SweepCursor { relation: *oid, block });
        for () in super::for_a_while(std::iter::repeat(())) {
            let expired = expired(self.observed, cutoff, block);
            let look = format!(
                "SELECT min({written_by}) AS lowest, max({written_by}) AS highest,
                    pg_relation_size({oid}::oid) / current_setting('block_size')::int AS blocks
                 FROM ONLY {name} outbox WHERE {expired}"
            );
            let stride: Stride = self.session.row(&look, &[]).await?;
            let undelivered = stride.highest.filter(|highest| *highest >= horizon);
            self.notes.awaited = self.notes.awaited.max(undelivered);
            if stride.lowest.is_some_and(|lowest| lowest < horizon)
                && self.session.transaction(self.delete(relation, &expired)).await? == BATCH_ROWS
            {
                continue;
            }
            block += STRIDE_BLOCKS;
            self.notes.cursor =
                (block < stride.blocks).then_some(SweepCursor { relation: *oid, block });
            if self.notes.cursor.is_none() {
                self.notes.swept = Some(self.observed.now);
                break;
            }
        }
        Ok(())
    }

    /// One batch. Gives the number of its rows.
    async fn delete(&self, Relation { name, oid }: &Relation, expired: &str) -> Result<usize> {
        #[derive(Deserialize)]
        struct Deleted {
            transaction: u64,
        }
        let Self { session, pipeline, observed, .. } = self;
        let readers = Readers::pin(session, pipeline, &observed.policy.table).await?;
        let (horizon, referred) = (readers.horizon()?, readers.is_referred());
        let written_by = written_by();
        let removable = format!(
            "{expired} AND {written_by} < {horizon} AND outbox.tableoid = {oid} AND {referred} IS NOT TRUE"
        );
        let delete = format!(
            "DELETE FROM ONLY {name} outbox WHERE {removable} AND outbox.ctid = ANY (ARRAY(
                SELECT outbox.ctid FROM ONLY {name} outbox WHERE {removable} LIMIT {BATCH_ROWS}))
             RETURNING {written_by} AS transaction"
        );
        session.batch("SET LOCAL lock_timeout = '40ms'").await?;
        let deleted: Vec<Deleted> = session.rows(&delete, &[]).await?;
        if let Some(highest) = deleted.iter().map(|row| row.transaction).max() {
            let record =
                removals::record(pipeline, observed.partitioning.oid, &highest.to_string(), None);
            session.batch(&record).await?;
            tracing::debug!(pipeline = %pipeline.owner, rows = deleted.len(), "deleted expired rows");
        }
        Ok(deleted.len())
    }
}
