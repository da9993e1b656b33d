//! Reads several tables in one snapshot, one after another, for a recovery or for tables that join.
//! What is wrong with one table holds up no other where that can be helped.

use outbox_crds::{Problem, Reason};
use outbox_model::{
    CheckpointCandidate, Fingerprint, GapCause, HaltCause, Proof, RecoveryScope, Rows, ScanColumns,
    Snapshot, Table, TablePrint, TableScan, Timeline,
};

use super::{
    Leader, attach,
    checkpoints::Checkpoints,
    new_slot::HeldSnapshot,
    scan::{self, Outcome, Pages},
    standby_watch::await_standbys,
    tables::{self, Stage},
};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    scan::Scan,
    standbys::Quorum,
};

/// What a try was doing, for when it fails.
#[derive(Default)]
pub(super) struct Reading {
    pub table: Option<u32>,
    /// How many rows had been sent before it began to read.
    pub from: Option<u64>,
}

/// What counting the rows leaves for sending them.
#[derive(Default)]
pub(super) struct Survey {
    /// That of the table which is to be read first, with its OID.
    first: Option<(u32, Scan)>,
    /// On attaching: why only a task may go on.
    pub doubt: Option<HaltCause>,
    needs_snapshot: bool,
    snapshot: Option<HeldSnapshot>,
}

impl Survey {
    pub async fn keep_if_needed(
        &mut self,
        snapshot: HeldSnapshot,
        connection: &mut impl ReplicationConnection,
    ) -> Result<(), Problem> {
        if !self.needs_snapshot {
            return snapshot.end(connection).await;
        }
        self.snapshot = Some(snapshot);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Read,
    /// The table waits, and the others go on.
    Waits,
    Halt,
}

/// The tables of the stored scan, or else those that are streamed `now`. Gives `None` if it has left out one that
/// cannot be read.
pub(super) async fn fit_tables<E: Environment>(
    leader: &Leader<'_, E>,
    now: &Fingerprint,
) -> Result<Option<Vec<Table>>, Problem> {
    let Leader { pipeline, store, progress, .. } = leader;
    let stored = progress.get();
    let prints = match stored.scan() {
        Some(scan) => Vec::from_iter(scan.tables.iter().map(|scan| &scan.table)),
        None => now.tables.iter().collect(),
    };
    let tables = store.read_tables(&Vec::from_iter(prints.iter().map(|print| print.id()))).await?;
    if let Some(name) = &pipeline.table {
        let table = tables.first().ok_or_else(|| Table::missing(name))?;
        outbox_records::resolve(&pipeline.spec.record, table)?;
        return ScanColumns::new(pipeline, table).map(|_| Some(tables));
    }
    let trouble = |print: &TablePrint| match tables::find(&tables, print.id()) {
        Some(table) => tables::require_fit(pipeline, table).err(),
        None => Some(Table::missing(&print.name)),
    };
    let unfit =
        Vec::from_iter(prints.into_iter().filter_map(|print| Some((print, trouble(print)?))));
    match unfit.first() {
        None => return Ok(Some(tables)),
        Some(_) if stored.is_joining() => {
            unfit.iter().for_each(|(print, _)| progress.update(|it| it.drop_from_scan(print.id())));
        }
        Some((_, problem))
            if unfit.len() == stored.tables().len() && problem.reason != Reason::TableMissing =>
        {
            return Err(problem.clone());
        }
        Some(_) => {
            let aside = |(print, problem): &(&TablePrint, Problem)| {
                ((*print).clone(), GapCause::PassedOver(problem.cause.clone()), None)
            };
            tables::set_aside(leader, unfit.iter().map(aside).collect()).await?;
        }
    }
    Ok(None)
}

/// Stores `finding` with a gap if it stands against reading `table`. A task goes on whatever is found.
pub(super) async fn judge<E: Environment>(
    leader: &Leader<'_, E>,
    table: &TablePrint,
    finding: Option<HaltCause>,
    has_old_slot: bool,
) -> Result<Verdict, Problem> {
    let progress = &leader.progress;
    match finding
        .filter(|finding| progress.read(|it| it.halts_for(leader.pipeline, table, *finding)))
    {
        None => Ok(Verdict::Read),
        Some(finding) if !has_old_slot && hold_back(leader, table, finding).await? => {
            Ok(Verdict::Waits)
        }
        Some(_) if progress.read(|progress| progress.gap.is_some()) => progress
            .record(|checkpoints| checkpoints.set_finding(finding))
            .await
            .map(|()| Verdict::Halt),
        Some(_) => {
            progress.open_gap(GapCause::RowsPrecedeFirstSlot, finding).await.map(|()| Verdict::Halt)
        }
    }
}

/// Has `table` wait for a task because of `finding`, unless the pipeline has no other table.
async fn hold_back<E: Environment>(
    leader: &Leader<'_, E>,
    table: &TablePrint,
    finding: HaltCause,
) -> Result<bool, Problem> {
    let (progress, oid) = (leader.progress.get(), table.id());
    if progress.waiting_table(oid).is_some() {
        tables::open_gap(leader, oid, GapCause::RowsPrecedeJoining, Some(finding));
        leader.progress.update(|checkpoints| checkpoints.drop_from_scan(oid));
        leader.waiting_room.set_stage(oid, Stage::Unseen);
        return Ok(true);
    }
    if progress.tables().len() < 2 {
        return Ok(false);
    }
    let cause = progress.gap.map_or(GapCause::RowsPrecedeFirstSlot, |gap| gap.cause);
    tables::set_aside(leader, vec![(table.clone(), cause, Some(finding))]).await.map(|()| true)
}

pub(super) async fn prove<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    table: &Table,
    proof: &Proof,
) -> Result<Option<HaltCause>, Problem> {
    scan::set_recovering(leader, || {
        format!("comparing {} with its journal", leader.pipeline.outbox())
    });
    Ok(connection.prove(table, proof).await?)
}

