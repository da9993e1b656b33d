//! The tables of `outbox.tables` that are not streamed, and their way to being so.
//!
//! ```text
//! listed ──▶ waiting ──▶ fit and published ──▶ its earlier writers have ended ──▶ its rows are sent ──▶ streamed
//!               ▲                                                                                         │
//!               └──────────────────────────── set aside, with a gap of its own ◀──────────────────────────┘
//! ```
//!
//! The pipeline's row has which tables wait, and what Kafka may lack of each. How far each has come is kept in memory,
//! so a new leader begins again.

mod fitness;
mod gaps;
mod judge;
mod waiting_room;

use std::{convert::Infallible, time::Duration};

use outbox_crds::{MAX_TABLES, Problem, TablePattern};
use outbox_model::{Gap, GapCause, ListedTable, Owed, Progress, TablePrint, WaitingTable};

pub(crate) use self::fitness::{find, require_fit};
pub(super) use self::{
    fitness::require_distinct_ids,
    gaps::{open_gap, set_aside},
    waiting_room::{Round, Stage, WaitingRoom},
};
use super::Leader;
use crate::ports::{Catalog, Clock, Environment};

const LOOK: Duration = Duration::from_secs(2);
/// While a table waits for writers or for the stream.
const LOOK_SOON: Duration = Duration::from_millis(500);
/// Tables that are held up are looked into no more often than this for each, unless one has changed.
const JUDGE_PER_TABLE: Duration = Duration::from_millis(20);
/// How long the stream waits at a table's first event for that table to join.
const FIRST_EVENT_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_EVENT_POLL: Duration = Duration::from_millis(50);

/// Fails only with the leader's session.
pub(super) async fn watch<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    if !leader.pipeline.has_table_list() {
        return std::future::pending().await;
    }
    loop {
        leader.clock.sleep(if leader.waiting_room.is_moving() { LOOK_SOON } else { LOOK }).await;
        look(leader).await?;
    }
}

/// Notes new tables, and takes each waiting one as far as it can go.
pub(super) async fn look<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    let Leader { pipeline, clock, store, progress, waiting_room, .. } = leader;
    if !pipeline.has_table_list() {
        return Ok(());
    }
    let mut last = waiting_room.last_look.lock().await;
    let listed = store.list_tables().await?;
    enlist(leader, &listed).await?;
    if !progress.read(Progress::is_whole) {
        return Ok(());
    }
    let tasks = gaps::tasks(leader).await?;
    let waiting = progress.read(|progress| waiting_room.update(progress.waiting()));
    let is_due = last.judges_at.is_none_or(|at| at <= clock.now()) || listed != last.listed;
    if waiting > 0 && (is_due || waiting_room.has_unseen() || !tasks.is_empty()) {
        judge::judge(leader, &tasks).await?;
        last.judges_at =
            Some(clock.now() + LOOK.max(JUDGE_PER_TABLE.saturating_mul(waiting as u32)));
    }
    last.listed = listed;
    judge::follow_writers(leader).await?;
    report(leader);
    Ok(())
}

pub(super) fn report<E: Environment>(leader: &Leader<'_, E>) {
    let Leader { progress, waiting_room, .. } = leader;
    progress
        .report_waiting_tables(progress.read(|progress| waiting_room.problems(progress.waiting())));
}

/// Gives a table whose first event the stream has come to a moment to get ready. An event that is passed over
/// is lost if the application deletes its row at once.
pub(super) async fn await_readiness<E: Environment>(
    leader: &Leader<'_, E>,
    oid: u32,
) -> Result<(), Problem> {
    let deadline = leader.clock.now() + FIRST_EVENT_PATIENCE;
    loop {
        leader.waiting_room.look_again(oid);
        look(leader).await?;
        if !leader.waiting_room.is_on_its_way(oid) || leader.clock.now() >= deadline {
            return Ok(());
        }
        leader.clock.sleep(FIRST_EVENT_POLL).await;
    }
}

async fn enlist<E: Environment>(
    leader: &Leader<'_, E>,
    listed: &[ListedTable],
) -> Result<(), Problem> {
    let Leader { pipeline, store, progress, .. } = leader;
    if progress.read(Progress::is_void) {
        let gap = Gap { id: progress.new_gap_id(), cause: GapCause::Detached, finding: None };
        progress.update(|checkpoints| checkpoints.find_by_name(listed, &gap));
    }
    let Some(stored) = progress.read(|progress| progress.fingerprint.clone()) else {
        return Ok(());
    };
    let room =
        MAX_TABLES.saturating_sub(listed.iter().filter(|table| stored.knows(table.oid)).count());
    let new = Vec::from_iter(listed.iter().filter(|table| !stored.knows(table.oid)).take(room));
    let is_edited = stored.table_list != pipeline.table_list();
    if new.is_empty() && !is_edited {
        return Ok(());
    }
    let earlier = if is_edited { TablePattern::parse_all(&stored.table_list) } else { Vec::new() };
    let oids = Vec::from_iter(
        new.iter().map(|table| table.oid).filter(|_| is_edited && pipeline.spec.outbox.create),
    );
    let candidate = store.read_candidate(&oids).await?;
    let waiting = |ListedTable { oid, name, .. }: &ListedTable| {
        let is_ours = candidate.sighting(*oid).is_some_and(|seen| seen.is_born_published);
        let has_come_to_match = !is_edited
            || earlier.iter().any(|it| it.matches(name.schema.as_str(), name.name.as_str()));
        let owed = if has_come_to_match || is_ours { Owed::everything() } else { Owed::Existing };
        WaitingTable::new(TablePrint::named(*oid, name.clone()), owed)
    };
    let tables = new.into_iter().map(waiting).collect();
    progress.update(|checkpoints| checkpoints.enlist(pipeline.table_list(), tables));
    progress.request_heartbeat();
    Ok(())
}
