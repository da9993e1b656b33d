//! The gaps of single tables, and the tasks that close them. Tables that got one together share its id.

use outbox_crds::{
    Problem,
    task::{Action, Phase},
};
use outbox_model::{
    Fingerprint, Gap, GapCause, HaltCause, Owed, Rows, TablePrint, Task, WaitingTable,
};

use crate::{
    leader::Leader,
    ports::{Environment, TaskStore},
    tasks,
};

/// Ceases to stream `tables`, each for a cause and with what stands against its recovery. No stream may be running.
pub async fn set_aside<E: Environment>(
    leader: &Leader<'_, E>,
    tables: Vec<(TablePrint, GapCause, Option<HaltCause>)>,
) -> Result<(), Problem> {
    let progress = &leader.progress;
    let id = progress
        .read(|it| it.gap.as_ref().map(|gap| gap.id.clone()))
        .unwrap_or_else(|| progress.new_gap_id());
    for (table, cause, finding) in tables {
        tracing::warn!(gap = id, table = %table.name, "the slot may lack events of one table: {cause}");
        leader.waiting_room.forget(table.id());
        progress.update(|checkpoints| {
            checkpoints.set_aside(table, Gap { id: id.clone(), cause, finding })
        });
    }
    progress.store().await
}

/// Gives a waiting table a gap unless it has one, and keeps `finding` with that.
pub fn open_gap<E: Environment>(
    leader: &Leader<'_, E>,
    oid: u32,
    cause: GapCause,
    finding: Option<HaltCause>,
) {
    let progress = &leader.progress;
    let is_open = progress.read(|it| it.waiting_table(oid).is_none_or(|table| table.gap.is_some()));
    if is_open && finding.is_none() {
        return;
    }
    let id = progress.new_gap_id();
    let open = |table: &mut WaitingTable| {
        let name = &table.print.name;
        let gap = table.gap.get_or_insert_with(|| {
            tracing::warn!(gap = id, table = %name, "Kafka may lack events of one table: {cause}");
            Gap { id, cause, finding }
        });
        gap.finding = finding;
    };
    progress.update(|checkpoints| checkpoints.update_waiting(oid, open));
    progress.request_heartbeat();
}

fn is_for(task: &Task, table: &WaitingTable) -> bool {
    table.task.is_none() && table.gap.as_ref().is_some_and(|gap| task.action.gap() == Some(&gap.id))
}

/// The open tasks that some table has yet to take up.
pub(super) async fn tasks<E: Environment>(leader: &Leader<'_, E>) -> Result<Vec<Task>, Problem> {
    let progress = &leader.progress;
    if progress.read(|progress| progress.waiting().iter().all(|table| table.gap.is_none())) {
        return Ok(Vec::new());
    }
    let mut open = leader.store.open_tasks().await?;
    open.retain(|task| {
        progress.read(|progress| progress.waiting().iter().any(|table| is_for(task, table)))
    });
    Ok(open)
}

/// `now` has the waiting tables that have not left.
pub(super) async fn take_up<E: Environment>(
    leader: &Leader<'_, E>,
    task: &Task,
    now: &Fingerprint,
) -> Result<(), Problem> {
    let (before, recovers) = (leader.progress.get(), matches!(task.action, Action::Recover(_)));
    let (tables, gone): (Vec<_>, Vec<_>) = (before.waiting().iter())
        .filter(|table| is_for(task, table))
        .partition(|table| !recovers || now.table(table.oid()).is_some());
    if tables.is_empty() {
        let is_at_work =
            before.waiting().iter().any(|table| table.task.is_some_and(|(id, _)| id == task.id));
        if let Some(WaitingTable { print, .. }) = gone.first().filter(|_| !is_at_work) {
            let why = format!(
                "{} was dropped or no longer matches, so its gap stays open. Run an acceptGap task.",
                print.name
            );
            leader.store.update_task(task.id, Phase::Failed, None, &why).await?;
        }
        return Ok(());
    }
    tracing::info!(gap = task.action.gap(), action = ?task.action, "running a task");
    tasks::gap::mark_running(leader, task).await?;
    for table in tables {
        let rows = match table.owed {
            _ if !recovers => Rows::None,
            Owed::Since(Some(_)) => Rows::SinceCheckpoint,
            _ => Rows::All,
        };
        leader.progress.update(|it| {
            it.update_waiting(table.oid(), |table| table.task = Some((task.id, rows)))
        });
    }
    leader.progress.store().await
}
