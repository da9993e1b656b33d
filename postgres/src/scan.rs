//! The query that finds the rows which a checkpoint may not cover, and its order.

use std::collections::BTreeSet;

use outbox_crds::{Identifier, Pipeline, Problem};
use outbox_model::{Column, Fingerprint, ScanColumns, ScanScope, Snapshot, Table};
use outbox_wire::RawConnection;

use crate::{
    journal,
    xid::{hides, widened},
};

pub(crate) struct ScanQuery {
    /// What follows `FROM`.
    pub(crate) source: String,
    /// The journal's name, for a table that has one.
    journal: String,
    by_commit_time: bool,
    pub(crate) time: Option<Column>,
    pub(crate) order: Option<Column>,
    /// The column that holds each row's top-level transaction.
    tx: Option<Column>,
}

impl ScanQuery {
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        tracks_commit_time: bool,
    ) -> Result<Self, Problem> {
        let ScanColumns { time, order } = ScanColumns::new(pipeline, table)?;
        Ok(Self {
            source: format!("{} outbox", pipeline.outbox()),
            journal: journal::name_in_sql(pipeline),
            time,
            by_commit_time: tracks_commit_time,
            order,
            tx: table.tx().cloned(),
        })
    }

    /// How far the order is sure to be commit order, for status.
    pub(crate) fn describe_order(&self, has_journal: bool) -> String {
        let remedy = "Give the table a journal, or set track_commit_timestamp = on.";
        match (self.by_commit_time, &self.order) {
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
            (false, None) => format!(
                "As stored. Commit order is unproven: there is no outbox.orderColumn. {remedy}"
            ),
        }
    }

    pub fn statement(&self, columns: &[&str], scope: &ScanScope<'_>) -> String {
        let quoted = |name: &str| Identifier::new(name).ok().map(|name| format!("outbox.{name}"));
        let columns: Vec<String> = columns.iter().filter_map(|name| quoted(name)).collect();
        let order = [
            scope.is_journaled.then(|| "commits.position NULLS FIRST".into()),
            self.by_commit_time.then(|| "pg_xact_commit_timestamp(outbox.xmin) NULLS FIRST".into()),
            self.order.as_ref().and_then(|column| quoted(&column.name)),
            Some("outbox.tableoid, outbox.ctid".into()),
        ];
        let join = scope.is_journaled.then(|| journal::commit_order(&self.journal, scope.since));
        format!(
            "SELECT {} FROM {} {} WHERE {} ORDER BY {}",
            columns.join(", "),
            self.source,
            join.unwrap_or_default(),
            self.condition(scope),
            order.into_iter().flatten().collect::<Vec<_>>().join(", "),
        )
    }

    fn condition(&self, ScanScope { since, candidate, is_proven, .. }: &ScanScope<'_>) -> String {
        let Some(since) = since else { return "true".into() };
        let uncovered = match self.tx {
            None => uncovered_by_xmin(since),
            Some(_) if *is_proven => uncovered_by_tx(since),
            // An insert can give `tx` any value. So it counts only where `xmin` bears it out, or says nothing
            // because the table was rewritten.
            Some(_) => format!(
                "{} AND (NOT ({}) AND (outbox.xmin = outbox.tx::xid OR outbox.xmin = ANY ('{}'))) IS NOT TRUE",
                uncovered_by_xmin(since),
                hides(since, "outbox.tx"),
                array(BTreeSet::from_iter(candidate.fingerprint.rewriters())),
            ),
        };
        match &candidate.joined_with_rows()[..] {
            [] => uncovered,
            leaves => format!("{uncovered} OR outbox.tableoid = ANY ('{}')", array(leaves)),
        }
    }
}

/// Starts the query for the streamed columns of the rows in `scope`, and leaves its answer to be read as frames.
pub async fn start(
    connection: &mut RawConnection,
    pipeline: &Pipeline,
    table: &Table,
    scope: &ScanScope<'_>,
) -> outbox_wire::Result<()> {
    let [setting] = connection.row("SELECT current_setting('track_commit_timestamp')").await?;
    let columns = Vec::from_iter(table.streamed().map(|column| column.name.as_str()));
    connection
        .start(&ScanQuery::new(pipeline, table, setting == "on")?.statement(&columns, scope))
        .await
}

/// Whether a part of the table was rewritten after the open transaction's snapshot, and so looks empty in it.
pub async fn was_rewritten(
    connection: &mut RawConnection,
    fingerprint: &Fingerprint,
) -> outbox_wire::Result<bool> {
    let oids = array(fingerprint.table().iter().chain(fingerprint.partitions()));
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
