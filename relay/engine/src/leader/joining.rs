//! Sends the rows that waiting tables owe, between two streams. Then those tables are streamed.
//!
//! The stream has passed over their events so far, and the next is sure to have all only from a later position on.
//! So the rows are read in a snapshot that sees every commit before both.

use std::{rc::Rc, time::Duration};

use outbox_crds::{Problem, Reason};
use outbox_model::{
    CheckpointCandidate, Fingerprint, HaltCause, Joined, Lsn, Progress, RecoveryScan, Rows, Table,
    Timeline,
};

use super::{
    Leader,
    checkpoints::Checkpoints,
    new_slot::HeldSnapshot,
    table_scans::{self, Reading, Scans, Survey, Verdict},
    tables::{self, Round, Stage},
};
use crate::{
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    standbys::Quorum,
    tasks::verify::history,
};

/// How long the other tables wait for a table's writers. It doubles each time that this was too short.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 5;
const WRITERS_POLL: Duration = Duration::from_millis(20);

/// A table, and the position from which a stream has all of its events.
type Ready = (Rc<Round>, Lsn);

/// Goes on with the stored scan, if there is one.
pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    timeline: Timeline,
    quorum: &mut Quorum,
    reading: &mut Reading,
) -> Result<(), Problem> {
    let Leader { relay, session, progress, waiting_room, .. } = leader;
    let mut survey = Survey::default();
    if !progress.read(Progress::is_joining) {
        let _turn = waiting_room.last_look.lock().await;
        let begun = begin(leader, connection, reading).await;
        waiting_room.note_readiness();
        match begun? {
            Some(surveyed) => survey = surveyed,
            None => return Ok(()),
        }
    }
    let tables = loop {
        if let Some(tables) = table_scans::fit_tables(leader, &Fingerprint::default()).await? {
            break tables;
        }
    };
    // The stream's own producer keeps its place in the stream, and so repeats nothing afterwards.
    let mut sink = relay.sink(&session.secrets)?;
    if (Scans { leader, connection, tables: &tables, timeline, survey })
        .send(&mut sink, quorum, reading)
        .await?
    {
        progress.update(Checkpoints::end_joining);
        end(leader).await?;
    }
    Ok(())
}

async fn end<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    tables::report(leader);
    leader.progress.store().await?;
    leader.progress.request_heartbeat();
    leader.relay.environment.request_maintenance();
    Ok(())
}

/// Takes the `problem` that has ended a try. If it is that of `table`, the others go on without that.
pub(super) fn blame<E: Environment>(
    leader: &Leader<'_, E>,
    table: Option<u32>,
    problem: Problem,
) -> Result<(), Problem> {
    let is_of_all = matches!(
        problem.reason,
        Reason::DatabaseUnreachable | Reason::DatabaseReadOnly | Reason::LeaseLost
    );
    let Some(oid) = table.filter(|_| !is_of_all) else { return Err(problem) };
    tracing::warn!(reason = %problem.reason, "a table could not join: {}", problem.cause);
    leader.progress.update(|checkpoints| checkpoints.drop_from_scan(oid));
    leader.waiting_room.fail(oid, Stage::Held(problem), leader.clock.now());
    leader.waiting_room.note_readiness();
    Ok(())
}

