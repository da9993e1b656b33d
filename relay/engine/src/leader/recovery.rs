//! Makes a new slot, and sends the rows from before it that Kafka may lack. The checkpoint stays as it was
//! until all are acknowledged, so after a crash the whole is simply done again.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName};
use outbox_model::{
    CheckpointCandidate, GapCause, HaltCause, ObservedState, Proof, Rows, ScanColumns, ScanScope,
    SentLsn, WalSender,
};

use super::{
    Leader, checkpoints::Checkpoints, new_slot::SlotMaker, next_action, scan::Scan,
    standby_watch::await_standbys,
};
use crate::{
    kafka::{Dispatcher, KafkaSink},
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    standbys::Quorum,
};

/// A try that has sent no more events than this costs little to repeat.
const FEW_EVENTS: u64 = 1000;

#[derive(Default)]
pub(super) struct Recoverer {
    slot_maker: SlotMaker,
    /// The last try failed while it read the table, and got no further than the one before.
    has_failed_scan: bool,
}

impl Recoverer {
    pub fn take_failed_scan(&mut self) -> bool {
        std::mem::take(&mut self.has_failed_scan)
    }

    /// One try. If that finds a cause to halt, it stores the cause and succeeds.
    pub async fn run<'a, E: Environment>(
        &mut self,
        leader: &Leader<'a, E>,
        connection: &mut ConnectionOf<E>,
        rows: Rows,
        observed: &ObservedState,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
    ) -> Result<(), Problem> {
        tokio::select! {
            biased;
            outcome = self.recover(leader, connection, rows, observed, sink, quorum) => outcome,
            Err(problem) = watch_wal_sender(leader) => Err(problem),
        }
    }

    async fn recover<'a, E: Environment>(
        &mut self,
        leader: &Leader<'a, E>,
        connection: &mut ConnectionOf<E>,
        rows: Rows,
        observed: &ObservedState,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
    ) -> Result<(), Problem> {
        let Leader { pipeline, store, progress, .. } = leader;
        let table = leader.require_table().await?;
        table.iter().try_for_each(|table| ScanColumns::new(pipeline, table).map(drop))?;
        let (before, mut candidate) = (progress.get(), observed.candidate.clone());
        if rows == Rows::SinceCheckpoint {
            store.examine(&mut candidate, &before).await?;
        }
        let proof =
            Proof::of_recovery(rows, &leader.session.state, &before, &candidate.fingerprint);
        if !candidate.joined_with_rows().is_empty()
            && halts_for(leader, Some(HaltCause::RowsJoined)).await?
        {
            return Ok(());
        }
        // What the table lacks may still be in the old slot, so that is kept if the proof fails.
        if let Some(proof) = proof
            .as_ref()
            .filter(|_| before.task().is_none() && observed.resume_lsn(&before).is_some())
            && halts_for(leader, prove(leader, connection, proof).await?).await?
        {
            return Ok(());
        }
        if rows != Rows::None {
            // Waiting here holds no snapshot, and makes the wait with one short.
            await_standbys(leader, quorum, store.flushed_lsn().await?).await?;
        }

        progress.record(|checkpoints| checkpoints.begin_recovery(rows)).await?;
        let kept = next_action::kept_slot(pipeline, &progress.get(), observed);
        // Beside a slot that is kept, the new one is only there to give its snapshot.
        let temporary = kept.map(|_| SlotName::temporary(leader.clock.random()));
        let made = match &temporary {
            Some(name) => Some(self.slot_maker.create(leader, connection, Some(name)).await?),
            None => self.slot_maker.replace(leader, connection, &candidate).await?,
        };
        let Some((start, snapshot)) = made else { return Ok(()) };

        if let Some(table) = table.filter(|_| rows != Rows::None) {
            let mut finding = None;
            if let Some(proof) = &proof {
                finding = prove(leader, connection, proof).await?;
                require_unrewritten(connection, &candidate).await?;
            }
            if halts_for(leader, finding).await? {
                return end_snapshot(connection, temporary.as_ref()).await;
            }
            await_standbys(leader, quorum, start).await?;
            let scan = Scan {
                table: &table,
                scope: ScanScope::new(&before, rows, &candidate, proof.as_ref().map(|_| finding)),
                sent_lsn: SentLsn { timeline: observed.timeline.id, commit: start.before() },
            };
            let count_before = sink.dispatcher().count;
            let sent = async {
                scan.send(leader, connection, sink).await?;
                require_unrewritten(connection, &candidate).await
            };
            // The scan may also be cut short from outside.
            self.has_failed_scan = true;
            if let Err(problem) = sent.await {
                self.count_failure(leader, &problem, sink.dispatcher(), count_before);
                return Err(problem);
            }
            self.has_failed_scan = false;
        }
        end_snapshot(connection, temporary.as_ref()).await?;

        let stored = progress.get();
        if stored.gap.is_some() && stored.task().is_none() {
            // If a partition went while the table was read, the next action is to halt.
            let now = store.read_candidate().await?.fingerprint;
            if stored.why_unsafe_to_recover(pipeline, &now).is_some() {
                return Ok(());
            }
        }
        let start = kept.unwrap_or(start);
        tracing::info!(events = leader.tasks.recovered_events(), position = %start, "the slot is ready");
        sink.parts().0.rewind();
        // A slot that is kept may hold events of that snapshot whose rows are gone.
        let snapshot = kept.is_none().then_some(snapshot);
        progress
            .record(|checkpoints| checkpoints.reset(start, snapshot, &candidate, observed.timeline))
            .await?;
        leader.relay.stats.lock().recoveries +=
            u64::from(stored.gap.is_some() && rows != Rows::None);
        progress.request_heartbeat();
        Ok(())
    }

    /// Failures count toward a halt, with three exceptions. The next try gets further than this one. Or a topic is
    /// missing, which is waited for without reading the table. Or a person must act, and each try repeats few events.
    fn count_failure<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        problem: &Problem,
        dispatcher: &Dispatcher,
        count_before: u64,
    ) {
        self.has_failed_scan = !dispatcher.made_progress();
        if !self.has_failed_scan {
            return;
        }
        let needs_a_person = problem.reason.stalls() || problem.reason == Reason::DeliveryFailed;
        let is_cheap = dispatcher.count - count_before <= FEW_EVENTS;
        if problem.reason != Reason::TopicMissing && !(needs_a_person && is_cheap) {
            leader.progress.update(Checkpoints::count_failed_scan);
        }
    }
}

