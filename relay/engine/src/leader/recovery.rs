//! Makes a new slot, and sends the rows from before it that Kafka may lack. The checkpoint stays as it was until
//! all are acknowledged. Once they are counted, any later try goes on from the stored cursor.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName};
use outbox_model::{
    CheckpointCandidate, GapCause, HaltCause, ObservedState, Proof, RecoveryScan, RecoveryScope,
    Restart, Rows, ScanColumns, Table, WalSender,
};

use super::{
    Leader,
    checkpoints::Checkpoints,
    new_slot::{SlotMaker, SlotSnapshot},
    next_action,
    scan::{self, Outcome, Pages},
    standby_watch::await_standbys,
};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    scan::Scan,
    standbys::Quorum,
};

#[derive(Default)]
pub(super) struct Recoverer {
    slot_maker: SlotMaker,
    /// While a try reads the table: how many rows had been sent before it.
    reading_from: Option<u64>,
    /// The last try failed while it read the table, and got no further than the one before.
    has_failed_scan: bool,
}

/// What comes of the first steps, which need the new slot's snapshot.
enum Beginning {
    /// It has found a cause to halt, or must begin again.
    Abandoned,
    NoRows(Restart),
    /// The plan is stored. The snapshot is there if it is to be held.
    Surveyed(Scan, Option<SlotSnapshot>),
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
        self.reading_from = None;
        let outcome = tokio::select! {
            biased;
            outcome = self.recover(leader, connection, rows, observed, sink, quorum) => outcome,
            Err(problem) = watch_wal_sender(leader) => Err(problem),
        };
        if let Err(Problem { reason, .. }) = outcome {
            self.has_failed_scan = self.reading_from == Some(rows_done(leader));
            // A lock passes, and where a person must act the status says so already.
            if self.has_failed_scan && reason != Reason::DatabaseBusy && !reason.stalls() {
                leader.progress.update(Checkpoints::count_failed_scan);
            }
        }
        outcome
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
        let table = leader.require_table().await?;
        table.iter().try_for_each(|table| ScanColumns::new(leader.pipeline, table).map(drop))?;
        let (mut scan, mut snapshot) = (None, None);
        if leader.progress.read(|progress| progress.scan().is_none()) {
            let beginning =
                self.begin(leader, connection, table.as_ref(), rows, observed, quorum).await?;
            // Not when a scan goes on: a failover may have undone its end, after which events were streamed.
            if !matches!(beginning, Beginning::Abandoned) {
                sink.parts().0.set_source_offset(None);
            }
            match beginning {
                Beginning::Abandoned => return Ok(()),
                Beginning::NoRows(restart) => return finish(leader, sink, restart, rows).await,
                Beginning::Surveyed(surveyed, held) => (scan, snapshot) = (Some(surveyed), held),
            }
        }
        let Some((plan, table)) = leader.progress.get().scan().cloned().zip(table) else {
            return Err(Problem::new(
                Reason::TableMissing,
                "the recovery has no table to go on with",
            ));
        };
        leader.tasks.set_recovered_events(plan.done());
        await_standbys(leader, quorum, plan.end).await?;
        self.reading_from = Some(plan.done());
        let cursor = plan.cursor.clone();
        let pages =
            Pages { leader, connection, table: &table, plan: &plan, scan, snapshot, cursor };
        match pages.send(sink).await? {
            Outcome::Sent => finish(leader, sink, plan.restart, rows).await,
            Outcome::Lacks(_) => leader.progress.record(Checkpoints::miss_rows).await,
            // Only a new snapshot has the row as it is now, and a journal has its say on that.
            Outcome::BadRowMended => leader.progress.record(Checkpoints::start_scan_over).await,
            Outcome::Interrupted => Ok(()),
        }
    }

    async fn begin<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        connection: &mut ConnectionOf<E>,
        table: Option<&Table>,
        rows: Rows,
        observed: &ObservedState,
        quorum: &mut Quorum,
    ) -> Result<Beginning, Problem> {
        let Leader { pipeline, store, progress, .. } = leader;
        let (before, mut candidate) = (progress.get(), observed.candidate.clone());
        if rows == Rows::SinceCheckpoint {
            store.examine(&mut candidate, &before).await?;
        }
        let proof =
            Proof::of_recovery(rows, &leader.session.state, &before, &candidate.fingerprint);
        if !candidate.joined_with_rows().is_empty()
            && halts_for(leader, Some(HaltCause::RowsJoined)).await?
        {
            return Ok(Beginning::Abandoned);
        }
        // What the table lacks may still be in the old slot, so that is kept if the proof fails.
        if let Some(proof) = proof
            .as_ref()
            .filter(|_| before.task().is_none() && observed.resume_lsn(&before).is_some())
            && halts_for(leader, prove(leader, connection, proof).await?).await?
        {
            return Ok(Beginning::Abandoned);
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
        let Some((end, until)) = made else { return Ok(Beginning::Abandoned) };
        let snapshot = SlotSnapshot { temporary };
        // A slot that is kept may hold events of that snapshot whose rows are gone.
        let checkpoint = kept.is_none().then(|| until.clone());
        let restart = Restart::new(kept.unwrap_or(end), checkpoint, &candidate, observed.timeline);
        let Some(table) = table.filter(|_| rows != Rows::None) else {
            return snapshot.end(connection).await.map(|()| Beginning::NoRows(restart));
        };

        self.reading_from = Some(0);
        let mut finding = None;
        if let Some(proof) = &proof {
            finding = prove(leader, connection, proof).await?;
            require_unrewritten(connection, &candidate).await?;
        }
        if halts_for(leader, finding).await? {
            return snapshot.end(connection).await.map(|()| Beginning::Abandoned);
        }
        let scope = RecoveryScope::new(&before, rows, &candidate, proof.map(|_| finding), until);
        let scan =
            scan::survey(leader, connection, table, (&scope, &restart.fingerprint), None).await?;
        self.reading_from = None;
        if before.gap.is_some() && before.task().is_none() {
            // If a partition went before it was read, the next action is to halt.
            let now = store.read_candidate().await?.fingerprint;
            if progress.get().why_unsafe_to_recover(pipeline, &now).is_some() {
                return snapshot.end(connection).await.map(|()| Beginning::Abandoned);
            }
        }
        let plan = RecoveryScan {
            scope,
            end,
            total: scan.found,
            cursor: None,
            lacks_rows: false,
            restart,
        };
        progress.record(|checkpoints| checkpoints.set_scan(plan)).await?;

        // With no journal, nothing says that the application leaves its rows alone. With a finding, it does not.
        let earlier_finding = before.gap.and_then(|gap| gap.finding);
        let removes_rows =
            [finding, earlier_finding].into_iter().flatten().any(|it| !it.is_lack_of_proof());
        if removes_rows || !candidate.fingerprint.has_journal() {
            return Ok(Beginning::Surveyed(scan, Some(snapshot)));
        }
        snapshot.end(connection).await.map(|()| Beginning::Surveyed(scan, None))
    }
}

fn rows_done<E: Environment>(leader: &Leader<'_, E>) -> u64 {
    leader.progress.read(|progress| progress.scan().map_or(0, RecoveryScan::done))
}

async fn finish<'a, E: Environment>(
    leader: &Leader<'a, E>,
    sink: &mut KafkaSink<'a, E>,
    restart: Restart,
    rows: Rows,
) -> Result<(), Problem> {
    let (events, position) = (leader.tasks.recovered_events(), restart.delivered);
    tracing::info!(events, %position, "the slot is ready");
    sink.parts().0.rewind();
    let had_gap = leader.progress.read(|progress| progress.gap.is_some());
    leader.progress.record(|checkpoints| checkpoints.reset(restart)).await?;
    leader.relay.stats.lock().recoveries += u64::from(had_gap && rows != Rows::None);
    leader.progress.request_heartbeat();
    Ok(())
}

/// A new slot and a proof may take any time, so only the server can tell that their connection is dead.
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
