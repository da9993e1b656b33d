//! Sends the rows of one table in a recovery, and stores the cursor so that no more than a page is repeated.

use std::{collections::HashSet, time::Duration};

use outbox_crds::{Problem, Reason};
use outbox_model::{
    Cursor, Lsn, RecoveryScan, RecoveryScope, Selection, SentLsn, Snapshot, Table, TablePrint,
    TableScan, Timeline,
};
use outbox_wire::Error;
use tokio::sync::Notify;

use super::{Leader, dead_letters, new_slot::HeldSnapshot};
use crate::{
    backoff::{self, Backoff},
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment},
    scan::{self, Page, PageSender, Scan},
    status::events,
    stream::SentRows,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Status says nothing of tables that join in less time than this.
const QUIET_JOINING: Duration = Duration::from_secs(3);
const LOCK_PAUSE: Duration = Duration::from_secs(1);

/// Lists the rows of `scope` that follow `cursor`.
pub(super) async fn survey<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    table: &Table,
    (scope, catalog): (&RecoveryScope, &TablePrint),
    cursor: Option<&Cursor>,
) -> Result<Scan, Error> {
    let mut scan = loop {
        match Scan::open(
            connection,
            table,
            Selection::Recovery(scope, catalog),
            cursor,
            E::SCAN_SIZES,
        )
        .await
        {
            Ok(scan) => break scan,
            Err(error) => give_way(leader, error).await?,
        }
    };
    let mut reports_at = leader.clock.now();
    loop {
        if leader.clock.now() >= reports_at {
            report(leader, &format!("{} found so far", events(scan.given() + scan.found)));
            reports_at = leader.clock.now() + REPORT_INTERVAL;
        }
        match scan.survey(connection).await {
            Ok(true) => leader.clock.yield_now().await,
            Ok(false) => return Ok(scan),
            Err(error) => give_way(leader, error).await?,
        }
    }
}

/// Waits out another session's lock, and fails with any other error.
async fn give_way<E: Environment>(leader: &Leader<'_, E>, error: Error) -> Result<(), Error> {
    let error = error.during("could not read the table");
    // A table that joins can try again later, unless it would have to send rows again.
    let has_begun =
        leader.progress.read(|progress| progress.scan().is_some_and(|scan| scan.cursor.is_some()));
    if !scan::met_lock(&error) || (leader.waiting_room.joining_since.get().is_some() && !has_begun)
    {
        return Err(error);
    }
    leader.set_stopped(error.problem);
    leader.clock.sleep(LOCK_PAUSE).await;
    Ok(())
}

pub(super) fn set_recovering<E: Environment>(
    leader: &Leader<'_, E>,
    cause: impl FnOnce() -> String,
) {
    let since = leader.waiting_room.joining_since.get();
    let is_quiet = since.is_some_and(|since| leader.clock.now() - since < QUIET_JOINING);
    if !is_quiet || !leader.relay.status.is_flowing() {
        leader.set_stopped(Problem::new(Reason::Recovering, cause()));
    }
}

fn report<E: Environment>(leader: &Leader<'_, E>, how_far: &str) {
    let what = leader.progress.read(|progress| match &progress.gap {
        Some(gap) => format!("the table for what was missed because {}", gap.cause),
        None if progress.started => "the tables that join, while the others wait".into(),
        None => "the table for its existing rows".into(),
    });
    set_recovering(leader, || format!("reading {what}; {how_far}"));
}

pub(super) enum Outcome {
    /// Kafka has every row that is not parked.
    Sent,
    /// So many rows were removed or changed before their turn.
    Lacks(u64),
    /// The scan stood at a bad event, and someone has changed or removed that row alone.
    BadRowMended,
    /// It is to go on from the stored cursor.
    Interrupted,
}

/// The table's side of the scan.
pub(super) struct Pages<'s, 'a, E: Environment> {
    pub leader: &'s Leader<'a, E>,
    pub connection: &'s mut ConnectionOf<E>,
    pub table: &'s Table,
    pub plan: &'s TableScan,
    /// Every row's commit precedes this.
    pub end: Lsn,
    pub timeline: Timeline,
    /// The survey that was made in the scan's own snapshot, and that snapshot while it is held.
    pub scan: Option<Scan>,
    pub snapshot: &'s mut Option<HeldSnapshot>,
    /// That of the last page read.
    pub cursor: Option<Cursor>,
}

