//! Partitions, retention, and the trimming of the journal.
//!
//! ```text
//! Sight ──▶ Plan ──▶ attach, expire, sweep ──▶ Notes
//!   └─────────┴────▶ verdict
//! ```
//!
//! The kinds of work are independent, so one that fails stops no other, and none stops delivery.

mod attach;
mod expire;
mod journal;
mod plan;
mod readers;
mod shape;
mod sweep;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use outbox_crds::{
    Pipeline, Problem, Reason,
    status::{Kind, Truth, Verdict},
};

use self::{
    plan::{Plan, Policy},
    readers::Readers,
    shape::{Partition, Shape},
};
use crate::{
    Error, Result, Session,
    calendar::{Range, literal},
    catalog::{Fingerprint, OID, Sample},
    figures::PartitionFigures,
    provision::Observation,
    state::Notes,
};

/// After this long, each kind of work leaves the rest to the next pass.
const TURN: Duration = Duration::from_secs(1);
/// With the table's OID, the key of the advisory lock under which one pass at a time works on it.
const LOCK: i32 = 1_869_968_483;

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub verdict: Option<Verdict>,
    pub figures: Option<PartitionFigures>,
    pub pending: Vec<String>,
    pub done: Vec<String>,
}

impl Outcome {
    /// Has `PartitionsReady` tell of trouble with the journal, unless it tells of other trouble.
    pub fn warn(&mut self, trouble: &Problem) {
        if self.verdict.as_ref().is_none_or(|verdict| verdict.status == Truth::True) {
            self.verdict = Some(Verdict::of(Kind::PartitionsReady, trouble));
        }
    }
}

/// The table, and all that decides what to do with it.
#[derive(Clone, Debug)]
struct Sight {
    now: Timestamp,
    policy: Policy,
    shape: Shape,
    /// Read only where there is retention.
    fingerprint: Fingerprint,
    partitions: Vec<Partition>,
    /// The default partition holds rows.
    strays: bool,
    readers: Readers,
    notes: Notes,
}

impl Sight {
    /// `None` if there is nothing to look after.
    async fn read(
        session: &Session,
        pipeline: &Pipeline,
        seen: &Observation,
    ) -> Result<Option<Self>> {
        let outbox = &pipeline.spec.outbox;
        let asked = outbox.create || outbox.partitions.is_some() || outbox.retention.is_some();
        let Some(table) = seen.table.as_ref().filter(|table| asked && table.unlogged.is_none())
        else {
            return Ok(None);
        };
        let Some(name) = &pipeline.table else { return Ok(None) };
        let Some(shape) = Shape::read(session, name).await? else { return Ok(None) };
        let now = seen.server.now;
        let Some(policy) = Policy::new(pipeline, table, shape.key.as_deref(), now)? else {
            return Ok(None);
        };
        let mut sight = Self {
            now,
            fingerprint: Fingerprint::default(),
            partitions: if table.partitioned {
                shape.partitions(session).await?
            } else {
                Vec::new()
            },
            strays: false,
            readers: Readers::default(),
            notes: Notes::default(),
            policy,
            shape,
        };
        if let Some(default) = sight.default() {
            let any = format!("EXISTS (SELECT FROM {})", default.relation.name);
            sight.strays = session.value(&any, &[]).await?;
        }
        if is_claimed(pipeline, seen) {
            sight.notes = Notes::read(session, pipeline).await?;
            if sight.policy.retention.is_some() {
                sight.fingerprint = Sample::read(session, pipeline).await?.fingerprint;
                sight.readers = Readers::read(session, pipeline).await?;
            }
        }
        Ok(Some(sight))
    }

    fn default(&self) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.range.is_none())
    }

    fn ranges(&self) -> Vec<Range> {
        self.partitions.iter().filter_map(|partition| partition.range).collect()
    }
}

fn is_claimed(pipeline: &Pipeline, seen: &Observation) -> bool {
    seen.row.as_ref().is_some_and(|row| row.belongs_to(&pipeline.owner))
}

pub(crate) async fn inspect(session: &Session, pipeline: &Pipeline, seen: &Observation) -> Outcome {
    conclude(pipeline, seen, Sight::read(session, pipeline, seen).await)
}

