//! The tasks that close a gap: `recover` and `acceptGap`.

use outbox_crds::{
    Pipeline, Problem,
    task::{Action, Phase},
};
use outbox_model::{ObservedState, Progress, Task};

use super::verify::history;
use crate::{
    leader::{Leader, next_action},
    ports::{Environment, TaskStore},
};

/// The first open task that is for the present gap, and has not failed at it.
pub async fn find<E: Environment>(leader: &Leader<'_, E>) -> Result<Option<Task>, Problem> {
    let (tasks, progress) = (leader.store.open_tasks().await?, leader.progress.get());
    let Some(gap) = &progress.gap else { return Ok(None) };
    Ok(tasks
        .into_iter()
        .find(|task| task.action.gap() == Some(&gap.id) && Some(task.id) != progress.task()))
}

/// Closes the gap as `task` asks, or stores the recovery that will.
pub async fn take_up<E: Environment>(
    leader: &Leader<'_, E>,
    task: &Task,
    observed: &ObservedState,
) -> Result<(), Problem> {
    next_action::require_ready(leader.pipeline, observed)?;
    if let Some(why) = refusal(task, leader.pipeline, &leader.progress.get(), observed) {
        return Ok(leader.store.update_task(task.id, Phase::Failed, None, why).await?);
    }
    tracing::info!(gap = task.action.gap(), action = ?task.action, "running a task");
    mark_running(leader, task).await?;
    if let Action::AcceptGap(_) = task.action {
        let now = &observed.candidate;
        // A table or a partition that was put in place may have brought rows of any age.
        let is_same = |stored| {
            now.fingerprint.pairs(stored).all(|[now, then]| {
                now.oid == then.oid
                    && now.family().all(|oid| then.family().any(|known| known == oid))
            })
        };
        let has_same_rows = leader.progress.get().fingerprint.as_ref().is_some_and(is_same);
        history::withhold_streamed(leader, &now.snapshot, has_same_rows).await?;
    }
    leader.progress.record(|checkpoints| checkpoints.take_up(task, observed)).await
}

pub async fn mark_running<E: Environment>(
    leader: &Leader<'_, E>,
    task: &Task,
) -> Result<(), Problem> {
    leader.tasks.set_recovered_events(0);
    Ok(leader.store.update_task(task.id, Phase::Running, Some(0), "").await?)
}

/// Why a task is refused: to recover would find nothing, or give up messages that can still be had.
fn refusal(
    task: &Task,
    pipeline: &Pipeline,
    progress: &Progress,
    observed: &ObservedState,
) -> Option<&'static str> {
    let Action::Recover(_) = task.action else { return None };
    if pipeline.tables.is_empty() {
        return Some("The pipeline has no table to recover from. Run an acceptGap task.");
    }
    let is_replaced = |stored| !observed.candidate.fingerprint.has_publication_of(stored);
    let drops_messages = pipeline.has_messages()
        && observed.resume_lsn(progress).is_some()
        && progress.new_slot().is_none()
        && progress.fingerprint.as_ref().is_some_and(is_replaced);
    drops_messages.then_some(
        "To recover would drop the slot with its messages. Run an acceptGap task, which sends them. \
         If rows were written while there was no publication, it halts again there: recover then.",
    )
}

/// A task that was running has succeeded when its gap `id` is closed, so a crash at any point leaves nothing in doubt.
pub(super) async fn reconcile<E: Environment>(
    leader: &Leader<'_, E>,
    task: &Task,
    id: &str,
    stored: &Progress,
) -> Result<(), Problem> {
    let mut gaps = stored.gap.iter().chain(stored.waiting().iter().flat_map(|table| &table.gap));
    let is_open = gaps.any(|gap| gap.id == id);
    let recovery = stored.recovery.as_ref().filter(|recovery| recovery.task == Some(task.id));
    let (phase, message) = match (task.phase, recovery) {
        (_, Some(recovery)) if let Some(cause) = recovery.halt_cause() => {
            (Phase::Failed, format!("The gap stays open, because {cause}."))
        }
        (_, Some(_)) => (Phase::Running, String::new()),
        _ if is_open => return Ok(()),
        (Phase::Running, _) if stored.delivered.is_some() => {
            (Phase::Succeeded, format!("The gap {id} is closed."))
        }
        _ => {
            (Phase::Failed, format!("There is no open gap {id:?}. Give the id that status shows."))
        }
    };
    let events = if task.phase == Phase::Running { leader.tasks.recovered_events() } else { 0 };
    Ok(leader.store.update_task(task.id, phase, Some(events), &message).await?)
}