/// Admits the tables that have no rows to send. If others have, it stores their scan, and gives its survey.
async fn begin<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    reading: &mut Reading,
) -> Result<Option<Survey>, Problem> {
    let Leader { pipeline, store, progress, waiting_room, .. } = leader;
    let ready = await_writers(leader).await?;
    let oids = Vec::from_iter(ready.iter().map(|(round, _)| round.table.id()));
    let mut candidate = store.read_candidate(&oids).await?;
    let before = progress.get();
    let tables = store.read_tables(&oids).await?;
    let (mut wanted, mut joining) = (Vec::new(), Vec::new());
    for (round, position) in &ready {
        let oid = round.table.id();
        let rows = before.waiting_table(oid).and_then(|table| table.rows(pipeline).ok());
        match tables::find(&tables, oid).zip(rows).filter(|_| is_unchanged(round, &candidate)) {
            Some((table, rows)) => {
                joining.push((&round.table, *position, rows != Rows::None));
                wanted.extend((rows != Rows::None).then_some((table, rows)));
            }
            None => waiting_room.set_stage(oid, Stage::Unseen),
        }
    }
    if joining.is_empty() {
        return Ok(None);
    }
    examine(leader, &mut candidate, &mut wanted, reading).await?;

    let (end_of_rows, until) = connection.hold_snapshot().await?;
    let snapshot = HeldSnapshot { temporary: None };
    let surveyed =
        table_scans::survey(leader, connection, &candidate, &wanted, &until, reading).await?;
    let (mut scans, mut survey) = surveyed.unwrap_or_default();
    // A partition may have gone before it was read.
    let now = store
        .read_candidate(&Vec::from_iter(
            before.waiting().iter().filter(|it| it.gap.is_some()).map(|it| it.oid()),
        ))
        .await?;
    let after = progress.get();
    let is_halted = |oid: u32| {
        after
            .waiting_table(oid)
            .is_none_or(|table| table.halt_cause(pipeline, now.fingerprint.table(oid)).is_some())
    };
    scans.retain(|scan| scan.total > 0 && !is_halted(scan.table.id()));
    for (table, at, owes_rows) in joining {
        let print =
            table.with_joined(Some(Joined { at, rows_until: owes_rows.then_some(end_of_rows) }));
        waiting_room.set_stage(print.id(), Stage::Unseen);
        match scans.iter_mut().find(|scan| scan.table.id() == print.id()) {
            Some(scan) => scan.table = print,
            None if is_halted(print.id()) => {}
            None => {
                let waiting = before.waiting_table(print.id());
                if let Some(table) = waiting.filter(|table| table.rows(pipeline) == Ok(Rows::None))
                {
                    history::withhold_waiting(leader, table, &until).await?;
                }
                progress.update(|checkpoints| checkpoints.admit(print));
            }
        }
    }
    if scans.is_empty() {
        snapshot.end(connection).await?;
        return end(leader).await.map(|()| None);
    }
    progress.record(|it| it.begin_joining(RecoveryScan::new(scans, end_of_rows, None))).await?;
    survey.keep_if_needed(snapshot, connection).await?;
    Ok(Some(survey))
}

fn is_unchanged(round: &Round, now: &CheckpointCandidate) -> bool {
    let oid = round.table.id();
    now.fingerprint.publication == round.publication
        && now.fingerprint.table(oid) == Some(&round.table)
        && now.sighting(oid).is_some_and(|seen| seen.is_published && !seen.in_flux)
}

/// Finds the leaves that came with rows since a table's own checkpoint. Only a person can say whether to send those.
async fn examine<E: Environment>(
    leader: &Leader<'_, E>,
    candidate: &mut CheckpointCandidate,
    wanted: &mut Vec<(&Table, Rows)>,
    reading: &mut Reading,
) -> Result<(), Problem> {
    let stored = leader.progress.get();
    for (table, _) in wanted.clone().into_iter().filter(|(_, rows)| *rows == Rows::SinceCheckpoint)
    {
        reading.table = Some(table.oid);
        let Some(mut alone) = candidate.of_table(table.oid) else { continue };
        leader.store.examine(&mut alone, &stored).await?;
        candidate.unstreamed.extend(alone.unstreamed.iter().cloned());
        for now in alone.fingerprint.tables.iter() {
            let finding =
                (!alone.joined_with_rows(now).is_empty()).then_some(HaltCause::RowsJoined);
            if table_scans::judge(leader, now, finding, false).await? != Verdict::Read {
                wanted.retain(|(other, _)| other.oid != table.oid);
            }
        }
    }
    reading.table = None;
    Ok(())
}

/// Gives the ready tables of which every commit so far is visible. A writer that is open may have committed, and wait
/// for a synchronous standby, so all are waited for.
async fn await_writers<E: Environment>(leader: &Leader<'_, E>) -> Result<Vec<Ready>, Problem> {
    let Leader { clock, store, waiting_room, .. } = leader;
    let ready = |(_, stage)| {
        if let Stage::Ready(round, at) = stage { Some(((round, at), None)) } else { None }
    };
    let mut pending: Vec<(Ready, Option<Vec<u32>>)> =
        waiting_room.stages().into_iter().filter_map(ready).collect();
    let (began, mut visible) = (clock.now(), Vec::new());
    while !pending.is_empty() {
        let relations =
            Vec::from_iter(pending.iter().flat_map(|((round, _), _)| round.table.family()));
        let open = store.open_writers(&relations).await?;
        for ((round, position), known) in std::mem::take(&mut pending) {
            let (oid, writers) = (round.table.id(), open.of(&round.table, known.as_deref()));
            let patience = FIRST_PATIENCE * (1 << waiting_room.failures(oid).min(MOST_DOUBLINGS));
            if writers.is_empty() {
                visible.push((round, position));
            } else if clock.now() - began >= patience {
                waiting_room.fail(oid, Stage::Writers(round, Some(writers)), clock.now());
            } else {
                pending.push(((round, position), Some(writers)));
            }
        }
        if !pending.is_empty() {
            clock.sleep(WRITERS_POLL).await;
        }
    }
    Ok(visible)
}
