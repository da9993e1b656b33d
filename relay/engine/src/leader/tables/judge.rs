//! Finds what each waiting table waits for.

use outbox_crds::{Problem, Reason};
use outbox_model::{
    CheckpointCandidate, GapCause, HaltCause, Owed, Rows, Table, TablePrint, Task, WaitingTable,
};

use super::{
    Round, Stage,
    fitness::{IdCounters, find, require_fit},
    gaps,
};
use crate::{
    leader::{Leader, next_action},
    ports::{Catalog, Clock, Environment},
};

/// `tasks` are those for the gaps of tables.
pub(super) async fn judge<E: Environment>(
    leader: &Leader<'_, E>,
    tasks: &[Task],
) -> Result<(), Problem> {
    let Leader { pipeline, clock, store, progress, waiting_room, .. } = leader;
    let oids =
        progress.read(|progress| Vec::from_iter(progress.waiting().iter().map(WaitingTable::oid)));
    let candidate = store.read_candidate(&oids).await?;
    let tables = store.read_tables(&oids).await?;
    for task in tasks {
        gaps::take_up(leader, task, &candidate.fingerprint).await?;
    }
    let streamed = match IdCounters::new(pipeline, tables.iter()).is_empty() {
        true => Vec::new(),
        false => store.read_tables(&progress.get().oids()).await?,
    };
    let present = tables.iter().filter(|table| candidate.sighting(table.oid).is_some());
    // One odd table among those that wait holds up none that agrees with the streamed ones.
    let counters = match IdCounters::new(pipeline, streamed.iter()) {
        counters if counters.is_empty() => {
            IdCounters::new(pipeline, present.filter(|it| require_fit(pipeline, it).is_ok()))
        }
        counters => counters,
    };
    for oid in oids {
        let outcome = match candidate.fingerprint.table(oid).zip(find(&tables, oid)) {
            Some((now, table)) => {
                hindrance(leader, &candidate, (now, table), &counters).await?.ok_or(now)
            }
            None => match gone(leader, oid) {
                Some(problem) => Ok(problem),
                None => continue,
            },
        };
        match outcome {
            Ok(problem) => waiting_room.set_stage(oid, Stage::Held(problem)),
            Err(now) => {
                let round =
                    Round { table: now.clone(), publication: candidate.fingerprint.publication };
                waiting_room.begin_round(oid, round, clock.now());
            }
        }
    }
    Ok(())
}

/// What keeps a table from joining, other than its writers.
async fn hindrance<E: Environment>(
    leader: &Leader<'_, E>,
    candidate: &CheckpointCandidate,
    (now, table): (&TablePrint, &Table),
    counters: &IdCounters<'_>,
) -> Result<Option<Problem>, Problem> {
    let Leader { pipeline, store, progress, .. } = leader;
    let Some(waiting) = progress.read(|progress| progress.waiting_table(table.oid).cloned()) else {
        return Ok(None);
    };
    if waiting.print.name != table.name {
        progress.update(|it| {
            it.update_waiting(table.oid, |waiting| waiting.print.name = table.name.clone())
        });
    }
    if let Err(problem) = require_fit(pipeline, table) {
        if waiting.passed > 0 {
            gaps::open_gap(leader, table.oid, GapCause::PassedOver(problem.cause.clone()), None);
        }
        return Ok(Some(problem));
    }
    if let Some(why) = waiting.halt_cause(pipeline, Some(now)) {
        return Ok(halted(leader, &waiting, why));
    }
    if let Err(question) = waiting.rows(pipeline) {
        match store.has_rows(&table.name).await {
            Ok(false) => progress.update(|it| {
                it.update_waiting(table.oid, |waiting| {
                    waiting.owed = Owed::All(candidate.snapshot.clone())
                })
            }),
            Ok(true) => return Ok(Some(question)),
            Err(error) if error.problem.reason == Reason::DatabaseUnreachable => {
                return Err(error.into());
            }
            Err(error) => return Ok(Some(error.problem)),
        }
    }
    if let Err(problem) = counters.require_distinct(pipeline, table) {
        return Ok(Some(problem));
    }
    let is_published =
        candidate.sighting(table.oid).is_some_and(|seen| seen.is_published && !seen.in_flux);
    if is_published && !candidate.in_flux {
        return Ok(None);
    }
    if !matches!(leader.waiting_room.stage(table.oid), Stage::Held(it) if it.reason == Reason::TableJoining)
    {
        leader.relay.environment.request_maintenance();
    }
    let cause = format!("it waits to be in the publication {}", pipeline.publication);
    Ok(Some(Problem::new(Reason::TableJoining, cause)))
}

fn halted<E: Environment>(
    leader: &Leader<'_, E>,
    table: &WaitingTable,
    why: HaltCause,
) -> Option<Problem> {
    let (name, command) = (table.print.name.to_string(), &leader.relay.identity.task_command);
    Some(next_action::halted_at(
        &name,
        why != HaltCause::TableLeft,
        table.gap.as_ref()?,
        why,
        command,
    ))
}

/// A table that has left is forgotten, unless Kafka may lack events of it and nobody has accepted that.
fn gone<E: Environment>(leader: &Leader<'_, E>, oid: u32) -> Option<Problem> {
    let Leader { pipeline, progress, .. } = leader;
    let read = || progress.read(|progress| progress.waiting_table(oid).cloned());
    let table = read()?;
    let is_unwanted = table.rows(pipeline) == Ok(Rows::None) && table.task.is_some();
    if is_unwanted || (table.gap.is_none() && table.passed == 0) {
        progress.update(|checkpoints| checkpoints.forget_waiting(oid));
        progress.request_heartbeat();
        return None;
    }
    gaps::open_gap(leader, oid, GapCause::RowsPrecedeJoining, None);
    if table.task.is_some() {
        progress.update(|checkpoints| checkpoints.update_waiting(oid, |table| table.task = None));
    }
    halted(leader, &read()?, HaltCause::TableLeft)
}

/// `ADD TABLE` does not wait for open writers, and no stream is sure to have their rows.
pub(super) async fn follow_writers<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    let Leader { store, progress, waiting_room, .. } = leader;
    let awaiting = |(oid, stage)| {
        if let Stage::Writers(round, known) = stage { Some((oid, round, known)) } else { None }
    };
    let tables = Vec::from_iter(waiting_room.stages().into_iter().filter_map(awaiting));
    if !tables.is_empty() {
        let relations =
            Vec::from_iter(tables.iter().flat_map(|(_, round, _)| round.table.family()));
        let open = store.open_writers(&relations).await?;
        for (oid, round, known) in tables {
            let stage = match open.of(&round.table, known.as_deref()) {
                writers if writers.is_empty() => Stage::Behind(round, open.lsn),
                writers => Stage::Writers(round, Some(writers)),
            };
            waiting_room.set_stage(oid, stage);
        }
        // The write gives the stream something to pass.
        if waiting_room.stages().iter().any(|(_, stage)| matches!(stage, Stage::Behind(..))) {
            progress.request_heartbeat();
        }
    }
    for (oid, stage) in waiting_room.stages() {
        let Stage::Behind(round, position) = stage else { continue };
        // After a gap, the stream may still hold the events that were the cause.
        let has_gap = progress.read(|it| it.waiting_table(oid).is_some_and(|it| it.gap.is_some()));
        if !has_gap || progress.read(|progress| progress.delivered >= Some(position)) {
            waiting_room.set_stage(oid, Stage::Ready(round, position));
        }
    }
    waiting_room.note_readiness();
    Ok(())
}
