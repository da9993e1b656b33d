//! From what a pass found to the pipeline's status, and the Events that its changes call for. No I/O.

mod findings;
mod lag;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use outbox_crds::{
    OutboxPipeline, Problem, Reason,
    status::{Fork, Kind, PipelineStatus, Truth, Verdict},
};

pub use self::findings::Findings;
use crate::{conditions, events::Notice};

/// The conditions that only the database can answer.
const HEALTH: [Kind; 3] = [Kind::WalHealthy, Kind::FailoverSafe, Kind::PartitionsReady];

pub fn conclude(
    resource: &OutboxPipeline,
    findings: &Findings,
    now: Timestamp,
) -> (PipelineStatus, Vec<Notice>) {
    let before = resource.status.clone().unwrap_or_default();
    let mut status = before.clone();
    let mut verdicts = findings.verdicts();
    if let Some(pipeline) = &findings.pipeline {
        status.slot = Some(pipeline.slot.as_str().into());
        status.publication = Some(pipeline.publication.as_str().into());
        let foreseen = pipeline.on_gap(pipeline.spec.outbox.create);
        status.on_gap = Some(findings.survey.as_ref().map_or(foreseen, |survey| survey.on_gap));
    }
    let row = findings.row();
    status.leader = row.filter(|_| findings.report.is_some()).and_then(|row| row.holder.clone());
    status.last_fork = row.and_then(|row| row.fork.clone()).or(status.last_fork);
    let since = row.and_then(|row| lag::undelivered_since(row, before.undelivered_since()));
    status.undelivered_since = since.map(|since| since.to_string());
    match &findings.survey {
        Ok(survey) => {
            status.record = survey.record.clone();
            status.recovery_order = survey.recovery_order.clone();
            status.gap = row.and_then(|row| Some(row.progress.gap.as_ref()?.status()));
            status.dead_letters = row.map(|row| row.dead_letters).filter(|count| *count > 0);
            status.recent_dead_letters = survey.letters.clone();
            let is_lost = survey.verdicts.iter().any(|verdict| verdict.reason == Reason::SlotLost);
            let slot = survey.figures.slot.filter(|_| !is_lost);
            status.wal = slot.map(|slot| lag::wal(slot, before.wal));
            verdicts.extend(survey.verdicts.iter().cloned());
        }
        Err(problem) => {
            status.wal = None;
            let known = |kind: &Kind| conditions::find(&before.conditions, *kind).is_some();
            let unknown = |kind| Verdict::new(kind, Truth::Unknown, problem);
            verdicts.extend(HEALTH.into_iter().filter(known).map(unknown));
        }
    }
    status.observed_generation = resource.metadata.generation.unwrap_or_default();
    status.conditions =
        conditions::stamp(&verdicts, &before.conditions, status.observed_generation, now);
    let notices = notices(&before, &status, &verdicts);
    (status, notices)
}

pub fn is_ready(status: &PipelineStatus) -> bool {
    conditions::find(&status.conditions, Kind::Ready).is_some_and(|ready| ready.status == "True")
}

fn notices(before: &PipelineStatus, after: &PipelineStatus, verdicts: &[Verdict]) -> Vec<Notice> {
    let is_news = |verdict: &&Verdict| {
        let earlier = conditions::find(&before.conditions, verdict.kind);
        // The other conditions, and these two cases, only echo what `Ready` says.
        (verdict.kind == Kind::Ready || HEALTH.contains(&verdict.kind))
            && verdict.status != Truth::Unknown
            && verdict.reason != Reason::NoSlot
            && earlier.is_none_or(|earlier| earlier.reason != verdict.reason.to_string())
    };
    // A second replica may add that events were sent further. It is the same fork.
    let place = |status: &PipelineStatus| status.last_fork.clone().map(|f| (f.timeline, f.from));
    let fork = after.last_fork.iter().filter(|_| place(before) != place(after));
    let changes = verdicts.iter().filter(is_news).map(Notice::from);
    let parked = after.dead_letters.filter(|_| after.dead_letters > before.dead_letters);
    let parked = parked.map(|count| {
        Problem::new(
            Reason::DeadLettered,
            format!("the number of dead letters has risen to {count}"),
        )
    });
    changes.chain(fork.map(Fork::problem).chain(parked).map(Notice::from)).collect()
}
