//! Watches over a task that parks one event. Delivery parks it at its next try, and ends the task. This only fails a
//! task whose event does not come.

use std::time::Duration;

use outbox_crds::{Problem, task::Phase};
use outbox_model::Task;

use super::Ending;
use crate::{
    leader::Leader,
    ports::{Catalog, Clock, Environment, TaskStore},
};

const POLL: Duration = Duration::from_millis(250);

pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    task: Task,
    name: String,
) -> Result<Ending, Problem> {
    let Leader { relay, clock, store, progress, .. } = leader;
    let end = store.flushed_lsn().await?;
    progress.request_heartbeat();
    while store.open_tasks().await?.iter().any(|open| open.id == task.id) {
        let is_at_another = relay.status.activity().detail.event.is_some_and(|event| event != name);
        if is_at_another || progress.read(|it| it.is_whole() && it.delivered >= Some(end)) {
            break;
        }
        clock.sleep(POLL).await;
    }
    // A task that has ended keeps its phase and message.
    let why =
        format!("The pipeline does not halt at an event {name:?}. Give the id that status shows.");
    Ok(Ending(Phase::Failed, why))
}
