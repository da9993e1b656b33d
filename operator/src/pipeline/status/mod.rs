//! From what a reconcile found to the pipeline's status, and the Events that its changes call for. No I/O.

mod lag;
mod observed;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use outbox_crds::{
    OutboxPipeline, Problem, Reason,
    status::{Condition, ConditionStatus, ConditionType, Fork, PipelineStatus},
};
use outbox_model::ClosedGap;

pub use self::observed::Observed;
use crate::{conditions, events::Notice};

/// The conditions that only the database can answer.
const HEALTH: [ConditionType; 6] = [
    ConditionType::WalHealthy,
    ConditionType::FailoverSafe,
    ConditionType::PartitionsReady,
    ConditionType::TablesReady,
    ConditionType::Verified,
    ConditionType::TopicsIntact,
];

pub fn conclude(
    resource: &OutboxPipeline,
    observed: &Observed,
    now: Timestamp,
) -> (PipelineStatus, Vec<Notice>) {
    let before = resource.status.clone().unwrap_or_default();
    let mut status = before.clone();
    let mut conditions = observed.conditions();
    if let Some(pipeline) = &observed.pipeline {
        status.slot = Some(pipeline.slot.as_str().into());
        status.publication = Some(pipeline.publication.as_str().into());
        let foreseen = pipeline.on_gap(pipeline.spec.outbox.create);
        status.on_gap =
            Some(observed.observation.as_ref().map_or(foreseen, |observation| observation.on_gap));
    }
    let row = observed.row();
    status.leader = row.filter(|_| observed.report.is_some()).and_then(|row| row.holder.clone());
    status.last_fork = row.and_then(|row| row.fork.clone()).or(status.last_fork);
    let since = row.and_then(|row| lag::undelivered_since(row, before.undelivered_since()));
    status.undelivered_since = since.map(|since| since.to_string());
    let closed = row.map_or(&[][..], |row| row.progress.closed_gaps());
    status.last_gap = closed.last().map(|closed| closed.gap.status()).or(status.last_gap);
    status.bad_event =
        observed.report.as_ref().and_then(|report| report.activity.detail.event.clone());
    match &observed.observation {
        Ok(observation) => {
            status.record = observation.record.clone();
            status.recovery_order = observation.recovery_order.clone();
            status.gap = row.and_then(|row| row.progress.first_gap());
            status.tables = observation.tables.clone();
            status.dead_letters = row.map(|row| row.dead_letters).filter(|count| *count > 0);
            status.recent_dead_letters = observation.letters.clone();
            let is_lost =
                observation.conditions.iter().any(|condition| condition.reason == Reason::SlotLost);
            let slot = observation.stats.slot.filter(|_| !is_lost);
            status.wal = slot.map(|slot| lag::wal(slot, before.wal));
            conditions.extend(observation.conditions.iter().cloned());
            observed.add_commands_for_tables(&mut status.tables);
        }
        Err(Problem { reason: Reason::Detaching | Reason::Detached, .. }) => status.wal = None,
        Err(problem) => {
            status.wal = None;
            let known =
                |kind: &ConditionType| conditions::find(&before.conditions, *kind).is_some();
            let unknown = |kind| Condition::new(kind, ConditionStatus::Unknown, problem);
            conditions.extend(HEALTH.into_iter().filter(known).map(unknown));
        }
    }
    status.observed_generation = resource.metadata.generation.unwrap_or_default();
    status.conditions =
        conditions::stamp(&conditions, &before.conditions, status.observed_generation, now);
    let is_untold =
        |closed: &&ClosedGap| before.last_gap.as_ref().is_none_or(|told| told.id != closed.gap.id);
    let untold = closed.iter().rev().take_while(is_untold).count();
    let closings = closed[closed.len() - untold..].iter().map(|closed| closed.problem().into());
    let notices = closings.chain(notices(&before, &status, &conditions)).collect();
    (status, notices)
}

pub fn is_ready(status: &PipelineStatus) -> bool {
    conditions::find(&status.conditions, ConditionType::Ready)
        .is_some_and(|ready| ready.status == "True")
}

fn notices(
    before: &PipelineStatus,
    after: &PipelineStatus,
    conditions: &[Condition],
) -> Vec<Notice> {
    let warns_of_tokens =
        |condition: &Condition| condition.kind == ConditionType::IdentityReady && is_ready(after);
    let is_news = |condition: &&Condition| {
        let earlier = conditions::find(&before.conditions, condition.kind);
        // The other conditions, and these two cases, only echo what `Ready` says.
        (condition.kind == ConditionType::Ready
            || HEALTH.contains(&condition.kind)
            || warns_of_tokens(condition))
            && condition.status != ConditionStatus::Unknown
            && condition.reason != Reason::NoSlot
            && earlier.is_none_or(|earlier| earlier.reason != condition.reason.to_string())
    };
    // A second replica may add that events were sent further. It is the same fork.
    let place = |status: &PipelineStatus| status.last_fork.clone().map(|f| (f.timeline, f.from));
    let fork = after.last_fork.iter().filter(|_| place(before) != place(after));
    let changes = conditions.iter().filter(is_news).map(Notice::from);
    let parked = after.dead_letters.filter(|_| after.dead_letters > before.dead_letters);
    let parked = parked.map(|count| {
        Problem::new(
            Reason::DeadLettered,
            format!("the number of dead letters has risen to {count}"),
        )
    });
    changes.chain(fork.map(Fork::problem).chain(parked).map(Notice::from)).collect()
}