enum Next {
    Page(Page),
    End(Outcome),
}

impl<'a, E: Environment> Pages<'_, 'a, E> {
    /// Trouble with Kafka is waited out here, with the page in hand, so that it costs the database nothing.
    /// `unstored_rows` were sent since the cursor was last stored.
    pub async fn send(
        mut self,
        sink: &mut KafkaSink<'a, E>,
        unstored_rows: &mut usize,
    ) -> Result<Outcome, Problem> {
        let (leader, plan) = (self.leader, self.plan);
        let (oid, stored) = (self.table.oid, leader.progress.get());
        let resend = stored.may_repeat(oid).then_some("recovery");
        // What the checkpoint sees, the stream will not bring.
        let streamed_before = Snapshot::before(stored.snapshot.as_ref().map_or(1, |it| it.xmin));
        let room = if stored.is_joining() { leader.waiting_room.room_for_ids() } else { 0 };
        let is_last = stored.scan().is_some_and(|scan| scan.tables.len() == 1);
        let mut ids = HashSet::new();
        let mut sender = PageSender::new(leader.pipeline, self.table, resend)?;
        let mut reports_at = leader.clock.now();
        sink.parts().0.rewind();
        if self.snapshot.is_none() {
            self.await_visibility().await?;
        }
        let mut next = self.read().await?;
        loop {
            let page = match next {
                Next::Page(page) => page,
                Next::End(outcome) => {
                    let snapshot = plan.scope.until.clone();
                    leader.waiting_room.note_sent(oid, SentRows { snapshot, end: self.end, ids });
                    return Ok(outcome);
                }
            };
            let now = leader.clock.now();
            if now >= reports_at || leader.relay.status.reason() != Reason::Recovering {
                reports_at = now + REPORT_INTERVAL;
                let (done, total) = leader
                    .progress
                    .read(|it| it.scan().map_or((0, 0), |it| (it.done(), it.total())));
                report(leader, &how_far(done, total, sink.dispatcher().is_throttled(now)));
            }
            let sent_lsn = SentLsn { timeline: self.timeline.id, commit: self.end.before() };
            leader.relay.sent_lsn.update(|known| known.max(Some(sent_lsn)));

            // Small tables share one write of the pipeline's row.
            if *unstored_rows > 0 && *unstored_rows + page.rows.len() > E::SCAN_SIZES.page_rows {
                leader.progress.store().await?;
                *unstored_rows = 0;
            }
            *unstored_rows = if is_last { 0 } else { *unstored_rows + page.rows.len() };
            let has_ended = Notify::new();
            let send = async {
                let outcome = deliver(leader, &mut sender, sink, &page, is_last).await;
                has_ended.notify_one();
                outcome
            };
            // Neither side cuts the other short, so a page that is half sent gets finished.
            let (read, delivered) = tokio::join!(biased; self.read_ahead(&has_ended), send);
            let (mut bad_row, mut backoff) = (delivered?, Backoff::default());
            next = read?;
            while let Some(index) = bad_row {
                // It takes a person, who may well mend the row. A snapshot would not show that.
                self.let_go().await?;
                backoff.wait(leader.clock, backoff::longest_pause(Reason::BadEvent)).await;
                if !scan::is_unchanged(self.connection, page.versions[index]).await? {
                    return self.after_bad_row_changed().await;
                }
                bad_row = deliver(leader, &mut sender, sink, &page, is_last).await?;
            }
            let recent = page
                .rows
                .iter()
                .zip(&page.versions)
                .filter(|(_, (_, xmin))| !streamed_before.sees_short(*xmin));
            let recent = recent.take(room.saturating_sub(ids.len()));
            ids.extend(recent.filter_map(|(row, _)| sender.mapper.id(row.body())));
        }
    }

    async fn after_bad_row_changed(&mut self) -> Result<Outcome, Problem> {
        self.scan = None;
        self.cursor = self.leader.progress.read(|progress| progress.scan()?.cursor.clone());
        Ok(match self.read().await? {
            Next::End(Outcome::Lacks(1)) => Outcome::BadRowMended,
            Next::End(lacks @ Outcome::Lacks(_)) => lacks,
            _ => Outcome::Interrupted,
        })
    }

    /// Reads the next page while the one before it is sent.
    async fn read_ahead(&mut self, sending_has_ended: &Notify) -> Result<Next, Problem> {
        let (clock, next) = (self.leader.clock, self.read().await?);
        if self.snapshot.is_some() {
            tokio::select! {
                biased;
                () = sending_has_ended.notified() => {}
                () = clock.sleep(E::SCAN_SIZES.longest_held_pause) => self.let_go().await?,
            }
        }
        Ok(next)
    }

    async fn read(&mut self) -> Result<Next, Problem> {
        loop {
            match self.try_to_read().await {
                Ok(next) => return Ok(next),
                // A snapshot sees nothing of a table that was rewritten after it.
                Err(error) if scan::is_table_changed(&error) && self.scan.take().is_some() => {
                    self.let_go().await?;
                }
                Err(error) => give_way(self.leader, error).await?,
            }
        }
    }

    async fn try_to_read(&mut self) -> Result<Next, Error> {
        let TableScan { table, scope, total } = self.plan;
        let scan = match &mut self.scan {
            Some(scan) => scan,
            none => {
                let rows = (scope, table);
                let scan =
                    survey(self.leader, self.connection, self.table, rows, self.cursor.as_ref())
                        .await?;
                if let lacking @ 1.. = total.saturating_sub(scan.given() + scan.found) {
                    return Ok(Next::End(Outcome::Lacks(lacking)));
                }
                none.insert(scan)
            }
        };
        Ok(match scan.next_page(self.connection, self.leader.clock.now()).await? {
            None => Next::End(Outcome::Sent),
            Some(page) if page.missing > 0 => Next::End(Outcome::Lacks(page.missing)),
            Some(page) => {
                self.cursor = Some(page.end.clone());
                Next::Page(page)
            }
        })
    }

    async fn let_go(&mut self) -> Result<(), Problem> {
        let Some(snapshot) = self.snapshot.take() else { return Ok(()) };
        snapshot.end(self.connection).await?;
        self.await_visibility().await
    }

    /// A slot's snapshot has the commits that wait for a synchronous standby, and no other snapshot does.
    async fn await_visibility(&self) -> Result<(), Problem> {
        let Leader { clock, store, .. } = *self.leader;
        let (since, mut backoff) = (clock.now(), Backoff::default());
        while !store.read_candidate(&[]).await?.snapshot.covers(&self.plan.scope.until) {
            if clock.now() - since > REPORT_INTERVAL {
                let cause = "the table is read once the commits that wait for a synchronous standby are visible";
                self.leader.set_stopped(Problem::new(Reason::WaitingForStandby, cause));
            }
            backoff.wait(clock, REPORT_INTERVAL).await;
        }
        Ok(())
    }
}

