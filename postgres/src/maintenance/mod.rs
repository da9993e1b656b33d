//! Partitions, retention, and the trimming of the journal.
//!
//! ```text
//! Observed ──▶ DueWork ──▶ attach, expire, sweep ──▶ Notes
//!    └────────────┴────▶ condition
//! ```
//!
//! The kinds of work are independent, so one that fails stops no other, and none stops delivery.

mod attach;
mod condition;
mod expire;
mod journal;
mod partitioning;
mod plan;
mod readers;
mod sweep;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outbox_crds::{
    Pipeline, Problem, Reason,
    status::{Condition, ConditionStatus, ConditionType},
};
use outbox_model::TablePrint;
use outbox_wire::{Error, Result, Session};

use self::{
    partitioning::{Partition, Partitioning},
    plan::{DueWork, Policy},
    readers::Readers,
};
use crate::{
    calendar::{Range, literal},
    catalog,
    provision::Inventory,
    state::Notes,
    stats::PartitionStats,
};

/// After this long, each kind of work leaves the rest to the next pass.
const TURN: Duration = Duration::from_secs(1);
/// With the table's OID, the key of the advisory lock under which one pass at a time works on it.
const LOCK: i32 = 1_869_968_483;

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub condition: Option<Condition>,
    pub stats: Option<PartitionStats>,
    pub pending: Vec<String>,
    pub done: Vec<String>,
    /// A sweep has run out of time, and goes on at the next pass.
    pub is_sweeping: bool,
}

impl Outcome {
    /// Has `PartitionsReady` tell of trouble with the journal, unless it tells of other trouble.
    pub fn warn(&mut self, trouble: &Problem) {
        if self.condition.as_ref().is_none_or(|condition| condition.status == ConditionStatus::True)
        {
            self.condition = Some(Condition::of(ConditionType::PartitionsReady, trouble));
        }
    }
}

/// The table, and all that decides what to do with it.
#[derive(Clone, Debug)]
struct Observed {
    now: Timestamp,
    policy: Policy,
    partitioning: Partitioning,
    /// Read only where there is retention.
    print: TablePrint,
    partitions: Vec<Partition>,
    /// The default partition holds rows.
    has_default_rows: bool,
    readers: Readers,
    notes: Notes,
}

impl Observed {
    /// `None` if there is nothing to look after.
    async fn read(
        session: &Session,
        pipeline: &Pipeline,
        seen: &Inventory,
    ) -> Result<Option<Self>> {
        let outbox = &pipeline.spec.outbox;
        let asked = outbox.create || outbox.partitions.is_some() || outbox.retention.is_some();
        let Some(table) = seen.table.as_ref().filter(|table| asked && table.unlogged.is_none())
        else {
            return Ok(None);
        };
        let name = &table.name;
        let Some(partitioning) = Partitioning::read(session, name).await? else { return Ok(None) };
        let now = seen.server.now;
        let Some(policy) = Policy::new(pipeline, table, partitioning.key.as_deref(), now)? else {
            return Ok(None);
        };
        let mut observed = Self {
            now,
            print: TablePrint::named(table.oid, name.clone()),
            partitions: if table.partitioned {
                partitioning.partitions(session).await?
            } else {
                Vec::new()
            },
            has_default_rows: false,
            readers: Readers::default(),
            notes: Notes::default(),
            policy,
            partitioning,
        };
        if let Some(default) = observed.default() {
            let any = format!("EXISTS (SELECT FROM {})", default.relation.name);
            observed.has_default_rows = session.value(&any, &[]).await?;
        }
        if seen.is_claimed(pipeline) {
            observed.notes = Notes::read(session, pipeline).await?;
            if observed.policy.retention.is_some() {
                let now = catalog::read_candidate(session, pipeline, &[]).await?.fingerprint;
                observed.print = now.tables.first().cloned().unwrap_or(observed.print);
                observed.readers = Readers::read(session, pipeline, name).await?;
            }
        }
        Ok(Some(observed))
    }

    fn default(&self) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.range.is_none())
    }

    fn ranges(&self) -> Vec<Range> {
        self.partitions.iter().filter_map(|partition| partition.range).collect()
    }
}

pub(crate) async fn inspect(session: &Session, pipeline: &Pipeline, seen: &Inventory) -> Outcome {
    conclude(pipeline, seen, Observed::read(session, pipeline, seen).await)
}

