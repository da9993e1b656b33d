//! Which rows a scan of the table reads, and in which order.

use jiff::Timestamp;
use outbox_crds::{Pipeline, Problem, Reason, task::Replay};
use serde::{Deserialize, Serialize};

use crate::{
    CheckpointCandidate, Column, HaltCause, MarkColumns, MarkRanges, Progress, Rows, Snapshot,
    Table, TablePrint,
};

/// The built-in types that `ORDER BY` refuses.
const UNORDERED: [&str; 12] = [
    "json", "jsonpath", "xml", "xid", "cid", "point", "line", "lseg", "box", "path", "polygon",
    "circle",
];

/// `outbox.timeColumn` and `outbox.orderColumn`, with their defaults.
pub struct ScanColumns {
    pub time: Option<Column>,
    pub order: Option<Column>,
}

impl ScanColumns {
    pub fn new(pipeline: &Pipeline, table: &Table) -> Result<Self, Problem> {
        let outbox = &pipeline.spec.outbox;
        let named = |field: &str, name: &str| {
            let cause = format!("outbox.{field} names the column {name:?}, which the table lacks");
            match name {
                "" => Ok(None),
                _ => table.column(name).map(Some).ok_or(Problem::new(Reason::ColumnMissing, cause)),
            }
        };
        let time = match &outbox.time_column {
            Some(name) => named("timeColumn", name)?,
            None => table.column("created_at"),
        };
        let order = match &outbox.order_column {
            Some(name) => named("orderColumn", name)?,
            None => table.column("seq").or(time),
        };
        if let Some(Column { name, type_name, .. }) = order
            && UNORDERED.contains(&type_name.trim_start_matches('_'))
        {
            let cause =
                format!("outbox.orderColumn is {name:?}, and its type {type_name} has no order");
            return Err(Problem::new(Reason::ColumnUnsupported, cause));
        }
        Ok(Self { time: time.cloned(), order: order.cloned() })
    }
}

/// The rows that a scan is for.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// With the catalog as it was when the recovery began.
    Recovery(&'a RecoveryScope, &'a TablePrint),
    /// With the end of its range: the request's, or else the time at which that was recorded.
    Replay(&'a Replay, Timestamp),
    /// Every row, whatever its time.
    Whole,
    /// All rows, only to be listed. The value of each one's rank is its mark, as text.
    Marks(&'a MarkColumns),
}

/// Which rows a recovery reads, and what it may rely on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryScope {
    /// The checkpoint, or `None` for all rows.
    pub since: Option<Snapshot>,
    /// That of the new slot, which lists savepoints and so can judge a row by its `xmin`. That of a table which joins
    /// does not, so once it is no longer held, only `tx` tells that a row came too late.
    pub until: Snapshot,
    /// The leaves that brought rows with them, and so are read whole.
    pub joined: Vec<u32>,
    /// The journal has the commit of each row, unless that is older than all that it has.
    pub is_journaled: bool,
    /// The journal has proved that `tx` finds each row that the checkpoint does not cover.
    pub is_proven: bool,
    /// On attaching: no other rows are read, since the stored proof shows them to be delivered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<MarkRanges>,
}

impl RecoveryScope {
    /// `candidate` is examined against `progress`. `proof` is what a [`Proof`](crate::Proof) found, if one was run.
    pub fn new(
        progress: &Progress,
        rows: Rows,
        (candidate, now): (&CheckpointCandidate, &TablePrint),
        proof: Option<Option<HaltCause>>,
        until: Snapshot,
    ) -> Self {
        let checkpoint = progress.checkpoint_of(now).filter(|_| rows == Rows::SinceCheckpoint);
        let since = checkpoint.and_then(|checkpoint| checkpoint.snapshot).cloned();
        let was_interrupted = checkpoint.is_some_and(|then| {
            since.is_some() && then.table.has_journal() && !now.has_journal_of(then.table)
        });
        let is_journaled =
            now.has_journal() && !was_interrupted && proof != Some(Some(HaltCause::RowsUnrecorded));
        let joined = candidate.joined_with_rows(now);
        Self { since, until, joined, is_journaled, is_proven: proof == Some(None), only: None }
    }
}