/// Proves and counts what is `wanted` of each table in the snapshot `until`, which is held. Gives `None` if the
/// pipeline is to halt.
pub(super) async fn survey<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    candidate: &CheckpointCandidate,
    wanted: &[(&Table, Rows)],
    until: &Snapshot,
    reading: &mut Reading,
) -> Result<Option<(Vec<TableScan>, Survey)>, Problem> {
    let (before, mut scans, mut survey) = (leader.progress.get(), Vec::new(), Survey::default());
    let changed = |what: &str| {
        Problem::new(Reason::DatabaseBusy, format!("the table was {what} just before it was read"))
    };
    for (table, rows) in wanted.iter().rev() {
        reading.table = Some(table.oid);
        let now = candidate.fingerprint.table(table.oid).ok_or_else(|| changed("replaced"))?;
        let (proof, mut finding) = (before.proof(&leader.session.state, *rows, now), None);
        if let Some(proof) = &proof {
            finding = prove(leader, connection, table, proof).await?;
            if connection.was_rewritten(now).await? {
                return Err(changed("rewritten"));
            }
        }
        match judge(leader, now, finding, false).await? {
            Verdict::Read => {}
            Verdict::Waits => continue,
            Verdict::Halt => return Ok(None),
        }
        let mut scope = RecoveryScope::new(
            &before,
            *rows,
            (candidate, now),
            proof.map(|_| finding),
            until.clone(),
        );
        if before.was_detached() {
            let (rows, doubt) = attach::compare(leader, connection, (table, now)).await?;
            // A confirmation must not stand in for a graver doubt about another table.
            let doubts = [survey.doubt, doubt].into_iter().flatten();
            survey.doubt = doubts.min_by_key(|doubt| *doubt == HaltCause::MessagesUnconfirmed);
            if scope.only.insert(rows).bounds.is_empty() {
                continue;
            }
        }
        survey.first = None;
        let scan = scan::survey(leader, connection, table, (&scope, now), None).await?;
        let waiting = before.waiting_table(table.oid);
        let too_few =
            waiting.is_some_and(|it| scan.found < it.passed).then_some(HaltCause::RowsTooFew);
        if judge(leader, now, too_few, false).await? != Verdict::Read {
            continue;
        }
        // With no journal, nothing says that the application leaves its rows alone. With a finding, it does not.
        let earlier_finding =
            waiting.map_or(&before.gap, |it| &it.gap).as_ref().and_then(|gap| gap.finding);
        let removes_rows =
            [finding, earlier_finding].into_iter().flatten().any(|it| !it.is_lack_of_proof());
        survey.needs_snapshot |= scan.found > 0 && (removes_rows || !now.has_journal());
        scans.push(TableScan { table: now.clone(), scope, total: scan.found });
        survey.first = Some((table.oid, scan));
    }
    reading.table = None;
    Ok(Some((scans, survey)))
}