/// A new slot and a sort may take any time, so only the server can tell that their connection is dead.
async fn watch_wal_sender<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    loop {
        leader.clock.sleep(Duration::from_secs(5)).await;
        if leader.store.wal_sender().await? == WalSender::Gone {
            let cause = "the server has ended the replication connection";
            return Err(Problem::new(Reason::DatabaseUnreachable, cause));
        }
    }
}

async fn prove<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    proof: &Proof,
) -> Result<Option<HaltCause>, Problem> {
    let cause = format!("comparing {} with its journal", leader.pipeline.outbox());
    leader.set_stopped(Problem::new(Reason::Recovering, cause));
    Ok(connection.prove(proof).await?)
}

/// Stores `finding` with the gap if the pipeline is to halt for it. A task goes on whatever is found.
async fn halts_for<E: Environment>(
    leader: &Leader<'_, E>,
    finding: Option<HaltCause>,
) -> Result<bool, Problem> {
    let progress = leader.progress.get();
    if progress.task().is_some()
        || !finding.is_some_and(|it| progress.halts_for(leader.pipeline, it))
    {
        return Ok(false);
    }
    match progress.gap {
        Some(_) => leader.progress.record(|checkpoints| checkpoints.set_finding(finding)).await?,
        None => leader.progress.open_gap(GapCause::RowsPrecedeFirstSlot, finding).await?,
    }
    Ok(true)
}

async fn require_unrewritten(
    connection: &mut impl ReplicationConnection,
    candidate: &CheckpointCandidate,
) -> Result<(), Problem> {
    match connection.was_rewritten(&candidate.fingerprint).await? {
        true => Err(Problem::new(
            Reason::DatabaseBusy,
            "the table was rewritten just before it was read",
        )),
        false => Ok(()),
    }
}

async fn end_snapshot(
    connection: &mut impl ReplicationConnection,
    temporary: Option<&SlotName>,
) -> Result<(), Problem> {
    connection.commit().await?;
    if let Some(temporary) = temporary {
        connection.drop_temporary_slot(temporary).await?;
    }
    Ok(())
}
