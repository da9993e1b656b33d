//! `PartitionsReady`. No count or present time enters its message, so that changes only when the table does.

use outbox_crds::{
    Problem, Reason,
    status::{Condition, ConditionType},
};

use super::{Observed, plan::DueWork};
use crate::calendar::{Calendar, Range, merged};

/// Tells of every finding, under the reason and remedy of the gravest.
pub(super) fn judge(observed: &Observed, plan: &DueWork) -> Option<Condition> {
    let mut findings = Vec::from_iter(observed.policy.refusal.clone());
    if let Some(calendar) = observed.policy.calendar {
        findings.extend(partitions(observed, calendar, &plan.missing));
    }
    if let Some(default) = observed.default().filter(|_| observed.has_default_rows) {
        let cause = format!("the default partition {} holds stray rows", default.relation.name);
        findings.push(Problem::new(Reason::StrayRows, cause));
    }
    if observed.policy.retention.is_some() {
        findings.extend(retention(observed, plan));
    }
    findings.dedup();
    findings.sort_by_key(|finding| (finding.reason.is_good(), finding.reason == Reason::StrayRows));
    let causes: Vec<&str> = findings.iter().map(|finding| finding.cause.as_str()).collect();
    let mut gravest = findings.first()?.clone();
    gravest.cause = causes.join("; ");
    Some(Condition::of(ConditionType::PartitionsReady, &gravest))
}

fn partitions(observed: &Observed, calendar: Calendar, missing: &[Range]) -> Vec<Problem> {
    let trouble = observed.notes.attach_trouble.clone().filter(|_| !missing.is_empty());
    let overdue = |hole: &Range| trouble.is_some() || !calendar.is_fresh(*hole);
    let holes: Vec<Range> = merged(missing).into_iter().filter(overdue).collect();
    // With no trouble on record, it is the default partition's rows that occupy a range.
    let reason = if observed.has_default_rows && trouble.is_none() {
        Reason::StrayRows
    } else {
        Reason::PartitionsBehind
    };
    let holes = holes.iter().take(3).map(|Range { from, to }| {
        Problem::new(reason, format!("there is no partition from {from} to {to}"))
    });
    let end = calendar.periods().last().map_or(observed.now, |period| period.to);
    let last =
        merged(&observed.ranges()).into_iter().rfind(|run| run.from < end && run.to > observed.now);
    let reach = last
        .map(|run| Problem::new(Reason::PartitionsAhead, format!("partitions reach {}", run.to)));
    trouble.into_iter().chain(holes).chain(reach).collect()
}

fn retention(observed: &Observed, plan: &DueWork) -> Vec<Problem> {
    let Observed { notes, readers, .. } = observed;
    let horizon = readers.horizon();
    let awaited =
        notes.awaited.filter(|awaited| horizon.as_ref().is_ok_and(|horizon| awaited >= horizon));
    // Every pipeline begins without a checkpoint, which is no news while nothing can have expired.
    let may_have_expired = observed.partitioning.key.is_none()
        || observed.has_default_rows
        || observed.ranges().iter().any(|range| range.to <= plan.cutoff);
    let troubles = [
        horizon.err().filter(|_| may_have_expired || !readers.foreign_publications.is_empty()),
        notes.sweep_trouble.clone().filter(|_| plan.sweep.is_some()),
        notes.drop_trouble.clone().filter(|_| !plan.drops.is_empty()),
        awaited.map(|awaited| readers.awaiting(awaited)),
    ];
    let mut findings: Vec<Problem> = troubles.into_iter().flatten().collect();
    if findings.is_empty() {
        findings.push(Problem::new(Reason::RetentionCurrent, "rows are removed as they expire"));
    }
    findings.extend(plan.left_alone.first().map(|oldest| {
        let cause = format!(
            "expired partitions that are not one day or hour in UTC are left alone, such as {}",
            oldest.name
        );
        Problem::new(Reason::RetentionCurrent, cause)
    }));
    findings
}
