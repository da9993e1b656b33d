//! One pass over a pipeline's database. The operator and a relay without Kubernetes make the same one.

use outbox_crds::{
    Pipeline, Problem,
    spec::{OnGap, RecordSpec},
    status::{Condition, DeadLetter},
};
use outbox_model::PipelineState;
use outbox_wire::{ConnectOptions, Result, Session};

use crate::{
    health::{failover, wal},
    journal::Journal,
    maintenance,
    provision::{self, Inventory, Plan},
    state::dead_letters,
    stats::{SlotStats, Stats},
};

#[derive(Debug)]
pub struct Observation {
    /// What keeps the pipeline from streaming, the most basic first.
    pub problems: Vec<Problem>,
    /// The SQL that [`maintain`] would execute.
    pub pending: Vec<String>,
    /// What [`maintain`] did, each as in "create the table t".
    pub done: Vec<String>,
    /// The pipeline's row, if it has claimed it.
    pub row: Option<PipelineState>,
    /// Its newest dead letters.
    pub letters: Vec<DeadLetter>,
    /// `spec.record` with the defaults in force on the table.
    pub record: Option<RecordSpec>,
    pub recovery_order: Option<String>,
    /// `delivery.onGap` with its default for this table.
    pub on_gap: OnGap,
    /// `WalHealthy` and `FailoverSafe`, once the pipeline has its row, and `PartitionsReady` if it has
    /// partitions or retention to look after.
    pub conditions: Vec<Condition>,
    pub stats: Stats,
}

/// Looks, and changes nothing.
pub async fn inspect(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
) -> Result<Observation> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let seen = Inventory::read(owner, pipeline).await?;
    let maintenance = maintenance::inspect(owner, pipeline, &seen).await;
    conclude(session, target, pipeline, seen, maintenance).await
}

/// Makes or mends whatever is missing and may be made, removes what has expired, then looks again.
pub async fn maintain(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
) -> Result<Observation> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let mut seen = Inventory::read(owner, pipeline).await?;
    // Before the publication, so that the first slot finds the journal in place.
    let mut installed = None;
    if let Some(Ok(installation)) = Plan::new(pipeline, &seen).journal {
        installed = Some(installation.run(owner, pipeline).await);
        seen = Inventory::read(owner, pipeline).await?;
    }
    let steps = Plan::new(pipeline, &seen).steps;
    let applied = provision::apply(owner, pipeline, steps.len()).await;
    if !steps.is_empty() {
        seen = Inventory::read(owner, pipeline).await?;
    }
    let mut maintenance = maintenance::maintain(owner, pipeline, &seen).await;
    match installed {
        Some(Ok(())) => {
            maintenance.done.insert(0, format!("give {} its journal", pipeline.outbox()))
        }
        Some(Err(trouble)) => maintenance.warn(&trouble),
        None => {}
    }
    let mut observation = conclude(session, target, pipeline, seen, maintenance).await?;
    match applied {
        Ok(()) => {
            drop(observation.done.splice(..0, steps.iter().map(|step| step.describe(pipeline))))
        }
        Err(error) => observation.problems.insert(0, error.problem),
    }
    Ok(observation)
}

async fn conclude(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
    mut seen: Inventory,
    mut maintenance: maintenance::Outcome,
) -> Result<Observation> {
    let plan = Plan::new(pipeline, &seen);
    match &plan.journal {
        Some(Ok(installation)) => {
            maintenance.pending.insert(0, format!("BEGIN;\n{}", installation.sql()))
        }
        Some(Err(trouble)) => maintenance.warn(trouble),
        None => {}
    }
    seen.row.take_if(|row| !row.belongs_to(&pipeline.owner));
    let mut conditions = Vec::new();
    if seen.row.is_some() {
        conditions.push(wal::read(session, &seen.server, seen.slot.as_ref()).await?);
        conditions.push(failover::read(session, target, pipeline, &seen).await?);
    }
    let letters = match &seen.row {
        Some(row) if row.dead_letters > 0 => dead_letters::recent(session, pipeline).await?,
        _ => Vec::new(),
    };
    conditions.extend(maintenance.condition);
    let mut pending: Vec<String> = plan.steps.iter().map(|step| step.sql(pipeline)).collect();
    // Only a pipeline that has its row, or is about to, looks after the table.
    if seen.row.is_some() || !pending.is_empty() {
        pending.extend(maintenance.pending);
    }
    let stats = seen.row.as_ref().map(|row| Stats {
        slot: seen.slot.as_ref().map(SlotStats::from),
        dead_letters: Some(row.dead_letters),
        partitions: maintenance.stats,
    });
    let on_gap = pipeline.on_gap(seen.journal == Journal::Recording);
    Ok(Observation {
        problems: plan.problems,
        pending,
        done: maintenance.done,
        row: seen.row,
        letters,
        record: plan.layout,
        recovery_order: plan.recovery_order,
        on_gap,
        conditions,
        stats: stats.unwrap_or_default(),
    })
}
