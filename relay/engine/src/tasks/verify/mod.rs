//! Compares the tables with what a `read_committed` consumer gets, beside the stream.
//!
//! ```text
//! rows ────┐                                     ┌─▶ findings ──▶ repair
//!          ├─ digest ──▶ index ──▶ what differs ─┤
//! records ─┘                       judge ◀─ history
//! ```
//!
//! Memory holds a digest for each event. Where a range has more events than fit, each `pass` takes a share of the ids.
//! Progress is stored after each pass, and after each page of a repair.

mod digest;
mod encodings;
pub mod history;
mod index;
mod judge;
mod pass;
mod periodic;
mod records;
mod repair;
mod rows;
mod summary;
mod topic_watch;

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use outbox_crds::{
    Owner, Problem, Reason, TableName,
    task::{Phase, Replay, Verify},
};
use outbox_model::{
    Table, Task,
    verify::{Kind, PERIODIC, SHARES, Verification},
};
use tokio::sync::{Mutex, Notify};

use self::{digest::first_of_share, pass::Pass};
use super::Ending;
use crate::{
    Relay,
    backoff::Backoff,
    leader::Leader,
    ports::{Catalog, Clock, Environment, TaskStore, VerifyStore},
};

const POLL: Duration = Duration::from_millis(250);
/// Each try may read the whole table.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How far the clocks of an application, the database, a relay and a broker may differ, in milliseconds.
const SKEW: i64 = 60_000;

/// What tasks share with the rounds of `delivery.verifyEvery`.
#[derive(Default)]
pub struct Shared {
    /// There is memory for one verification.
    turn: Mutex<()>,
    has_repaired: Notify,
}

/// The command that verifies this pipeline from `from` on, as a person can paste it.
pub fn command<E: Environment>(relay: &Relay<E>, from: Timestamp) -> String {
    let Owner { namespace, name, uid } = &relay.pipeline.owner;
    match uid.is_empty() {
        true => format!("{} verify --from {from:.0}", relay.identity.task_command),
        false => format!("kubectl outbox verify {name} -n {namespace} --from {from:.0}"),
    }
}

/// What a leader does unasked. None of it may stop delivery, so it never fails.
pub async fn watch<E: Environment>(leader: &Leader<'_, E>) -> Infallible {
    tokio::select! {
        biased;
        never = topic_watch::run(leader) => never,
        never = periodic::run(leader) => never,
    }
}

pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    task: Task,
    request: Verify,
) -> Result<Ending, Problem> {
    let fresh =
        Verification::new(request.from, request.to.unwrap_or(task.created_at), task.created_at);
    let mut verifier = Verifier { leader, task: task.id, request, progress: fresh };
    tracing::info!(task = task.name, "verifying");
    tokio::select! {
        biased;
        // A task that has ended keeps its phase and message.
        cancelled = await_cancellation(leader, task.id) => cancelled.map(|()| Ending(Phase::Running, String::new())),
        ending = verifier.until_ended() => ending,
    }
}

async fn await_cancellation<E: Environment>(
    leader: &Leader<'_, E>,
    id: i64,
) -> Result<(), Problem> {
    loop {
        leader.clock.sleep(4 * POLL).await;
        if leader.store.open_tasks().await?.iter().all(|task| task.id != id) {
            return Ok(());
        }
    }
}

async fn database_time<E: Environment>(leader: &Leader<'_, E>) -> Result<Timestamp, Problem> {
    let micros = leader.store.unix_micros().await?;
    Ok(Timestamp::from_microsecond(micros).unwrap_or_else(|_| leader.clock.wall_time()))
}

struct Verifier<'j, 'a, E: Environment> {
    leader: &'j Leader<'a, E>,
    task: i64,
    /// Its range is in `progress`.
    request: Verify,
    progress: Verification,
}

/// The streamed tables.
struct Tables {
    all: Vec<Table>,
    /// Those that the request is for.
    wanted: Vec<Table>,
}

impl<E: Environment> Verifier<'_, '_, E> {
    /// Fails only with the leader's session.
    async fn until_ended(&mut self) -> Result<Ending, Problem> {
        let mut backoff = Backoff::default();
        self.say("Comparing the table with Kafka.").await?;
        loop {
            match self.attempt().await {
                Ok(()) => break,
                Err(problem) if problem.reason.stalls() => {
                    return Ok(Ending(Phase::Failed, problem.to_string()));
                }
                Err(problem) => self.say(&problem.to_string()).await?,
            }
            backoff.wait(self.leader.clock, LONGEST_PAUSE).await;
        }
        let Verification { from, to, began_at, ref tally, left_out, .. } = self.progress;
        let Verify { key, id, table, .. } = &self.request;
        let unseen = tally.count(Kind::NotDue) + tally.count(Kind::Unknowable);
        let is_whole = [key, id, table] == [&None; 3] && left_out == 0 && unseen == 0;
        if let Some(from) = from.filter(|_| is_whole && tally.lacking() == 0) {
            self.leader.store.forget_losses(from, to.min(began_at)).await?;
        }
        self.say("Comparing the table with Kafka: 100% done.").await?;
        if tally.repaired > 0 {
            self.leader.tasks.verify.has_repaired.notify_one();
        }
        Ok(summary::ending(self.leader.pipeline, self.task, &self.request, &self.progress))
    }

