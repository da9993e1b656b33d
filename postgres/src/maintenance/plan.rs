//! From the table as it is to what is due. No I/O.

use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Identifier, Pipeline, Problem, Reason, TableName, spec::Interval};
use outbox_model::Table;

use super::{
    Observed,
    partitioning::{Partition, Relation},
};
use crate::{
    calendar::{Calendar, Range},
    state::SweepCursor,
};

const TIME_TYPES: [&str; 3] = ["timestamp with time zone", "timestamp without time zone", "date"];

/// A sweep reads the whole table, so it runs only this many times in one span of retention.
const SWEEPS: u32 = 10;

/// What the spec asks for, as far as the table allows it.
#[derive(Clone, Debug)]
pub(super) struct Policy {
    pub table: TableName,
    pub time_column: Identifier,
    pub calendar: Option<Calendar>,
    pub retention: Option<std::time::Duration>,
    /// What is asked for and cannot be had.
    pub refusal: Option<Problem>,
}

impl Policy {
    /// `key` is the column by whose ranges the table is partitioned. `None` if there is nothing to do.
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        key: Option<&str>,
        now: Timestamp,
    ) -> Result<Option<Self>, Problem> {
        let (outbox, name) = (&pipeline.spec.outbox, &table.name);
        let unsupported = |cause: String| Problem::new(Reason::ShapeUnsupported, cause);
        let column = outbox.time_column.as_deref().unwrap_or("created_at");
        let kind = table.column(column).map(|column| column.base_type.as_str());
        let is_time = kind.is_some_and(|kind| TIME_TYPES.contains(&kind));
        let by_time = is_time && key == Some(column);
        let partitions = outbox.partitions.or((outbox.create && by_time).then(Default::default));
        if partitions.is_none() && outbox.retention.is_none() {
            return Ok(None);
        }
        let time_column = Identifier::new(column).ok().filter(|_| is_time).ok_or_else(|| {
            unsupported(format!(
                "{name} has no column {column:?} of type timestamptz, timestamp or date"
            ))
        })?;
        let not_by_time = unsupported(format!("{name} is not partitioned by range of {column:?}"));
        if table.partitioned && !by_time {
            return Err(not_by_time);
        }
        let calendar = partitions.map(|spec| match Calendar::new(spec, now) {
            _ if !by_time => Err(not_by_time.with_remedy("Unset outbox.partitions.")),
            _ if kind == Some("date") && spec.interval == Interval::Hour => {
                Err(unsupported(format!("{column:?} is a date, which has no hours"))
                    .with_remedy("Set outbox.partitions.interval to Day."))
            }
            calendar if calendar.is_too_long() => Err(Problem::invalid(
                "outbox.partitions.ahead",
                format!("it spans more than {} partitions", Calendar::MAX_AHEAD),
            )),
            calendar => Ok(calendar),
        });
        Ok(Some(Self {
            table: name.clone(),
            time_column,
            calendar: calendar.clone().and_then(Result::ok),
            retention: outbox.retention.map(|retention| retention.get()),
            refusal: calendar.and_then(Result::err),
        }))
    }
}

#[derive(Debug, Default)]
pub(super) struct DueWork {
    /// The ranges that need a partition, the most urgent first.
    pub missing: Vec<Range>,
    /// Rows from before this have expired.
    pub cutoff: Timestamp,
    /// The expired partitions, oldest first. Each goes if its rows prove to be delivered.
    pub drops: Vec<Relation>,
    /// Expired too, but of another shape than ours.
    pub left_alone: Vec<Relation>,
    /// Where to delete expired rows from, and the block to begin at.
    pub sweep: Option<(Relation, u64)>,
}

impl DueWork {
    pub fn new(observed: &Observed) -> Self {
        let Observed { policy, notes, now, .. } = observed;
        let missing = policy.calendar.map(|calendar| calendar.missing(&observed.ranges()));
        let mut plan = Self { missing: missing.unwrap_or_default(), ..Self::default() };
        let Some(retention) = policy.retention else { return plan };
        plan.cutoff = now.checked_sub(retention).unwrap_or_default().max(Timestamp::UNIX_EPOCH);
        let Ok(horizon) = observed.readers.horizon() else { return plan };

        for Partition { relation, range, plain } in &observed.partitions {
            let Some(range) = range.filter(|range| range.to <= plan.cutoff) else { continue };
            // A shorter one of our own fills what a partition of another shape left of a period.
            let ours = relation.name.name == policy.table.name.with_suffix(&range.suffix());
            let fits = *plain && (range.is_day_or_hour() || ours);
            if fits { &mut plan.drops } else { &mut plan.left_alone }.push(relation.clone());
        }

        let unpartitioned = match observed.default() {
            Some(default) => {
                (default.plain && observed.has_default_rows).then(|| default.relation.clone())
            }
            None if observed.partitioning.key.is_some() => None,
            None => Some(Relation { oid: observed.partitioning.oid, name: policy.table.clone() }),
        };
        let resumed = notes.cursor.and_then(|SweepCursor { relation, block }| {
            let found = unpartitioned.iter().chain(&plan.drops).find(|it| it.oid == relation)?;
            Some((found.clone(), block))
        });
        let rest = SignedDuration::try_from(retention / SWEEPS).unwrap_or(SignedDuration::MAX);
        let due = notes.swept.is_none_or(|swept| now.duration_since(swept) >= rest)
            || notes.awaited.is_some_and(|awaited| awaited < horizon);
        plan.sweep = resumed.or(unpartitioned.filter(|_| due).map(|relation| (relation, 0)));
        plan
    }

    pub fn is_idle(&self) -> bool {
        self.missing.is_empty() && self.drops.is_empty() && self.sweep.is_none()
    }
}