fn how_far(done: u64, total: u64, is_throttled: bool) -> String {
    let pace = if is_throttled { ", as fast as Kafka takes them, which is throttled" } else { "" };
    format!("{done} of {} sent{pace}", events(total.max(done)))
}

/// Waits, however long, until each row is acknowledged or parked, and moves or `stores` the cursor. Or it gives the index of a bad
/// event that cannot be parked, once Kafka has all before that.
async fn deliver<'a, E: Environment>(
    leader: &Leader<'a, E>,
    sender: &mut PageSender,
    sink: &mut KafkaSink<'a, E>,
    page: &Page,
    stores: bool,
) -> Result<Option<usize>, Problem> {
    let mut backoff = Backoff::default();
    loop {
        let problem = match sender.send(sink, leader.clock, &page.rows).await {
            Ok(None) => break,
            Ok(Some(letter)) => {
                let Err(problem) = dead_letters::park(leader, letter, None).await else {
                    sender.pass();
                    backoff = Backoff::default();
                    continue;
                };
                let index = sender.try_again();
                let Err(failure) = sink.drain().await else {
                    leader.set_stopped(problem);
                    return Ok(Some(index));
                };
                failure
            }
            Err(problem) => problem,
        };
        let longest = backoff::longest_pause(problem.reason);
        leader.set_stopped(problem);
        backoff.wait(leader.clock, longest).await;
    }
    let progress = &leader.progress;
    progress.update(|checkpoints| checkpoints.move_cursor(page.end.clone()));
    leader.tasks.set_recovered_events(progress.read(|it| it.scan().map_or(0, RecoveryScan::done)));
    if stores {
        progress.store().await?;
    }
    Ok(None)
}
