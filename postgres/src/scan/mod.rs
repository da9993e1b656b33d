//! The SQL of a scan, which the engine puts together into pages.
//!
//! Each statement reads a few blocks or rows of one leaf, and lets go of its locks. None sorts more than a step of
//! an index gives, or makes a temporary file or table.

mod commit_order;
mod leaves;
mod marks;
mod places;
mod query;
mod reader;
mod recent;
mod statements;

use outbox_model::{Column, Snapshot, TablePrint};
use outbox_wire::{RawConnection, Result};

pub(crate) use self::{leaves::Leaf, marks::Marks, statements::Ask};
pub use self::{
    leaves::has_rows, query::ScanQuery, reader::Reader, recent::recent_rows, statements::Statements,
};
use crate::xid::{hides, widened};

/// Enough for any hash table or sort of a scan, whatever the server's own setting.
pub(crate) const NO_TEMPORARY_FILES: &str = "SET LOCAL work_mem = '16MB';";

/// How far the order of a recovery is sure to be commit order, for status.
pub(crate) fn describe_order(
    order: Option<&Column>,
    by_commit_time: bool,
    has_journal: bool,
) -> String {
    let remedy = "Give the table a journal, or set track_commit_timestamp = on.";
    match (by_commit_time, order) {
        _ if has_journal => "In commit order, as the table's journal records it.".into(),
        (true, Some(column)) => format!("By commit time, then by {:?}.", column.name),
        (true, None) => "By commit time.".into(),
        (false, Some(Column { name, rising: true, .. })) => format!(
            "By {name:?}. Commit order is unproven: it holds only if the application locks an \
                 aggregate before it writes the event. {remedy}"
        ),
        (false, Some(Column { name, .. })) => format!(
            "By {name:?}. Commit order is unproven: the column is filled from neither a sequence \
                 nor clock_timestamp(). {remedy}"
        ),
        (false, None) => {
            format!("As stored. Commit order is unproven: there is no outbox.orderColumn. {remedy}")
        }
    }
}

/// Whether a part of `table` was rewritten after the open transaction's snapshot, and so looks empty in it.
pub async fn was_rewritten(connection: &mut RawConnection, table: &TablePrint) -> Result<bool> {
    let oids = array(table.family());
    let any = format!(
        "SELECT EXISTS (SELECT FROM pg_class WHERE oid = ANY ('{oids}') AND relfilenode <> pg_relation_filenode(oid))"
    );
    Ok(connection.row(&any).await? != ["f"])
}

fn array(numbers: impl IntoIterator<Item: ToString>) -> String {
    format!("{{{}}}", Vec::from_iter(numbers.into_iter().map(|it| it.to_string())).join(","))
}

/// A row written under a savepoint has an `xmin` that looks visible while its transaction is open, so `xmin` is
/// compared only with the snapshot's lower bound.
fn uncovered_by_xmin(since: &Snapshot) -> String {
    format!("{} >= {}", written_by(), since.xmin)
}

/// `tx` is exact, and has an index. After a restore from a dump it may lie in the future, and `xmin` decides.
pub(crate) fn uncovered_by_tx(since: &Snapshot) -> String {
    format!("{} AND {}", uncovered_by_xmin(since), hides(since, "outbox.tx"))
}

/// The transaction that wrote the row `outbox`. No re-read selects the row once a checkpoint's lower bound is above this.
pub(crate) fn written_by() -> String {
    widened("outbox.xmin")
}
