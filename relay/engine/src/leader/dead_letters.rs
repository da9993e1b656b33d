//! Parks a bad event, or says why the pipeline halts at it.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use outbox_crds::{
    Problem, Reason,
    spec::OnBadEvent,
    task::{PARK_ONE, Phase},
};
use outbox_model::{DeadLetter, DeadLetterBody, DeadLetterUsage, Lsn, Parking, SourceOffset};

use super::Leader;
use crate::ports::{Catalog, Clock, DeadLetterStore, Environment, TaskStore};

/// How often the dead letters are counted anew while events are parked. Others may remove some.
const RECOUNT: Duration = Duration::from_secs(1);

/// What the dead letters take up, and when that was counted.
#[derive(Default)]
pub(super) struct Room(Cell<Option<(DeadLetterUsage, Instant)>>);

/// The same as [`park`] for a row of the listed table `oid`, which may have another name by now.
pub(super) async fn park_streamed<E: Environment>(
    leader: &Leader<'_, E>,
    mut letter: DeadLetter,
    oid: Option<u32>,
    source: Option<SourceOffset>,
) -> Result<(), Problem> {
    if let (Some(oid), DeadLetterBody::Oversize(..)) = (oid, &letter.body) {
        letter.table = leader.store.read_tables(&[oid]).await?.pop().map(|table| table.name);
    }
    park(leader, letter, source).await
}

/// Fails unless the event is in the table of dead letters, so that its source may go past it.
/// `source` is the transaction of a streamed event.
pub(super) async fn park<E: Environment>(
    leader: &Leader<'_, E>,
    letter: DeadLetter,
    source: Option<SourceOffset>,
) -> Result<(), Problem> {
    let Leader { relay, pipeline, store, .. } = *leader;
    let problem = Problem::new(Reason::BadEvent, &letter.reason);
    let is_oversize = matches!(letter.body, DeadLetterBody::Oversize(..));
    // A message past the size limit, which no setting would park.
    let is_rowless =
        matches!(&letter.body, DeadLetterBody::Oversize(values, _) if values.is_empty());
    let mut task = None;
    if pipeline.spec.delivery.on_bad_event == OnBadEvent::Halt && !is_rowless {
        let name = letter.name();
        task = store.task_to_park(&name).await?;
        if task.is_none() {
            return Err(halted(problem, is_oversize, name, &relay.identity.task_command));
        }
    }
    if let Some(source) = source.filter(|_| is_oversize)
        && store.is_commit_hidden(source.xid).await?
    {
        let cause = format!("{}; its row shows once a synchronous standby has it", problem.cause);
        return Err(Problem::new(Reason::WaitingForStandby, cause));
    }
    let known = leader.dead_letters.0.get().filter(|(_, at)| leader.clock.now() - *at < RECOUNT);
    let (mut usage, counted_at) = match known {
        Some(known) => known,
        None => (store.dead_letter_usage().await?, leader.clock.now()),
    };
    let parked = store.park(letter, usage.is_below_cap()).await;
    let parked =
        parked.map_err(|error| error.during(format!("{}, and cannot be parked", problem.cause)))?;
    if parked == Parking::NoRow {
        let remedy = source.map_or("Shrink or delete the row.".into(), |source| {
            format!(
                "To give up the rest of its transaction, which opens a gap, run SELECT pg_replication_slot_advance('{}', '{}').",
                pipeline.slot.as_str(),
                Lsn(source.commit.0 + 1)
            )
        });
        return Err(problem.with_remedy(format!("It has no single row to be parked by. {remedy}")));
    }
    if parked == Parking::Full {
        let DeadLetterUsage { count, bytes } = usage;
        let cause = format!(
            "{}, and {count} dead letters of {} MiB leave no room for it",
            problem.cause,
            bytes >> 20
        );
        return Err(Problem::new(Reason::DeadLettersFull, cause));
    }
    if let Parking::Parked(bytes) = parked {
        (usage.count, usage.bytes) = (usage.count + 1, usage.bytes + bytes);
        relay.stats.lock().dead_letters += 1;
    }
    leader.dead_letters.0.set(Some((usage, counted_at)));
    if let Some(task) = task {
        store.update_task(task, Phase::Succeeded, None, "The event is parked.").await?;
    }
    let news = Problem::new(Reason::DeadLettered, problem.cause);
    tracing::warn!(reason = %news.reason, "{}", news.message());
    if known.is_none() {
        relay.environment.request_maintenance();
    }
    Ok(())
}

/// `command` is how to run a task for this pipeline, up to its action.
fn halted(mut problem: Problem, is_oversize: bool, name: String, command: &str) -> Problem {
    let general = match is_oversize {
        true => "Set delivery.onBadEvent: DeadLetter to park it and go on.",
        false => problem.reason.remedy(),
    };
    let remedy = format!("{general} {PARK_ONE} {command} park-event --id {name}");
    problem.event = Some(name);
    problem.with_remedy(remedy)
}
