//! The task runner. It works beside delivery, on one task of each kind at a time.
//!
//! To add a kind of task, write its job in a module here, and give it an arm in [`job`].

mod discard_dead_letters;
pub mod gap;
mod park_event;
mod replay;
mod retry_dead_letters;
pub mod verify;

use std::{
    cell::Cell,
    convert::Infallible,
    future::poll_fn,
    mem::{Discriminant, discriminant},
    pin::Pin,
    task::Poll,
    time::Duration,
};

use outbox_crds::{
    Problem,
    task::{Action, Phase},
};
use outbox_model::{Progress, Task};
use tokio::sync::Notify;

use crate::{
    backoff::Backoff,
    leader::Leader,
    ports::{Environment, TaskStore},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

type LocalFuture<'f, T> = Pin<Box<dyn Future<Output = T> + 'f>>;

/// One try at a task. After an error the task stays open, and its turn comes again.
type Job<'f> = LocalFuture<'f, Result<Ending, Problem>>;

/// A kind of task, and the work on all tasks of that kind.
type Worker<'f> = (Discriminant<Action>, LocalFuture<'f, Result<(), Problem>>);

/// The last phase of a task, and what came of it.
struct Ending(Phase, String);

/// `None` if the runner has nothing to do for such a task.
fn job<'f, E: Environment>(leader: &'f Leader<'_, E>, task: Task) -> Option<Job<'f>> {
    match task.action.clone() {
        Action::Replay(request) => Some(Box::pin(replay::run(leader, task, request))),
        Action::Verify(request) => Some(Box::pin(verify::run(leader, task, request))),
        Action::RetryDeadLetters(letters) => {
            Some(Box::pin(retry_dead_letters::run(leader, task, letters.ids)))
        }
        Action::DiscardDeadLetters(letters) => {
            Some(Box::pin(discard_dead_letters::run(leader, task, letters.ids)))
        }
        Action::ParkEvent(event) => Some(Box::pin(park_event::run(leader, task, event.id))),
        // These take the place of streaming, so delivery takes them up.
        Action::Recover(_) | Action::AcceptGap(_) => None,
        // It is done as it is recorded.
        Action::Cancel(_) => None,
    }
}

/// What the runner shares with the rest of the leader.
#[derive(Default)]
pub struct Tasks {
    has_work: Notify,
    verify: verify::Shared,
    /// How many events the present or last recovery has sent.
    recovered_events: Cell<u64>,
}

impl Tasks {
    pub fn recovered_events(&self) -> u64 {
        self.recovered_events.get()
    }

    pub fn set_recovered_events(&self, count: u64) {
        self.recovered_events.set(count);
    }
}

/// Brings the open tasks in line with what a heartbeat has just `stored`.
pub async fn reconcile<E: Environment>(
    leader: &Leader<'_, E>,
    stored: &Progress,
) -> Result<(), Problem> {
    for task in leader.store.open_tasks().await? {
        match task.action.gap() {
            Some(id) => gap::reconcile(leader, &task, id, stored).await?,
            None => leader.tasks.has_work.notify_one(),
        }
    }
    Ok(())
}

/// Fails only with the leader's session.
pub async fn run<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    let mut workers: Vec<Worker<'_>> = Vec::new();
    leader.tasks.has_work.notify_one();
    loop {
        let failure = poll_fn(|context| {
            let mut failure = Poll::Pending;
            workers.retain_mut(|(_, worker)| match worker.as_mut().poll(context) {
                Poll::Pending => true,
                Poll::Ready(outcome) => {
                    failure = outcome.err().map_or(failure.clone(), Poll::Ready);
                    false
                }
            });
            failure
        });
        let listed = async {
            leader.tasks.has_work.notified().await;
            leader.store.open_tasks().await
        };
        // The workers share the session, on which an answer that nobody reads holds up all others.
        let open = tokio::select! {
            biased;
            problem = failure => return Err(problem),
            open = listed => open?,
        };
        for task in open {
            let kind = discriminant(&task.action);
            if workers.iter().all(|(running, _)| *running != kind) && job(leader, task).is_some() {
                workers.push((kind, Box::pin(work_through(leader, kind))));
            }
        }
    }
}

/// Gives each open task of one kind its turn, oldest first, until none is left.
async fn work_through<E: Environment>(
    leader: &Leader<'_, E>,
    kind: Discriminant<Action>,
) -> Result<(), Problem> {
    let (mut backoff, mut last_id) = (Backoff::default(), 0);
    loop {
        let mut open = leader.store.open_tasks().await?;
        open.retain(|task| discriminant(&task.action) == kind);
        let Some(task) = open.iter().find(|task| task.id > last_id).or(open.first()) else {
            return Ok(());
        };
        let Some(job) = job(leader, task.clone()) else { return Ok(()) };
        let Ending(phase, message) =
            job.await.unwrap_or_else(|problem| Ending(Phase::Running, problem.message()));
        leader.store.update_task(task.id, phase, None, &message).await?;
        leader.relay.environment.request_maintenance();
        last_id = task.id;
        match phase {
            Phase::Running => backoff.wait(leader.clock, LONGEST_PAUSE).await,
            _ => backoff = Backoff::default(),
        }
    }
}
