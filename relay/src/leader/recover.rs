//! Makes a new slot, and sends the rows from before it that Kafka may lack. The checkpoint stays as it was
//! until all are acknowledged, so after a crash the whole is simply done again.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName, status::Activity};
use outbox_postgres::{
    Proof, Reread, Scope, Wire,
    catalog::{self, Sample, Server, Table},
    state::{Doubt, Frontier, Gap, GapCause, Progress, Recovery, Rows, Sender},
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
        let (before, mut sample) = (self.progress(), facts.sample.clone());
        if rows == Rows::SinceCheckpoint {
            sample.examine(session, pipeline, &before).await?;
        }
        let proof = match rows {
            Rows::SinceCheckpoint => {
                Proof::since_checkpoint(pipeline, &before, &sample.fingerprint)
            }
            Rows::All => {
                Proof::before_first_slot(pipeline, &self.office.row, &before, &sample.fingerprint)
            }
            Rows::None => None,
        };
        if !sample.joined_with_rows().is_empty() && self.halts_for(Some(Doubt::RowsJoined)).await? {
            return Ok(());
        }
        // What the table lacks may still be in the old slot, so that is kept if the proof fails.
        if let Some(proof) =
            proof.as_ref().filter(|_| !has_task(&before) && facts.salvage(&before).is_some())
            && self.halts_for(self.prove(wire, proof).await?).await?
        {
            return Ok(());
        }
        if rows != Rows::None {
            // Waiting here holds no snapshot, and makes the wait with one short.
            self.await_quorum(&mut tools.quorum, catalog::flushed(session).await?).await?;
        }
        let recovery = Recovery { rows, failures: 0, task: None, new_slot: None };
        self.record(|all| all.progress.recovery.get_or_insert(recovery).rows = rows).await?;
        let kept = course::kept_slot(pipeline, &self.progress(), facts);
        // Beside a slot that is kept, the new one is only there to give its snapshot.
        let temporary = kept.map(|_| SlotName::temporary(fastrand::u32(..)));
        let made = match &temporary {
            Some(name) => Some(self.create_slot(wire, Some(name), &mut tools.patience).await?),
            None => self.replace_slot(wire, &sample, &mut tools.patience).await?,
        };
        let Some((start, snapshot)) = made else { return Ok(()) };

        if let Some((reread, table)) = outbox.filter(|_| rows != Rows::None) {
            let mut finding = None;
            if let Some(proof) = &proof {
                finding = self.prove(wire, proof).await?;
                require_unmoved(wire, &sample).await?;
            }
            if self.halts_for(finding).await? {
                return self.end_snapshot(wire, temporary.as_ref()).await;
            }
            self.await_quorum(&mut tools.quorum, start).await?;
            let frontier = Frontier { timeline: facts.timeline.id, commit: start.before() };
            let scope = Scope::new(&before, rows, &sample, proof.as_ref().map(|_| finding));
            let source = Source { table: &table, reread: &reread, scope, frontier };
            tools.reread = true;
            let count_before = tools.outlet.dispatcher.count;
            let sent = async {
                self.send_rows(wire, &source, tools).await?;
                require_unmoved(wire, &sample).await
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
        self.end_snapshot(wire, temporary.as_ref()).await?;
        let progress = self.progress();
        if progress.gap.is_some() && !has_task(&progress) {
            let now = Sample::read(session, pipeline).await?.fingerprint;
            if progress.doubt(pipeline, &now).is_some() {
                // A partition went while the table was read, so the next course is to halt.
                return Ok(());
            }
        }
        let start = kept.unwrap_or(start);
        tracing::info!(events = self.recovered.get(), position = %start, "the slot is ready");
        tools.outlet.dispatcher.rewind();
        // A slot that is kept may hold events of that snapshot whose rows are gone.
        let snapshot = kept.is_none().then_some(snapshot);
        self.record(|all| all.reset(start, snapshot, &sample, facts.timeline)).await?;
        self.replica.metrics.figures().recoveries +=
            u64::from(progress.gap.is_some() && rows != Rows::None);
        self.news.notify_one();
        Ok(())
    }

    async fn prove(&self, wire: &mut Wire, proof: &Proof) -> Result<Option<Doubt>, Problem> {
        let cause = format!("comparing {} with its journal", self.pipeline.outbox());
        self.post(Activity::stopped(Problem::new(Reason::Recovering, cause)));
        Ok(proof.run(wire).await?)
    }

    /// Stores `finding` with the gap if the pipeline is to halt for it. A task goes on whatever is found.
    async fn halts_for(&self, finding: Option<Doubt>) -> Result<bool, Problem> {
        let progress = self.progress();
        if has_task(&progress) || !finding.is_some_and(|it| progress.halts_for(self.pipeline, it)) {
            return Ok(false);
        }
        match progress.gap {
            Some(gap) => self.record(|all| all.progress.gap = Some(Gap { finding, ..gap })).await?,
            None => self.open_gap(GapCause::RowsPrecedeFirstSlot, finding).await?,
        }
        Ok(true)
    }

    async fn end_snapshot(
        &self,
        wire: &mut Wire,
        temporary: Option<&SlotName>,
    ) -> Result<(), Problem> {
        wire.run("COMMIT").await?;
        if let Some(temporary) = temporary {
            walsender::drop_slot(wire, temporary).await?;
        }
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
}

fn has_task(progress: &Progress) -> bool {
    progress.recovery.as_ref().is_some_and(|recovery| recovery.task.is_some())
}
