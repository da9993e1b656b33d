//! The query that finds the rows which a checkpoint may not cover, and its order.

use outbox_crds::{Identifier, Pipeline, Problem, Reason};

use crate::{
    Snapshot,
    catalog::{Column, Table},
};

/// The built-in types that `ORDER BY` refuses.
const UNORDERED: [&str; 12] = [
    "json", "jsonpath", "xml", "xid", "cid", "point", "line", "lseg", "box", "path", "polygon",
    "circle",
];

pub struct Reread {
    /// What follows `FROM`.
    pub(crate) source: String,
    by_commit_time: bool,
    pub(crate) time: Option<Column>,
    pub(crate) order: Option<Column>,
    /// The column that holds each row's top-level transaction.
    tx: Option<Column>,
}

impl Reread {
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        tracks_commit_time: bool,
    ) -> Result<Self, Problem> {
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
        Ok(Self {
            // The stream has no rows of a table that merely inherits.
            source: format!(
                "{}{} outbox",
                if table.partitioned { "" } else { "ONLY " },
                pipeline.outbox()
            ),
            time: time.cloned(),
            by_commit_time: tracks_commit_time,
            order: order.cloned(),
            tx: table.tx().cloned(),
        })
    }

    /// How far the order is sure to be commit order, for status.
    pub(crate) fn describe_order(&self) -> String {
        let remedy = "Set track_commit_timestamp = on.";
        match (self.by_commit_time, &self.order) {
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
            (false, None) => format!(
                "As stored. Commit order is unproven: there is no outbox.orderColumn. {remedy}"
            ),
        }
    }

    /// Selects `columns` in the snapshot `reading`: of all rows, or of those that `since` may not cover.
    pub fn statement(
        &self,
        columns: &[&str],
        since: Option<&Snapshot>,
        reading: &Snapshot,
    ) -> String {
        let quoted = |name: &str| Identifier::new(name).ok().map(|name| format!("outbox.{name}"));
        let columns: Vec<String> = columns.iter().filter_map(|name| quoted(name)).collect();
        let order = [
            self.by_commit_time.then(|| "pg_xact_commit_timestamp(outbox.xmin) NULLS FIRST".into()),
            self.order.as_ref().and_then(|column| quoted(&column.name)),
            Some("outbox.tableoid, outbox.ctid".into()),
        ];
        format!(
            "SELECT {} FROM {} WHERE {} ORDER BY {}",
            columns.join(", "),
            self.source,
            since.map_or("true".into(), |since| self.uncovered(since, reading)),
            order.into_iter().flatten().collect::<Vec<_>>().join(", "),
        )
    }

    /// A row written under a savepoint has an `xmin` that looks visible while its transaction is open,
    /// so `xmin` is compared only with the snapshot's lower bound. `tx` is exact, and has an index.
    fn uncovered(&self, since: &Snapshot, reading: &Snapshot) -> String {
        let (oldest, newest) = (since.xmin, reading.xmax);
        let by_xmin = format!("{} >= {oldest}", widened_xmin(&newest.to_string()));
        let by_tx =
            format!("outbox.tx >= '{oldest}' AND NOT pg_visible_in_snapshot(outbox.tx, '{since}')");
        match &self.tx {
            None => by_xmin,
            Some(tx) if tx.nullable => format!("{by_xmin} AND (outbox.tx IS NULL OR {by_tx})"),
            Some(_) => format!("{by_xmin} AND {by_tx}"),
        }
    }
}

/// The `xmin` of the row `outbox` in 64 bits, given the `xmax` of the snapshot that reads it.
fn widened_xmin(newest: &str) -> String {
    format!("{newest} - (({newest} - outbox.xmin::text::bigint) & 4294967295)")
}

/// The transaction that wrote the row `outbox`. No re-read selects the row once a checkpoint's lower
/// bound is above this. After a restore from a dump `tx` may lie far in the future, and `xmin` decides.
pub(crate) fn written_by(has_tx: bool) -> String {
    let xmin = widened_xmin("(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)");
    if has_tx { format!("least(outbox.tx::text::bigint, {xmin})") } else { xmin }
}
