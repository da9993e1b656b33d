//! What a verification says when it has ended.

use outbox_crds::{
    Pipeline,
    task::{Phase, Verify},
};
use outbox_model::verify::{Finding, Kind, Verification};

use crate::{status::events, tasks::Ending};

/// Of a longer id, a message shows only the start.
const ID_CHARACTERS: usize = 200;

/// A line for each kind of finding, with the first of them, and then the verdict.
pub(super) fn ending(
    pipeline: &Pipeline,
    task: i64,
    request: &Verify,
    progress: &Verification,
) -> Ending {
    let Verification { from, began_at, tally, left_out, .. } = progress;
    let mut lines = vec![format!("{}:", scope(request, progress))];
    let width =
        Kind::ALL.map(|kind| tally.count(kind).to_string().len()).into_iter().max().unwrap_or(1);
    for kind in Kind::ALL.into_iter().filter(|kind| request.id.is_none() || tally.count(*kind) > 0)
    {
        let (name, count) = (kind.to_string(), tally.count(kind));
        let first = tally.first(kind).map(describe).unwrap_or_default();
        let label = if count > 1 && !first.is_empty() { "first: " } else { "" };
        lines.push(format!("  {name:<10}  {count:>width$}  {label}{first}").trim_end().into());
    }
    if tally.kept > 0 && request.id.is_none() {
        let (schema, but) = (&pipeline.state_schema, format!(" but {}", tally.dropped));
        let but = if tally.dropped > 0 { &but } else { "" };
        lines.push(format!(
            "All findings{but}: SELECT * FROM {schema}.findings WHERE task = {task};"
        ));
    }
    let unsent = tally.to_repair.saturating_sub(tally.repaired);
    let is_unknown = request.id.is_some() && tally.is_empty();
    let retention = pipeline.spec.outbox.retention;
    let cutoff = retention.and_then(|retention| began_at.checked_sub(retention.get()).ok());
    let cutoff =
        cutoff.filter(|cutoff| Some(*cutoff) > *from && (request.id.is_none() || is_unknown));
    let advice = [
        (tally.repaired > 0).then(|| format!("Sent again: {}.", events(tally.repaired))),
        (unsent > 0).then(|| format!("Not sent, being bad events or gone: {unsent}.")),
        Some(if is_unknown {
            "No row of the range has that id.".into()
        } else {
            verdict(progress)
        }),
        (tally.lacking() > 0 && !request.repair)
            .then(|| "To send the missing ones again, add --repair.".into()),
        (tally.lacking() > unsent && request.repair)
            .then(|| "To send more of them, run this again.".into()),
        (*left_out > 0)
            .then(|| format!("Tables left out, because they were not streamed: {left_out}.")),
        cutoff
            .map(|cutoff| format!("Retention may have removed the rows from before {cutoff:.0}.")),
        pipeline.has_messages().then(|| "Logical messages cannot be verified.".into()),
    ];
    lines.push(Vec::from_iter(advice.into_iter().flatten()).join(" "));
    let has_failed = tally.standing() > 0 || unsent > 0 || is_unknown;
    Ending(if has_failed { Phase::Failed } else { Phase::Succeeded }, lines.join("\n"))
}

fn scope(request: &Verify, Verification { from, to, .. }: &Verification) -> String {
    let parts = [
        Some(request.id.as_ref().map_or("Events".into(), |id| format!("The event {}", quoted(id)))),
        request.table.as_ref().map(|table| format!("of {table}")),
        request.key.as_ref().map(|_| "with that key".into()),
        from.map(|from| format!("from {from:.0} to {to:.0}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" ")
}

fn quoted(id: &str) -> String {
    format!("{:?}", String::from_iter(id.chars().take(ID_CHARACTERS)))
}

pub(super) fn describe(finding: &Finding) -> String {
    let place = [
        finding.event_id.as_deref().map(|id| format!("id {}", quoted(id))),
        finding.topic.as_ref().map(|topic| format!("topic {topic}")),
        finding.kafka_partition.map(|partition| format!("partition {partition}")),
        finding.kafka_offset.map(|offset| format!("offset {offset}")),
    ];
    let place = Vec::from_iter(place.into_iter().flatten()).join(", ");
    match &finding.detail {
        Some(detail) if place.is_empty() => detail.clone(),
        Some(detail) => format!("{place}: {detail}"),
        None => place,
    }
}

/// One sentence, which claims no more than was seen.
pub(super) fn verdict(Verification { tally, left_out, .. }: &Verification) -> String {
    let faults = [
        (tally.lacking(), "lacks", ""),
        (tally.count(Kind::Altered), "has", " unlike the table's"),
        (tally.count(Kind::Phantom), "has", " that the database has lost"),
    ];
    let faults = faults.iter().filter(|(count, ..)| *count > 0);
    let faults = Vec::from_iter(
        faults.map(|(count, verb, rest)| format!("{verb} {}{rest}", events(*count))),
    );
    let unsent: u64 =
        [Kind::Parked, Kind::NotDue, Kind::Withheld].map(|kind| tally.count(kind)).iter().sum();
    match tally.unjudged() {
        _ if !faults.is_empty() => format!("Kafka {}.", faults.join(", and ")),
        0 if tally.is_empty() => "There was nothing to compare.".into(),
        0 if unsent > 0 || *left_out > 0 => {
            "Nothing is missing that the pipeline should have sent.".into()
        }
        0 if tally.count(Kind::Matched) + tally.repaired == 1 => "Kafka has this event.".into(),
        0 => "Kafka has all of these events.".into(),
        unjudged => format!("Nothing is known to be wrong, but {unjudged} could not be judged."),
    }
}
