//! `OutboxTask`: recorded in the pipeline's database, done by its relay, and mirrored into status.

use std::sync::Arc;

use jiff::Timestamp;
use kube::{Api, ResourceExt, core::DeserializeGuard, runtime::controller::Action};
use outbox_crds::{
    OutboxTask, Pipeline, Problem, Reason,
    status::{ConditionType, PipelineStatus},
    task::{Phase, TaskStatus},
};
use outbox_model::Task;
use outbox_postgres::state::{self, tasks};

use crate::{
    Operator, conditions, database::Visit, identity::is_object_name, pipeline::Guarded, reconcile,
    sources::Sources,
};

pub async fn reconcile(
    resource: Arc<DeserializeGuard<OutboxTask>>,
    operator: Arc<Operator>,
) -> Result<Action, reconcile::Error> {
    reconcile::bounded(mirror(&resource, &operator)).await
}

async fn mirror(
    guarded: &DeserializeGuard<OutboxTask>,
    operator: &Operator,
) -> kube::Result<Action> {
    let namespace = guarded.namespace().unwrap_or_default();
    let api = Api::<DeserializeGuard<OutboxTask>>::namespaced(operator.client.clone(), &namespace);
    let resource = match &guarded.0 {
        Ok(resource) => resource,
        Err(object) => {
            reconcile::write_status(&api, guarded, &conditions::unreadable(object)).await?;
            return Ok(Action::await_change());
        }
    };
    let before = resource.status.clone().unwrap_or_default();
    if before.phase.is_some_and(Phase::is_final) {
        return Ok(Action::await_change());
    }
    let found = match find_pipeline(resource, &namespace, operator).await? {
        Ok(pipeline) => {
            let sources = Sources::read(operator, &pipeline).await?;
            submit(resource, &pipeline, &sources, operator).await
        }
        Err(problem) => Err(problem),
    };
    let generation = resource.metadata.generation.unwrap_or_default();
    let (status, finding) = conclude(&found, &before, generation, Timestamp::now());
    if status != before {
        reconcile::write_status(&api, resource, &status).await?;
        let earlier = conditions::find(&before.conditions, ConditionType::Ready);
        if earlier.is_none_or(|earlier| earlier.reason != finding.reason.to_string()) {
            operator.events.publish(resource, finding.into()).await;
        } else if status.phase == Some(Phase::Running) {
            // The write asks for another reconcile at once, which would find yet another count to write.
            tokio::time::sleep(reconcile::SOON).await;
        }
    }
    Ok(Action::requeue(if found.is_ok() { 2 * reconcile::SOON } else { reconcile::PERIOD }))
}

async fn find_pipeline(
    resource: &OutboxTask,
    namespace: &str,
    operator: &Operator,
) -> kube::Result<Result<Pipeline, Problem>> {
    let name = &resource.spec.pipeline;
    let api = Api::<Guarded>::namespaced(operator.client.clone(), namespace);
    Ok(match if is_object_name(name) { api.get_opt(name).await? } else { None } {
        Some(DeserializeGuard(Ok(found)))
            if found.status.as_ref().is_some_and(PipelineStatus::is_detached) =>
        {
            Err(Problem::detached())
        }
        Some(DeserializeGuard(Ok(found))) => Pipeline::locate(&found),
        Some(_) => Err(Problem::new(Reason::InvalidSpec, format!("{name:?} cannot be read"))),
        None => {
            let cause = format!("there is no OutboxPipeline {name:?} in this namespace");
            Err(Problem::new(Reason::PipelineMissing, cause))
        }
    })
}

async fn submit(
    resource: &OutboxTask,
    pipeline: &Pipeline,
    sources: &Sources,
    operator: &Operator,
) -> Result<Task, Problem> {
    let action = resource.spec.action()?;
    let database = operator.databases.connect(pipeline, sources, Visit::Awaited).await?;
    let row = state::read(&database.session, pipeline).await?;
    // Tasks are filed under the slot, which a pipeline in conflict shares with its rightful owner.
    if !row.is_some_and(|row| row.belongs_to(&pipeline.owner)) {
        let cause = format!("the pipeline {} does not hold its row", pipeline.owner);
        return Err(Problem::new(Reason::NotProvisioned, cause).with_remedy("See its status."));
    }
    Ok(tasks::submit(&database.session, pipeline, &resource.name_any(), &action).await?)
}

/// The status, and the finding that its conditions give.
fn conclude(
    found: &Result<Task, Problem>,
    before: &TaskStatus,
    generation: i64,
    now: Timestamp,
) -> (TaskStatus, Problem) {
    let (phase, events, finding) = match found {
        Ok(task) => {
            let reason = match task.phase {
                Phase::Pending => Reason::TaskPending,
                Phase::Running => Reason::TaskRunning,
                Phase::Succeeded => Reason::TaskSucceeded,
                Phase::Failed => Reason::TaskFailed,
            };
            let cause = if task.message.is_empty() { reason.meaning() } else { &task.message };
            (task.phase, Some(task.events), Problem::new(reason, cause))
        }
        Err(problem) => (before.phase.unwrap_or_default(), before.events, problem.clone()),
    };
    let conditions = conditions::readiness(&finding);
    let conditions = conditions::stamp(&conditions, &before.conditions, generation, now);
    (
        TaskStatus { observed_generation: generation, phase: Some(phase), events, conditions },
        finding,
    )
}

#[cfg(test)]
mod tests {
    use outbox_crds::task::{Action, GapRef};

    use super::*;

    fn status(found: Result<Phase, Reason>, before: &TaskStatus) -> TaskStatus {
        let action = Action::Recover(GapRef { gap: "a".into() });
        let task = |phase| Task {
            id: 1,
            name: "task".into(),
            action,
            created_at: Timestamp::UNIX_EPOCH,
            phase,
            events: 7,
            message: String::new(),
            progress: None,
        };
        let found = found.map(task).map_err(|reason| Problem::new(reason, "cause"));
        conclude(&found, before, 1, Timestamp::UNIX_EPOCH).0
    }

    #[test]
    fn each_phase_reads_rightly_to_kstatus() {
        for (phase, holds) in [
            (Phase::Pending, "Reconciling"),
            (Phase::Running, "Reconciling"),
            (Phase::Succeeded, "Ready"),
            (Phase::Failed, "Stalled"),
        ] {
            let mut conditions = status(Ok(phase), &TaskStatus::default()).conditions;
            conditions.retain(|condition| condition.status == "True");
            assert_eq!(Vec::from_iter(conditions.iter().map(|c| c.type_.as_str())), [holds]);
        }
    }

    #[test]
    fn progress_outlasts_an_outage() {
        let running = status(Ok(Phase::Running), &TaskStatus::default());
        let blind = status(Err(Reason::DatabaseUnreachable), &running);
        assert_eq!((blind.phase, blind.events), (Some(Phase::Running), Some(7)));
        assert_eq!(blind.conditions[0].reason, "DatabaseUnreachable");
    }
}