pub(crate) async fn maintain(session: &Session, pipeline: &Pipeline, seen: &Inventory) -> Outcome {
    let Some(table) = &seen.table else { return Outcome::default() };
    // No row may go while those that were delivered are counted.
    if pipeline.spec.detached {
        return inspect(session, pipeline, seen).await;
    }
    let mut done = Vec::new();
    let observed = async {
        let observed = Observed::read(session, pipeline, seen).await?;
        let is_due =
            |observed: &Observed| seen.is_claimed(pipeline) && !DueWork::new(observed).is_idle();
        if observed.as_ref().is_some_and(is_due)
            && alone(session, table.oid, work(session, pipeline, seen, &mut done)).await?.is_some()
        {
            return Observed::read(session, pipeline, seen).await;
        }
        Ok(observed)
    };
    let mut outcome = conclude(pipeline, seen, observed.await);
    if seen.journal.exists() && seen.is_claimed(pipeline) {
        let trimmed =
            alone(session, table.oid, journal::maintain(session, pipeline, &table.name)).await;
        if let Some(trouble) = trimmed.map_or_else(|error| Some(error.problem), Option::flatten) {
            outcome.warn(&trouble);
        }
    }
    Outcome { done, ..outcome }
}

/// Does `work` under the table's advisory lock. Gives `None` if another pass is at work.
async fn alone<T>(
    session: &Session,
    table: u32,
    work: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    let key = format!("{LOCK}, {table}::oid::int");
    match session.batch(&format!("SELECT pg_advisory_lock({key})")).await {
        Err(error) if error.problem.reason == Reason::DatabaseBusy => return Ok(None),
        locked => locked?,
    }
    let worked = work.await;
    session.batch(&format!("SELECT pg_advisory_unlock({key})")).await?;
    worked.map(Some)
}

struct Maintenance<'a> {
    session: &'a Session,
    pipeline: &'a Pipeline,
    observed: &'a Observed,
    notes: Notes,
    done: &'a mut Vec<String>,
}

impl Maintenance<'_> {
    fn did(&mut self, what: String) {
        tracing::info!(pipeline = %self.pipeline.owner, step = what, "maintained");
        self.done.push(what);
    }
}

/// Plans afresh, since another pass may have had the lock.
async fn work(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Inventory,
    done: &mut Vec<String>,
) -> Result<()> {
    let Some(observed) = &Observed::read(session, pipeline, seen).await? else { return Ok(()) };
    let plan = DueWork::new(observed);
    let mut pass = Maintenance { session, pipeline, observed, notes: observed.notes.clone(), done };
    pass.attach(&plan.missing).await;
    match &plan.sweep {
        Some((relation, block)) => pass.sweep(relation, *block, plan.cutoff).await,
        None => pass.notes.cursor = None,
    }
    pass.expire(&plan.drops).await;
    if pass.notes != observed.notes {
        pass.notes.store(session, pipeline).await?;
    }
    Ok(())
}

fn conclude(pipeline: &Pipeline, seen: &Inventory, observed: Result<Option<Observed>>) -> Outcome {
    let observed = match observed {
        Ok(Some(observed)) => observed,
        Ok(None) => return Outcome::default(),
        Err(Error { problem, .. }) => {
            let truth = if problem.reason == Reason::ShapeUnsupported {
                ConditionStatus::False
            } else {
                ConditionStatus::Unknown
            };
            let condition = Some(Condition::new(ConditionType::PartitionsReady, truth, &problem));
            return Outcome { condition, ..Outcome::default() };
        }
    };
    let plan = DueWork::new(&observed);
    let attach = |range: &Range| {
        format!("BEGIN;\n{}", attach::sql(&observed.policy.table, &observed, *range, false))
    };
    let drops = plan.drops.iter().map(|partition| {
        format!("-- Once every row in it is delivered:\nDROP TABLE {};", partition.name)
    });
    let sweep = plan.sweep.iter().map(|(relation, _)| {
        let (name, column, cutoff) = (&relation.name, &observed.policy.time_column, literal(plan.cutoff));
        format!("-- In batches, and only delivered rows:\nDELETE FROM ONLY {name} WHERE {column} < {cutoff};")
    });
    Outcome {
        condition: condition::judge(&observed, &plan).filter(|_| seen.is_claimed(pipeline)),
        stats: observed.policy.calendar.map(|calendar| calendar.stats(&observed.ranges())),
        pending: plan.missing.iter().map(attach).chain(sweep).chain(drops).collect(),
        done: Vec::new(),
        is_sweeping: plan.sweep.is_some()
            && observed.notes.cursor.is_some()
            && observed.notes.sweep_trouble.is_none(),
    }
}

/// As many of `items` as are asked for within one [`TURN`].
pub(crate) fn for_a_while<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let began = Instant::now();
    items.into_iter().take_while(move |_| began.elapsed() < TURN)
}
