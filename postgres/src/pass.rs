//! One pass of provisioning and maintenance: for a pipeline with its one table, or for one table of a list.

use outbox_crds::{Pipeline, Problem, Reason, spec::RecordSpec, status::Condition};
use outbox_wire::{Result, Session};
use serde::{Deserialize, Serialize};

use crate::{
    maintenance,
    provision::{self, Inventory, Plan},
    state,
    state::dead_letters,
    stats::PartitionStats,
};

pub(crate) struct Pass {
    /// As the pass has left it.
    pub seen: Inventory,
    pub findings: Findings,
}

/// [`Observation`](crate::observation::Observation) describes these.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub problems: Vec<Problem>,
    #[serde(skip)]
    pub pending: Vec<String>,
    #[serde(skip)]
    pub done: Vec<String>,
    pub record: Option<RecordSpec>,
    pub recovery_order: Option<String>,
    pub partitions_ready: Option<Condition>,
    pub partitions: Option<PartitionStats>,
    /// Another pass would get further.
    pub has_more_to_do: bool,
}

impl Pass {
    pub async fn inspect(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let seen = Inventory::read(session, pipeline).await?;
        let maintenance = maintenance::inspect(session, pipeline, &seen).await;
        Ok(Self::new(pipeline, seen, maintenance))
    }

    pub async fn maintain(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let mut seen = Inventory::read(session, pipeline).await?;
        // Before the publication, so that the first slot finds the journal in place.
        let mut installed = None;
        if let Some(Ok(installation)) = Plan::new(pipeline, &seen).journal {
            state::proofs::forget_journal(session, pipeline, &installation.outbox).await?;
            installed = Some(installation.run(session).await);
            seen = Inventory::read(session, pipeline).await?;
        }
        let steps = Plan::new(pipeline, &seen).steps;
        let applied = provision::apply(session, pipeline, steps.len()).await;
        if !steps.is_empty() {
            seen = Inventory::read(session, pipeline).await?;
        }
        if let Some(table) = seen.table.as_ref().filter(|_| !pipeline.is_for_table())
            && seen.is_claimed(pipeline)
            && seen.row.as_ref().is_some_and(|row| row.dead_letters > 0)
        {
            dead_letters::follow_rename(session, pipeline, &table.name).await?;
        }
        let mut maintenance = maintenance::maintain(session, pipeline, &seen).await;
        match installed {
            Some(Ok(())) => {
                maintenance.done.insert(0, format!("give {} its journal", pipeline.outbox()))
            }
            Some(Err(trouble)) => maintenance.warn(&trouble),
            None => {}
        }
        let mut pass = Self::new(pipeline, seen, maintenance);
        let Findings { done, problems, .. } = &mut pass.findings;
        match applied {
            Ok(()) => drop(done.splice(..0, steps.iter().map(|step| step.describe(pipeline)))),
            Err(error) => {
                // Aurora gives no WAL position below `wal_level = logical`, so that may be the cause.
                let basic =
                    problems.iter().take_while(|it| it.reason == Reason::WalLevelNotLogical);
                problems.insert(basic.count(), error.problem);
            }
        }
        Ok(pass)
    }

    fn new(pipeline: &Pipeline, seen: Inventory, mut maintenance: maintenance::Outcome) -> Self {
        let plan = Plan::new(pipeline, &seen);
        match &plan.journal {
            Some(Ok(installation)) => {
                maintenance.pending.insert(0, format!("BEGIN;\n{}", installation.sql()))
            }
            Some(Err(trouble)) => maintenance.warn(trouble),
            None => {}
        }
        let mut pending: Vec<String> = plan.steps.iter().map(|step| step.sql(pipeline)).collect();
        // Only a pipeline that has its row, or is about to, looks after the table.
        if seen.is_claimed(pipeline) || !pending.is_empty() {
            pending.extend(maintenance.pending);
        }
        let findings = Findings {
            problems: plan.problems,
            pending,
            has_more_to_do: maintenance.is_sweeping || !maintenance.done.is_empty(),
            done: maintenance.done,
            record: plan.layout,
            recovery_order: plan.recovery_order,
            partitions_ready: maintenance.condition,
            partitions: maintenance.stats,
        };
        Self { seen, findings }
    }
}
