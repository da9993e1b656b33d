//! The query that finds the rows which a checkpoint may not cover, and its order.

use std::collections::BTreeSet;

use outbox_crds::{Identifier, Pipeline, Problem, Reason};

use crate::{
    Snapshot,
    catalog::{Column, Fingerprint, Sample, Table},
    journal,
    snapshot::widened,
    state::{Doubt, Progress, Rows},
};

/// The built-in types that `ORDER BY` refuses.
const UNORDERED: [&str; 12] = [
    "json", "jsonpath", "xml", "xid", "cid", "point", "line", "lseg", "box", "path", "polygon",
    "circle",
];

pub struct Reread {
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

/// Which rows to read, and what may be relied on.
pub struct Scope<'a> {
    /// `None` for all rows.
    since: Option<&'a Snapshot>,
    sample: &'a Sample,
    /// The journal has the commit of each row, unless that is older than all that it has.
    is_journaled: bool,
    /// The journal has proved that `tx` finds each row that the checkpoint does not cover.
    is_proven: bool,
}

impl<'a> Scope<'a> {
    /// `sample` is examined against `progress`. `proof` is what a [`Proof`](crate::Proof) found, if one was run.
    pub fn new(
        progress: &'a Progress,
        rows: Rows,
        sample: &'a Sample,
        proof: Option<Option<Doubt>>,
    ) -> Self {
        let (now, since) = (
            &sample.fingerprint,
            progress.snapshot.as_ref().filter(|_| rows == Rows::SinceCheckpoint),
        );
        let was_interrupted =
            |then: &Fingerprint| since.is_some() && then.has_journal() && !now.has_journal_of(then);
        let is_journaled = now.has_journal()
            && !progress.fingerprint.as_ref().is_some_and(was_interrupted)
            && proof != Some(Some(Doubt::RowsUnrecorded));
        Self { since, sample, is_journaled, is_proven: proof == Some(None) }
    }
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
            source: format!("{} outbox", pipeline.outbox()),
            journal: journal::name_in_sql(pipeline),
            time: time.cloned(),
            by_commit_time: tracks_commit_time,
            order: order.cloned(),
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

    pub fn statement(&self, columns: &[&str], scope: &Scope<'_>) -> String {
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

    fn condition(&self, Scope { since, sample, is_proven, .. }: &Scope<'_>) -> String {
        let Some(since) = since else { return "true".into() };
        let uncovered = match self.tx {
            None => uncovered_by_xmin(since),
            Some(_) if *is_proven => uncovered_by_tx(since),
            // An insert can give `tx` any value. So it counts only where `xmin` bears it out, or says nothing
            // because the table was rewritten.
            Some(_) => format!(
                "{} AND (NOT ({}) AND (outbox.xmin = outbox.tx::xid OR outbox.xmin = ANY ('{}'))) IS NOT TRUE",
                uncovered_by_xmin(since),
                since.hides("outbox.tx"),
                array(BTreeSet::from_iter(sample.fingerprint.rewriters())),
            ),
        };
        match &sample.joined_with_rows()[..] {
            [] => uncovered,
            leaves => format!("{uncovered} OR outbox.tableoid = ANY ('{}')", array(leaves)),
        }
    }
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
    format!("{} AND {}", uncovered_by_xmin(since), since.hides("outbox.tx"))
}

/// The transaction that wrote the row `outbox`. No re-read selects the row once a checkpoint's lower bound is above this.
pub(crate) fn written_by() -> String {
    widened("outbox.xmin")
}
