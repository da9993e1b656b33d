//! One pass over a pipeline's database. The operator and a relay without Kubernetes make the same one.

use outbox_crds::{Pipeline, Problem, spec::RecordSpec, status::Verdict};

use crate::{
    Result, Session, Target,
    health::{failover, wal},
    provision::{self, Observation, Plan},
    state::Row,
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
    /// `spec.record` with the defaults in force on the table.
    pub record: Option<RecordSpec>,
    pub recovery_order: Option<String>,
    /// `WalHealthy` and `FailoverSafe`, once the pipeline has its row.
    pub verdicts: Vec<Verdict>,
}

/// Looks, and changes nothing.
pub async fn inspect(session: &Session, target: &Target, pipeline: &Pipeline) -> Result<Survey> {
    conclude(session, target, pipeline, Observation::read(session, pipeline).await?).await
}

/// Makes or mends whatever is missing and may be made, then looks again.
pub async fn maintain(session: &Session, target: &Target, pipeline: &Pipeline) -> Result<Survey> {
    let seen = Observation::read(session, pipeline).await?;
    let steps = Plan::new(pipeline, &seen).steps;
    if steps.is_empty() {
        return conclude(session, target, pipeline, seen).await;
    }
    let applied = provision::apply(session, pipeline, steps.len()).await;
    let mut survey = inspect(session, target, pipeline).await?;
    match applied {
        Ok(()) => survey.done = steps.iter().map(|step| step.describe(pipeline)).collect(),
        Err(error) => survey.problems.insert(0, error.problem),
    }
    Ok(survey)
}

async fn conclude(
    session: &Session,
    target: &Target,
    pipeline: &Pipeline,
    mut seen: Observation,
) -> Result<Survey> {
    let plan = Plan::new(pipeline, &seen);
    seen.row.take_if(|row| !row.belongs_to(&pipeline.owner));
    let mut verdicts = Vec::new();
    if seen.row.is_some() {
        verdicts.push(wal::read(session, &seen.server, seen.slot.as_ref()).await?);
        verdicts.push(failover::read(session, target, pipeline, &seen).await?);
    }
    Ok(Survey {
        problems: plan.problems,
        pending: plan.steps.iter().map(|step| step.sql(pipeline)).collect(),
        done: Vec::new(),
        row: seen.row,
        record: plan.layout.map(|layout| layout.to_spec()),
        recovery_order: plan.recovery_order,
        verdicts,
    })
}
