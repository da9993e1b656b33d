//! Opening a gap, halting at it, and the tasks that close it.

use std::time::Duration;

use outbox_crds::{
    Problem,
    status::Activity,
    task::{Action, Phase},
};
use outbox_postgres::{
    Lsn,
    state::{Doubt, Gap, GapCause, Progress, Task},
};

use super::Term;
use crate::core::course::{self, Facts, MAX_FAILURES};

impl Term<'_> {
    pub(super) async fn adopt(&self, position: Lsn) -> Result<(), Problem> {
        tracing::info!(%position, "adopting the slot");
        self.record(|checkpoints| checkpoints.adopt(position)).await
    }

    /// `finding` is what is known already to stand against a recovery.
    pub(super) async fn open_gap(
        &self,
        cause: GapCause,
        finding: Option<Doubt>,
    ) -> Result<(), Problem> {
        let gap = Gap { id: format!("{:08x}", fastrand::u32(0xA000_0000..)), cause, finding };
        tracing::warn!(gap = gap.id, "the slot may lack events: {}", gap.cause);
        self.record(|checkpoints| checkpoints.progress.gap = Some(gap)).await
    }

    pub(super) async fn task_for_gap(&self) -> Result<Option<Task>, Problem> {
        let tasks = Task::open(self.session(), self.pipeline).await?;
        Ok(course::task_for_gap(&self.progress(), tasks))
    }

    /// Takes up the gap's `task` if there is one, and else says how to make one.
    pub(super) async fn halt(
        &self,
        why: Doubt,
        task: Option<Task>,
        facts: &Facts,
    ) -> Result<(), Problem> {
        let progress = self.progress();
        let Some(gap) = &progress.gap else { return Ok(()) };
        let Some(task) = task else {
            self.post(Activity::stopped(course::halted(
                self.pipeline,
                gap,
                why,
                &self.replica.task_command,
            )));
            tokio::time::sleep(Duration::from_secs(1)).await;
            return Ok(());
        };
        facts.require_ready(self.pipeline)?;
        if let Some(why) = course::against_task(&task, self.pipeline, &progress, facts) {
            return Ok(
                Task::tell(self.session(), self.pipeline, task.id, Phase::Failed, why).await?
            );
        }
        tracing::info!(gap = gap.id, action = ?task.action, "running a task");
        self.recovered.set(0);
        Task::advance(self.session(), self.pipeline, task.id, (Phase::Running, 0, "")).await?;
        self.record(|checkpoints| checkpoints.take_up(&task, facts)).await
    }

    /// Brings the tasks in line with what the row has. A task that was running has succeeded when its gap
    /// is closed, so a crash at any point leaves nothing in doubt.
    pub(super) async fn settle_tasks(&self, stored: &Progress) -> Result<(), Problem> {
        for task in Task::open(self.session(), self.pipeline).await? {
            let Some(id) = task.action.gap() else {
                match task.action {
                    Action::Replay(_) => self.replays.notify_one(),
                    _ => self.chores.notify_one(),
                }
                continue;
            };
            let is_open = stored.gap.as_ref().is_some_and(|gap| gap.id == id);
            let recovery =
                stored.recovery.as_ref().filter(|recovery| recovery.task == Some(task.id));
            let (phase, message) = match (task.phase, recovery) {
                (_, Some(recovery)) if recovery.failures >= MAX_FAILURES => (
                    Phase::Failed,
                    "Reading the table failed again and again. See the relay's log.".into(),
                ),
                (_, Some(_)) => (Phase::Running, String::new()),
                _ if is_open => continue,
                (Phase::Running, _) if stored.delivered.is_some() => {
                    (Phase::Succeeded, format!("The gap {id} is closed."))
                }
                _ => (
                    Phase::Failed,
                    format!("There is no open gap {id:?}. Give the id that status shows."),
                ),
            };
            let events = if task.phase == Phase::Running { self.recovered.get() } else { 0 };
            Task::advance(self.session(), self.pipeline, task.id, (phase, events, &message))
                .await?;
        }
        Ok(())
    }
}