pub(crate) async fn maintain(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Observation,
) -> Outcome {
    let mut done = Vec::new();
    let sight = async {
        let sight = Sight::read(session, pipeline, seen).await?;
        let is_due = |sight: &Sight| is_claimed(pipeline, seen) && !Plan::new(sight).is_idle();
        if sight.as_ref().is_some_and(is_due)
            && alone(session, pipeline, work(session, pipeline, seen, &mut done)).await?.is_some()
        {
            return Sight::read(session, pipeline, seen).await;
        }
        Ok(sight)
    };
    let mut outcome = conclude(pipeline, seen, sight.await);
    if seen.table.is_some() && seen.journal.exists() && is_claimed(pipeline, seen) {
        let trimmed = alone(session, pipeline, journal::maintain(session, pipeline)).await;
        if let Some(trouble) = trimmed.map_or_else(|error| Some(error.problem), Option::flatten) {
            outcome.warn(&trouble);
        }
    }
    Outcome { done, ..outcome }
}

/// Does `work` under the table's advisory lock. Gives `None` if another pass is at work.
async fn alone<T>(
    session: &Session,
    pipeline: &Pipeline,
    work: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    let [schema, table] = pipeline.table_names();
    let oid: Option<u32> = session.value(&format!("{OID}::bigint"), &[&schema, &table]).await?;
    let key = format!("{LOCK}, {}::oid::int", oid.unwrap_or_default());
    match session.batch(&format!("SELECT pg_advisory_lock({key})")).await {
        Err(error) if error.problem.reason == Reason::DatabaseBusy => return Ok(None),
        locked => locked?,
    }
    let worked = work.await;
    session.batch(&format!("SELECT pg_advisory_unlock({key})")).await?;
    worked.map(Some)
}

struct Pass<'a> {
    session: &'a Session,
    pipeline: &'a Pipeline,
    sight: &'a Sight,
    notes: Notes,
    done: &'a mut Vec<String>,
}

impl Pass<'_> {
    fn did(&mut self, what: String) {
        tracing::info!(pipeline = %self.pipeline.owner, step = what, "maintained");
        self.done.push(what);
    }
}

/// Plans afresh, since another pass may have had the lock.
async fn work(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Observation,
    done: &mut Vec<String>,
) -> Result<()> {
    let Some(sight) = &Sight::read(session, pipeline, seen).await? else { return Ok(()) };
    let plan = Plan::new(sight);
    let mut pass = Pass { session, pipeline, sight, notes: sight.notes.clone(), done };
    pass.attach(&plan.missing).await;
    match &plan.sweep {
        Some((relation, block)) => pass.sweep(relation, *block, plan.cutoff).await,
        None => pass.notes.cursor = None,
    }
    pass.expire(&plan.drops).await;
    if pass.notes != sight.notes {
        pass.notes.store(session, pipeline).await?;
    }
    Ok(())
}

fn conclude(pipeline: &Pipeline, seen: &Observation, sight: Result<Option<Sight>>) -> Outcome {
    let sight = match sight {
        Ok(Some(sight)) => sight,
        Ok(None) => return Outcome::default(),
        Err(Error { problem, .. }) => {
            let truth = if problem.reason == Reason::ShapeUnsupported {
                Truth::False
            } else {
                Truth::Unknown
            };
            let verdict = Some(Verdict::new(Kind::PartitionsReady, truth, &problem));
            return Outcome { verdict, ..Outcome::default() };
        }
    };
    let plan = Plan::new(&sight);
    let attach = |range: &Range| {
        format!("BEGIN;\n{}", attach::sql(&sight.policy.table, &sight, *range, false))
    };
    let drops = plan.drops.iter().map(|partition| {
        format!("-- Once every row in it is delivered:\nDROP TABLE {};", partition.name)
    });
    let sweep = plan.sweep.iter().map(|(relation, _)| {
        let (name, column, cutoff) = (&relation.name, &sight.policy.time_column, literal(plan.cutoff));
        format!("-- In batches, and only delivered rows:\nDELETE FROM ONLY {name} WHERE {column} < {cutoff};")
    });
    Outcome {
        verdict: verdict::judge(&sight, &plan).filter(|_| is_claimed(pipeline, seen)),
        figures: sight.policy.calendar.map(|calendar| calendar.figures(&sight.ranges())),
        pending: plan.missing.iter().map(attach).chain(sweep).chain(drops).collect(),
        done: Vec::new(),
    }
}

/// As many of `items` as are asked for within one [`TURN`].
pub(crate) fn for_a_while<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let began = Instant::now();
    items.into_iter().take_while(move |_| began.elapsed() < TURN)
}