/// The stored scan, from where it stands.
pub(super) struct Scans<'s, 'a, E: Environment> {
    pub leader: &'s Leader<'a, E>,
    pub connection: &'s mut ConnectionOf<E>,
    /// In order of OID.
    pub tables: &'s [Table],
    pub timeline: Timeline,
    pub survey: Survey,
}

impl<'a, E: Environment> Scans<'_, 'a, E> {
    /// Gives whether it has come to the end.
    pub async fn send(
        mut self,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
        reading: &mut Reading,
    ) -> Result<bool, Problem> {
        let has_ended = self.send_each(sink, quorum, reading).await?;
        reading.table = None;
        if let Some(snapshot) = self.survey.snapshot {
            snapshot.end(self.connection).await?;
        }
        Ok(has_ended)
    }

    async fn send_each(
        &mut self,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
        reading: &mut Reading,
    ) -> Result<bool, Problem> {
        let (leader, progress) = (self.leader, &self.leader.progress);
        let Some((end, done)) = progress.read(|it| it.scan().map(|scan| (scan.end, scan.done())))
        else {
            return Ok(false);
        };
        leader.tasks.set_recovered_events(done);
        await_standbys(leader, quorum, end).await?;
        reading.from = Some(done);
        let mut unstored_rows = 0;
        while let Some((plan, cursor)) = progress
            .read(|it| it.scan()?.tables.last().cloned().zip(Some(it.scan()?.cursor.clone())))
        {
            let oid = plan.table.id();
            reading.table = Some(oid);
            let table = leader
                .pipeline
                .table
                .as_ref()
                .and(self.tables.first())
                .or(tables::find(self.tables, oid));
            let pages = Pages {
                leader,
                connection: self.connection,
                table: table.ok_or_else(|| Table::missing(&plan.table.name))?,
                plan: &plan,
                end,
                timeline: self.timeline,
                scan: self
                    .survey
                    .first
                    .take()
                    .filter(|(surveyed, _)| *surveyed == oid)
                    .map(|(_, scan)| scan),
                snapshot: &mut self.survey.snapshot,
                cursor,
            };
            match pages.send(sink, &mut unstored_rows).await? {
                Outcome::Sent => progress.update(Checkpoints::end_table),
                Outcome::Lacks(_)
                    if hold_back(leader, &plan.table, HaltCause::RowsVanished).await? =>
                {
                    progress.update(|it| it.update_waiting(oid, |table| table.task = None));
                }
                Outcome::Lacks(_) => {
                    return progress.record(Checkpoints::miss_rows).await.map(|()| false);
                }
                // Only a new snapshot has the row as it is now, and a journal has its say on that.
                Outcome::BadRowMended if progress.read(|it| it.is_joining()) => {
                    progress.update(|it| it.drop_from_scan(oid))
                }
                Outcome::BadRowMended => {
                    return progress.record(Checkpoints::start_scan_over).await.map(|()| false);
                }
                Outcome::Interrupted => return Ok(false),
            }
            leader.clock.yield_now().await;
        }
        Ok(true)
    }
}
