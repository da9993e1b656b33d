//! One pass over a pipeline's database. The operator and a relay without Kubernetes make the same one.

use outbox_crds::{
    Pipeline, Problem,
    spec::{OnGap, RecordSpec},
    status::{DeadLetter, Verdict},
};

use crate::{
    Result, Session, Target,
    figures::{Figures, SlotFigures},
    health::{failover, wal},
    journal::Journal,
    provision::{self, Observation, Plan},
    state::{Parked, Row},
    upkeep,
};

#[derive(Debug)]
pub struct Survey {
    /// What keeps the pipeline from streaming, the most basic first.
    pub problems: Vec<Problem>,
    /// The SQL that [`maintain`] would execute.
    pub pending: Vec<String>,
    /// What [`maintain`] did, each as in "create the table t".
    pub done: Vec<String>,
    /// The pipeline's row, if it has claimed it.
    pub row: Option<Row>,
    /// Its newest dead letters.
    pub letters: Vec<DeadLetter>,
    /// `spec.record` with the defaults in force on the table.
    pub record: Option<RecordSpec>,
    pub recovery_order: Option<String>,
    /// `delivery.onGap` with its default for this table.
    pub on_gap: OnGap,
    /// `WalHealthy` and `FailoverSafe`, once the pipeline has its row, and `PartitionsReady` if it has
    /// partitions or retention to look after.
    pub verdicts: Vec<Verdict>,
    pub figures: Figures,
}

/// Looks, and changes nothing.
pub async fn inspect(session: &Session, target: &Target, pipeline: &Pipeline) -> Result<Survey> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let seen = Observation::read(owner, pipeline).await?;
    let upkeep = upkeep::inspect(owner, pipeline, &seen).await;
    conclude(session, target, pipeline, seen, upkeep).await
}

/// Makes or mends whatever is missing and may be made, removes what has expired, then looks again.
pub async fn maintain(session: &Session, target: &Target, pipeline: &Pipeline) -> Result<Survey> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let mut seen = Observation::read(owner, pipeline).await?;
    // Before the publication, so that the first slot finds the journal in place.
    let mut installed = None;
    if let Some(Ok(installation)) = Plan::new(pipeline, &seen).journal {
        installed = Some(installation.run(owner, pipeline).await);
        seen = Observation::read(owner, pipeline).await?;
    }
    let steps = Plan::new(pipeline, &seen).steps;
    let applied = provision::apply(owner, pipeline, steps.len()).await;
    if !steps.is_empty() {
        seen = Observation::read(owner, pipeline).await?;
    }
    let mut upkeep = upkeep::maintain(owner, pipeline, &seen).await;
    match installed {
        Some(Ok(())) => upkeep.done.insert(0, format!("give {} its journal", pipeline.outbox())),
        Some(Err(trouble)) => upkeep.warn(&trouble),
        None => {}
    }
    let mut survey = conclude(session, target, pipeline, seen, upkeep).await?;
    match applied {
        Ok(()) => drop(survey.done.splice(..0, steps.iter().map(|step| step.describe(pipeline)))),
        Err(error) => survey.problems.insert(0, error.problem),
    }
    Ok(survey)
}

async fn conclude(
    session: &Session,
    target: &Target,
    pipeline: &Pipeline,
    mut seen: Observation,
    mut upkeep: upkeep::Outcome,
) -> Result<Survey> {
    let plan = Plan::new(pipeline, &seen);
    match &plan.journal {
        Some(Ok(installation)) => {
            upkeep.pending.insert(0, format!("BEGIN;\n{}", installation.sql()))
        }
        Some(Err(trouble)) => upkeep.warn(trouble),
        None => {}
    }
    seen.row.take_if(|row| !row.belongs_to(&pipeline.owner));
    let mut verdicts = Vec::new();
    if seen.row.is_some() {
        verdicts.push(wal::read(session, &seen.server, seen.slot.as_ref()).await?);
        verdicts.push(failover::read(session, target, pipeline, &seen).await?);
    }
    let letters = match &seen.row {
        Some(row) if row.dead_letters > 0 => Parked::recent(session, pipeline).await?,
        _ => Vec::new(),
    };
    verdicts.extend(upkeep.verdict);
    let mut pending: Vec<String> = plan.steps.iter().map(|step| step.sql(pipeline)).collect();
    // Only a pipeline that has its row, or is about to, looks after the table.
    if seen.row.is_some() || !pending.is_empty() {
        pending.extend(upkeep.pending);
    }
    let figures = seen.row.as_ref().map(|row| Figures {
        slot: seen.slot.as_ref().map(SlotFigures::from),
        dead_letters: Some(row.dead_letters),
        partitions: upkeep.figures,
    });
    let on_gap = pipeline.on_gap(seen.journal == Journal::Recording);
    Ok(Survey {
        problems: plan.problems,
        pending,
        done: upkeep.done,
        row: seen.row,
        letters,
        record: plan.layout,
        recovery_order: plan.recovery_order,
        on_gap,
        verdicts,
        figures: figures.unwrap_or_default(),
    })
}
