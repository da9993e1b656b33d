//! The ports of an SQL session: tasks and dead letters.

use outbox_crds::{
    Problem,
    task::{Phase, Replay},
};
use outbox_engine::ports::{DeadLetterStore, StoredDeadLetter, TaskStore};
use outbox_model::{
    DeadLetter, DeadLetterBody, DeadLetterUsage, Parking, ReplayProgress, Table, Task, Value,
};
use outbox_wire::Result;

use super::store::Session;
use crate::{
    application::{COLUMNS, Event},
    postgres::{Change, Postgres},
};

impl Session {
    /// The rows that the replay `task` asks for, and that are still there.
    fn rows_of(&self, postgres: &Postgres, task: i64) -> Vec<Event> {
        let asked = self.around.world.replays.borrow().get(&task).cloned().unwrap_or_default();
        asked
            .into_iter()
            .map(|id| postgres.events[id])
            .filter(|row| {
                row.commit().is_some() && !row.is_deleted && !postgres.is_dropped(row.table())
            })
            .collect()
    }

    fn nothing_is_left_out_of_the_replay(&self, postgres: &Postgres, task: i64) {
        let world = &self.around.world;
        for row in self.rows_of(postgres, task).iter().filter(|row| row.flaw.is_none()) {
            world.run.cover("a replay succeeds");
            assert!(
                world.kafka.borrow().replayed.contains(&row.id),
                "lost: a replay has ended without {row}"
            );
        }
    }
}

impl TaskStore for Session {
    async fn open_tasks(&self) -> Result<Vec<Task>> {
        self.connection.call(|postgres| postgres.state().tasks.clone()).await
    }

    async fn update_task(
        &self,
        id: i64,
        phase: Phase,
        _: Option<u64>,
        message: &str,
    ) -> Result<()> {
        self.connection
            .call(|postgres| {
                self.around.log(format_args!("task {id} is {phase:?}: {message}"));
                let has_ended = matches!(phase, Phase::Succeeded | Phase::Failed);
                if has_ended && !message.contains("Tables left out") {
                    self.nothing_is_left_out_of_the_replay(postgres, id);
                }
                postgres.update(|state| {
                    state.tasks.retain(|task| task.id != id || !has_ended);
                    for task in state.tasks.iter_mut().filter(|task| task.id == id) {
                        (task.phase, task.message) = (phase, message.into());
                    }
                });
            })
            .await
    }

    async fn store_replay(
        &self,
        id: i64,
        events: u64,
        progress: &ReplayProgress,
        _: &str,
    ) -> Result<()> {
        self.connection
            .call(|postgres| {
                postgres.update(|state| {
                    for task in state.tasks.iter_mut().filter(|task| task.id == id) {
                        (task.events, task.progress) =
                            (events.cast_signed(), Some(progress.clone()));
                    }
                })
            })
            .await
    }

    fn refuse_replay(&self, _: &Table, _: &Replay) -> Option<Problem> {
        None
    }
}

/// A dead letter's `seq` is one more than its event's id.
impl DeadLetterStore for Session {
    async fn is_commit_hidden(&self, _: u32) -> Result<bool> {
        self.connection.call(|_| false).await
    }

    async fn dead_letter_usage(&self) -> Result<DeadLetterUsage> {
        self.connection.call(|_| DeadLetterUsage::default()).await
    }

    async fn park(&self, letter: DeadLetter, _: bool) -> Result<Parking> {
        let id: usize = letter.id.and_then(|id| id.parse().ok()).expect("each has an id");
        self.around.world.run.cover("an event is parked");
        self.connection
            .call(|postgres| {
                let event = postgres.events[id];
                assert!(event.flaw.is_some(), "parked for no fault of its own: {event}");
                assert!(self.around.parks, "parked under onBadEvent: Halt: {event}");
                self.around.log(format_args!("parks at {}: {event}", postgres.head()));
                if event.is_parked {
                    return Parking::AlreadyParked;
                }
                postgres.write(Change::DeadLetter(id, true));
                Parking::Parked(1)
            })
            .await
    }

    async fn unknown_dead_letter(&self, _: &[String]) -> Result<Option<String>> {
        self.connection.call(|_| None).await
    }

    async fn next_dead_letter(
        &self,
        _: i64,
        _: &[String],
        seq: i64,
    ) -> Result<Option<StoredDeadLetter>> {
        let next = self
            .connection
            .call(|postgres| {
                let event =
                    *postgres.events.iter().skip(seq as usize).find(|event| event.is_parked)?;
                Some((event, postgres.described_tables(&[event.table()]).pop()))
            })
            .await?;
        Ok(next.map(|(event, table)| {
            let body = match event.is_message() {
                true => DeadLetterBody::Message(event.json().into()),
                false => DeadLetterBody::Row(
                    COLUMNS
                        .map(String::from)
                        .into_iter()
                        .zip(event.values().map(Value::Text).map(Some))
                        .collect(),
                ),
            };
            StoredDeadLetter { seq: event.id as i64 + 1, body: Ok(body), table }
        }))
    }

    async fn dead_letter_sent(&self, seq: i64, _: i64) -> Result<()> {
        self.around.world.run.cover("a dead letter is sent");
        self.connection
            .call(|postgres| postgres.write(Change::DeadLetter(seq as usize - 1, false)))
            .await
    }

    async fn dead_letter_refused(&self, _: i64, _: &str) -> Result<()> {
        self.connection.call(|postgres| postgres.write(Change::Other)).await
    }

    async fn discard_dead_letters(&self, _: i64, _: &[String]) -> Result<()> {
        unreachable!("nobody discards")
    }

    async fn task_to_park(&self, _: &str) -> Result<Option<i64>> {
        Ok(None)
    }
}
