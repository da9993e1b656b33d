//! Gives up dead letters for good.

use outbox_crds::{Problem, task::Phase};
use outbox_model::Task;

use super::Ending;
use crate::{
    leader::Leader,
    ports::{DeadLetterStore, Environment, TaskStore},
};

pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    task: Task,
    ids: Vec<String>,
) -> Result<Ending, Problem> {
    let store = leader.store;
    if task.phase == Phase::Pending {
        if let Some(id) = store.unknown_dead_letter(&ids).await? {
            let why = format!("No dead letter has the id {id:?}, so none is discarded.");
            return Ok(Ending(Phase::Failed, why));
        }
        store.update_task(task.id, Phase::Running, None, "").await?;
    }
    store.discard_dead_letters(task.id, &ids).await?;
    tracing::warn!(task = task.name, ids = ids.len(), "dead letters are discarded");
    Ok(Ending(Phase::Succeeded, "The dead letters are discarded.".into()))
}