    /// Goes on from the stored progress, if there is any.
    async fn attempt(&mut self) -> Result<(), Problem> {
        let Leader { store, tasks, .. } = self.leader;
        let _turn = tasks.verify.turn.lock().await;
        store.verify_obstacle().await?.map_or(Ok(()), Err)?;
        if let Some(stored) = store.read_verification(self.task).await? {
            self.progress = stored;
        }
        self.store().await?;
        while store.delete_expired_findings().await? {}
        while !self.progress.is_compared() {
            let tables = self.tables().await?;
            let Verification { compared, width, .. } = self.progress;
            let shares = compared..compared.saturating_add(width).min(SHARES);
            // They are of a pass that did not end.
            while store.delete_findings(self.task, first_of_share(compared)).await? {}
            match Pass::run(self, &tables, shares.clone()).await? {
                pass::Outcome::Done(tally) => {
                    (self.progress.tally, self.progress.compared) = (tally, shares.end)
                }
                pass::Outcome::TooLarge { parts } => {
                    self.progress.width = (shares.len() as u32).div_ceil(parts);
                }
            }
            self.store().await?;
            let percent = u64::from(self.progress.compared) * 100 / u64::from(SHARES);
            self.say(&format!("Comparing the table with Kafka: {percent}% done.")).await?;
        }
        if self.progress.tally.to_repair > 0 {
            repair::run(self).await?;
        }
        Ok(())
    }

    async fn tables(&mut self) -> Result<Tables, Problem> {
        let Leader { pipeline, store, progress, .. } = self.leader;
        let refusal = |cause: String| Problem::new(Reason::InvalidSpec, cause).with_remedy("");
        if pipeline.tables.is_empty() {
            return Err(refusal(
                "the pipeline has no table, and logical messages cannot be verified".into(),
            ));
        }
        let stored = progress.get();
        let all = store.read_tables(&stored.oids()).await?;
        if let Some(name) = pipeline.table.as_ref().filter(|_| all.is_empty()) {
            return Err(Table::missing(name));
        }
        let named = self.request.table.as_deref().and_then(|name| TableName::parse(name).ok());
        let is_wanted = |name: &TableName| named.as_ref().is_none_or(|named| named == name);
        let wanted = Vec::from_iter(all.iter().filter(|table| is_wanted(&table.name)).cloned());
        if let Some(name) = named.as_ref().filter(|_| wanted.is_empty()) {
            return Err(refusal(format!("the pipeline does not stream a table {name} at present")));
        }
        let range = self.range();
        if let Some(problem) =
            wanted.iter().find_map(|table| store.refuse_replay(table, range.as_ref()?))
        {
            let reword =
                |text: &str| text.replace("a replay", "verify").replace("replay.", "verify.");
            let remedy = problem.remedy().replace("Replay", "Verify");
            return Err(Problem::new(problem.reason, reword(&problem.cause)).with_remedy(remedy));
        }
        let left_out = stored.waiting().iter().filter(|table| is_wanted(&table.print.name)).count();
        self.progress.left_out = self.progress.left_out.max(left_out);
        Ok(Tables { all, wanted })
    }

    /// The rows to compare, as a replay would select them. `None` stands for all.
    fn range(&self) -> Option<Replay> {
        let (Verification { from, to, .. }, key) = (&self.progress, self.request.key.clone());
        (from.is_some() || key.is_some() || self.request.to.is_some()).then(|| Replay {
            from: from.unwrap_or(Timestamp::MIN),
            to: Some(*to),
            key,
            topic: None,
            table: None,
        })
    }

    async fn store(&self) -> Result<(), Problem> {
        Ok(self.leader.store.store_verification(self.task, &self.progress).await?)
    }

    async fn say(&self, message: &str) -> Result<(), Problem> {
        if self.task != PERIODIC {
            let sent = Some(self.progress.tally.repaired);
            self.leader.store.update_task(self.task, Phase::Running, sent, message).await?;
        }
        Ok(())
    }
}
