//! Makes a new slot, and sends the rows from before it that Kafka may lack. The checkpoint stays as it was
//! until all are acknowledged, so after a crash the whole is simply done again.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName, status::Activity};
use outbox_postgres::{
    Lsn, Reread, Snapshot, SqlState, Wire,
    catalog::{self, Sample, Server, Slot, Table, Writer},
    state::{Frontier, Recovery, Rows, Sender},
};
use tokio::time::sleep;

use super::{
    Term, Tools,
    reread::{Source, require_unmoved},
};
use crate::{
    core::course::{self, Facts},
    walsender,
};

const MAX_PATIENCE: Duration = Duration::from_secs(640);
/// A try that has sent no more events than this costs little to repeat.
const FEW_EVENTS: u64 = 1000;

impl Term<'_> {
    pub(super) async fn recover(
        &self,
        wire: &mut Wire,
        rows: Rows,
        facts: &Facts,
        tools: &mut Tools,
    ) -> Result<(), Problem> {
        tokio::select! {
            biased;
            outcome = self.make_good(wire, rows, facts, tools) => outcome,
            Err(problem) = self.watch_sender() => Err(problem),
        }
    }

    /// A new slot and a sort may take any time, so only the server can tell that their connection is dead.
    async fn watch_sender(&self) -> Result<Infallible, Problem> {
        loop {
            sleep(Duration::from_secs(5)).await;
            if Sender::read(self.session(), self.pipeline).await? == Sender::Gone {
                let cause = "the server has ended the replication connection";
                return Err(Problem::new(Reason::DatabaseUnreachable, cause));
            }
        }
    }

    async fn make_good(
        &self,
        wire: &mut Wire,
        rows: Rows,
        facts: &Facts,
        tools: &mut Tools,
    ) -> Result<(), Problem> {
        let (session, pipeline) = (self.session(), self.pipeline);
        let mut outbox = None;
        if let Some(table) = Table::require(session, pipeline).await? {
            table.layout(pipeline)?;
            let tracks_commit_time = Server::read(session, pipeline).await?.tracks_commit_time;
            outbox = Some((Reread::new(pipeline, &table, tracks_commit_time)?, table));
        }
        if rows != Rows::None {
            // Waiting here holds no snapshot, and makes the wait with one short.
            self.await_quorum(&mut tools.quorum, catalog::flushed(session).await?).await?;
        }
        self.record(|checkpoints| {
            checkpoints
                .progress
                .recovery
                .get_or_insert(Recovery { rows, failures: 0, task: None })
                .rows = rows;
        })
        .await?;
        let kept = course::kept_slot(pipeline, &self.progress(), facts);
        // Beside a slot that is kept, the new one is only there to give its snapshot.
        let temporary = kept.map(|_| SlotName::temporary(fastrand::u32(..)));
        if kept.is_none() {
            Slot::remove(session, &pipeline.slot).await?;
        }
        let definition = facts.sample.definition(session).await?;
        let (start, snapshot) =
            self.create_slot(wire, temporary.as_ref(), &mut tools.patience).await?;
        // PostgreSQL can miss DDL that commits while it makes a slot. It would then leave a new partition's
        // rows out of the stream, with no error.
        if kept.is_none() && facts.sample.definition(session).await? != definition {
            tracing::info!("the table was altered while the slot was made, so it is made again");
            wire.run("COMMIT").await?;
            return Ok(walsender::drop_slot(wire, &pipeline.slot).await?);
        }

        if let Some((reread, table)) = outbox.filter(|_| rows != Rows::None) {
            self.await_quorum(&mut tools.quorum, start).await?;
            let frontier = Frontier { timeline: facts.timeline.id, commit: start.before() };
            let source =
                Source { table: &table, reread: &reread, rows, snapshot: &snapshot, frontier };
            tools.reread = true;
            let count_before = tools.outlet.dispatcher.count;
            let sent = async {
                self.send_rows(wire, &source, tools).await?;
                require_unmoved(wire, &facts.sample).await
            };
            if let Err(problem) = sent.await {
                let dispatcher = &tools.outlet.dispatcher;
                if dispatcher.has_lead() {
                    tools.reread = false;
                    return Err(problem);
                }
                return Err(self.count_failure(problem, dispatcher.count - count_before));
            }
            tools.reread = false;
        }
        wire.run("COMMIT").await?;
        if let Some(temporary) = &temporary {
            walsender::drop_slot(wire, temporary).await?;
        }
        let progress = self.progress();
        if progress.gap.is_some()
            && progress.recovery.as_ref().is_some_and(|recovery| recovery.task.is_none())
        {
            let now = Sample::read(session, pipeline).await?.fingerprint;
            if progress.doubt(pipeline, &now).is_some() {
                // A partition went while the table was read, so the next course is to halt.
                return Ok(());
            }
        }
        let start = kept.unwrap_or(start);
        tracing::info!(events = self.recovered.get(), position = %start, "the slot is ready");
        tools.outlet.dispatcher.rewind();
        self.record(|all| all.reset(start, Some(snapshot), &facts.sample, facts.timeline)).await?;
        self.replica.metrics.figures().recoveries +=
            u64::from(progress.gap.is_some() && rows != Rows::None);
        self.news.notify_one();
        Ok(())
    }

    /// What only a person can mend is tried again for good, at long intervals, if that repeats little.
    /// A missing topic is waited for without reading the table.
    fn count_failure(&self, problem: Problem, sent: u64) -> Problem {
        let needs_a_person = problem.reason.stalls() || problem.reason == Reason::DeliveryFailed;
        let waits =
            problem.reason == Reason::TopicMissing || (needs_a_person && sent <= FEW_EVENTS);
        if let Some(recovery) = &mut self.checkpoints.borrow_mut().progress.recovery {
            recovery.failures += u32::from(!waits);
        }
        problem
    }

    async fn create_slot(
        &self,
        wire: &mut Wire,
        temporary: Option<&SlotName>,
        patience: &mut Duration,
    ) -> Result<(Lsn, Snapshot), Problem> {
        let slot = (temporary.unwrap_or(&self.pipeline.slot), temporary.is_some());
        let made = tokio::select! {
            made = walsender::create_slot(wire, slot, self.session().version(), *patience) => made,
            Err(problem) = self.name_blockers() => return Err(problem),
        };
        match made {
            Err(error) if error.is(&SqlState::LOCK_NOT_AVAILABLE) => {
                // Where long transactions are the rule, a fixed limit would never be enough.
                *patience = (*patience * 2).min(MAX_PATIENCE);
                Err(self.blocker().await?.unwrap_or(error.problem))
            }
            made => Ok(made.map_err(|error| error.during("could not create the slot"))?),
        }
    }

    async fn name_blockers(&self) -> Result<Infallible, Problem> {
        loop {
            sleep(Duration::from_secs(1)).await;
            if let Some(problem) = self.blocker().await? {
                self.post(Activity::stopped(problem));
            }
        }
    }

    async fn blocker(&self) -> Result<Option<Problem>, Problem> {
        let blocked = |writer| {
            Problem::new(Reason::SlotCreationBlocked, format!("the new slot waits for {writer}"))
        };
        Ok(Writer::oldest(self.session()).await?.map(blocked))
    }
}
