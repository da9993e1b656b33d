//! Makes a new slot, and sends the rows from before it that Kafka may lack. The checkpoint stays as it was until
//! all are acknowledged. Once they are counted, any later try goes on from the stored cursor.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName};
use outbox_model::{
    HaltCause, ObservedState, Progress, RecoveryScan, Restart, Rows, Table, WalSender,
};

use super::{
    Leader,
    checkpoints::Checkpoints,
    joining,
    new_slot::{HeldSnapshot, SlotMaker},
    next_action,
    standby_watch::await_standbys,
    table_scans::{self, Reading, Survey, Verdict},
};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ProofStore},
    standbys::Quorum,
    tasks::verify::history,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Or go on with the scan that is stored, whatever that is for.
    Recover(Rows),
    /// Send the rows of the waiting tables that are ready.
    Join,
}

#[derive(Default)]
pub(super) struct Recoverer {
    slot_maker: SlotMaker,
    reading: Reading,
    /// The last try failed while it read the table, and got no further than the one before.
    has_failed_scan: bool,
}

impl Recoverer {
    pub fn take_failed_scan(&mut self) -> bool {
        std::mem::take(&mut self.has_failed_scan)
    }

    /// One try. If that finds a cause to halt, it stores the cause and succeeds. Gives whether `connection` is of
    /// further use.
    pub async fn run<'a, E: Environment>(
        &mut self,
        leader: &Leader<'a, E>,
        connection: &mut ConnectionOf<E>,
        goal: Goal,
        observed: &ObservedState,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
    ) -> Result<bool, Problem> {
        self.reading = Reading::default();
        let is_joining = goal == Goal::Join || leader.progress.read(Progress::is_joining);
        leader.waiting_room.joining_since.set(is_joining.then(|| leader.clock.now()));
        let work = async {
            match goal {
                Goal::Recover(rows) if !is_joining => {
                    self.recover(leader, connection, rows, observed, sink, quorum).await
                }
                _ => {
                    joining::run(leader, connection, observed.timeline, quorum, &mut self.reading)
                        .await
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            Err(problem) = watch_wal_sender(leader) => Err(problem),
        };
        leader.waiting_room.joining_since.set(None);
        let Err(problem) = outcome else { return Ok(true) };
        if is_joining {
            return joining::blame(leader, self.reading.table, problem).map(|()| false);
        }
        self.has_failed_scan = self.reading.from == Some(rows_done(leader));
        // A lock passes, and where a person must act the status says so already.
        if self.has_failed_scan
            && problem.reason != Reason::DatabaseBusy
            && !problem.reason.stalls()
        {
            leader.progress.update(Checkpoints::count_failed_scan);
        }
        Err(problem)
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
        if rows != Rows::None {
            keep_gap_of_tables_that_left(leader, observed).await?;
        }
        let Some(tables) = table_scans::fit_tables(leader, &observed.candidate.fingerprint).await?
        else {
            return Ok(());
        };
        let mut survey = Survey::default();
        if leader.progress.read(|progress| progress.scan().is_none()) {
            let Some((restart, surveyed)) =
                self.begin(leader, connection, &tables, rows, observed, quorum).await?
            else {
                return Ok(());
            };
            // Not when a scan goes on: a failover may have undone its end, after which events were streamed.
            sink.parts().0.set_source_offset(None);
            match surveyed {
                Some(surveyed) => survey = surveyed,
                None => return finish(leader, sink, restart, rows).await,
            }
        }
        let Some(restart) = leader.progress.read(|progress| progress.scan()?.restart.clone())
        else {
            return Ok(());
        };
        let scans = table_scans::Scans {
            leader,
            connection,
            tables: &tables,
            timeline: restart.timeline,
            survey,
        };
        if scans.send(sink, quorum, &mut self.reading).await? {
            finish(leader, sink, restart, rows).await?;
        }
        Ok(())
    }

    /// The first steps, which need the new slot's snapshot. Gives `None` if it has found a cause to halt, or must begin
    /// again. If there are rows to read, the plan is stored.
    async fn begin<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        connection: &mut ConnectionOf<E>,
        tables: &[Table],
        rows: Rows,
        observed: &ObservedState,
        quorum: &mut Quorum,
    ) -> Result<Option<(Restart, Option<Survey>)>, Problem> {
        let Leader { pipeline, store, progress, .. } = leader;
        let (before, mut candidate) = (progress.get(), observed.candidate.clone());
        if rows == Rows::SinceCheckpoint {
            store.examine(&mut candidate, &before).await?;
        }
        // What a table lacks may still be in the old slot, so that is kept if the proof fails.
        let proves_first = before.task().is_none() && observed.resume_lsn(&before).is_some();
        let has_old_slot = observed.has_old_slot(&before);
        for table in candidate.fingerprint.tables.iter() {
            let joined =
                (!candidate.joined_with_rows(table).is_empty()).then_some(HaltCause::RowsJoined);
            let mut verdict = table_scans::judge(leader, table, joined, has_old_slot).await?;
            if let Some(proof) = before.proof(&leader.session.state, rows, table)
                && proves_first
                && verdict == Verdict::Read
            {
                let named = Table::named(table.id(), table.name.clone());
                let finding = table_scans::prove(leader, connection, &named, &proof).await?;
                verdict = table_scans::judge(leader, table, finding, has_old_slot).await?;
            }
            if verdict == Verdict::Halt {
                return Ok(None);
            }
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
        let Some((end, until)) = made else { return Ok(None) };
        let snapshot = HeldSnapshot { temporary };
        // A slot that is kept may hold events of that snapshot whose rows are gone.
        let checkpoint = kept.is_none().then(|| until.clone());
        let restart = Restart::new(kept.unwrap_or(end), checkpoint, &candidate, observed.timeline);
        if rows == Rows::None {
            history::withhold_streamed(leader, &until, true).await?;
        }
        if rows == Rows::None || (tables.is_empty() && !before.was_detached()) {
            return snapshot.end(connection).await.map(|()| Some((restart, None)));
        }

        self.reading.from = Some(0);
        let is_streamed =
            |table: &&Table| progress.read(|it| it.waiting_table(table.oid).is_none());
        let wanted = Vec::from_iter(tables.iter().filter(is_streamed).map(|table| (table, rows)));
        let surveyed =
            table_scans::survey(leader, connection, &candidate, &wanted, &until, &mut self.reading)
                .await?;
        self.reading.from = None;
        let Some((scans, mut survey)) = surveyed else {
            return snapshot.end(connection).await.map(|()| None);
        };
        if before.gap.is_some() && before.task().is_none() {
            // If a partition went before it was read, the next action is to halt.
            let now = store.read_candidate(&progress.get().oids()).await?.fingerprint;
            if progress.get().why_unsafe_to_recover(pipeline, &now).is_some() {
                return snapshot.end(connection).await.map(|()| None);
            }
        }
        let plan = RecoveryScan::new(scans, end, Some(restart.clone()));
        let unconfirmed = pipeline.has_messages().then_some(HaltCause::MessagesUnconfirmed);
        let doubt = survey
            .doubt
            .or(unconfirmed)
            .filter(|_| before.was_detached() && before.task().is_none());
        if before.was_detached() {
            progress.update(|checkpoints| checkpoints.set_finding(doubt));
        }
        progress.record(|checkpoints| checkpoints.set_scan(plan)).await?;
        if doubt.is_some() {
            return snapshot.end(connection).await.map(|()| None);
        }
        survey.keep_if_needed(snapshot, connection).await?;
        Ok(Some((restart, Some(survey))))
    }
}

/// A task cannot recover what was in a table that is gone, so that part of the gap stays open.
async fn keep_gap_of_tables_that_left<E: Environment>(
    leader: &Leader<'_, E>,
    observed: &ObservedState,
) -> Result<(), Problem> {
    let progress = leader.progress.get();
    let Some(gap) = progress
        .gap
        .as_ref()
        .filter(|_| progress.scan().is_none() && !observed.has_old_slot(&progress))
    else {
        return Ok(());
    };
    let left = progress
        .tables()
        .iter()
        .filter(|table| observed.candidate.fingerprint.successor(table).is_none());
    let left = Vec::from_iter(left.map(|table| (table.clone(), gap.cause.clone(), None)));
    match left.is_empty() || !leader.pipeline.has_table_list() {
        true => Ok(()),
        false => super::tables::set_aside(leader, left).await,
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
    let (had_gap, was_detached) =
        leader.progress.read(|progress| (progress.gap.is_some(), progress.was_detached()));
    leader.progress.record(|checkpoints| checkpoints.reset(restart)).await?;
    leader.relay.stats.lock().recoveries +=
        u64::from(had_gap && !was_detached && rows != Rows::None);
    leader.progress.request_heartbeat();
    if was_detached {
        leader.store.remove_proofs().await?;
    }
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
