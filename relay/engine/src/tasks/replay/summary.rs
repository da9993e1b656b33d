//! What a replay says when it has been through its range.

use std::ops::Range;

use jiff::Timestamp;
use outbox_crds::{Pipeline, task::Phase};
use outbox_model::ReplayProgress;

use crate::{status::events, tasks::Ending};

pub(super) fn ending(
    pipeline: &Pipeline,
    Range { start: from, end: to }: Range<Timestamp>,
    sent: u64,
    progress: &ReplayProgress,
    left_out: usize,
    now: Timestamp,
) -> Ending {
    let ReplayProgress { found, oldest, bad, last_bad, .. } = progress;
    let retention = pipeline.spec.outbox.retention;
    let cutoff = retention.and_then(|retention| now.checked_sub(retention.get()).ok());
    let gone = found.saturating_sub(sent + bad);
    let tables = if pipeline.has_table_list() { "tables" } else { "table" };
    let sentences = [
        Some(match oldest {
            Some(oldest) => {
                let found = events(*found);
                format!("From {from} to {to} the {tables} had {found}, the oldest of {oldest}.")
            }
            None => format!("From {from} to {to} the {tables} had no such event."),
        }),
        cutoff.filter(|cutoff| *cutoff > from).map(|cutoff| {
            format!("Retention may have removed the events from before {cutoff:.0}.")
        }),
        (gone > 0).then(|| format!("Removed or changed before being sent: {gone}.")),
        pipeline.has_messages().then(|| "Logical messages cannot be replayed.".into()),
        (left_out > 0)
            .then(|| format!("Tables left out, because they were not streamed: {left_out}.")),
        (*bad > 0).then(|| format!("Passed over as bad: {bad}. The last: {last_bad}.")),
    ];
    let phase = if *bad > 0 { Phase::Failed } else { Phase::Succeeded };
    Ending(phase, Vec::from_iter(sentences.into_iter().flatten()).join(" "))
}
