//! What becomes of the rows that the outboxes already have.

use super::{draft::Draft, table::Outbox};

pub fn translate(draft: &mut Draft, outboxes: &[Outbox]) {
    let key = "snapshot.mode";
    let mut publish = match draft.word(key).as_deref() {
        None | Some("initial" | "when_needed" | "exported") => true,
        Some("no_data" | "never") => false,
        Some("always") => {
            let text = "existing rows are published only with a first slot, not at every start";
            draft.report.check(key, text);
            true
        }
        Some("configuration_based")
            if draft.is_true("snapshot.mode.configuration.based.start.stream") =>
        {
            let data = "snapshot.mode.configuration.based.snapshot.data";
            let publish = draft.is_true(data);
            draft.translated(data, "outbox.existingRows");
            publish
        }
        Some(other) => {
            let why = format!(
                "a pipeline always streams, and has nothing like {other}; set initial or no_data"
            );
            return draft.report.refuse(key, why);
        }
    };
    if outboxes.is_empty() {
        return draft.needless(key, "there is no table");
    }
    let only = "snapshot.include.collection.list";
    if let Some(list) = draft.get(only) {
        publish &= outboxes.iter().any(|outbox| outbox.is_in(&list) != Some(false));
        if publish && outboxes.iter().any(|outbox| outbox.is_in(&list) != Some(true)) {
            draft
                .report
                .check(only, "outbox.existingRows holds for every table, and not only for these");
        }
        draft.translated(only, "outbox.existingRows");
    }
    let overrides = "snapshot.select.statement.overrides";
    if publish
        && draft
            .list(overrides)
            .iter()
            .any(|name| outboxes.iter().any(|outbox| outbox.covers(&name.replace('"', ""))))
    {
        let why = "existing rows are published all or not at all. An adopted slot publishes none, \
                   so --set snapshot.mode=no_data will do";
        draft.report.refuse(overrides, why);
    }
    let choice = if publish { "Publish" } else { "Skip" };
    draft.put("outbox.existingRows", choice);
    draft.translated(
        key,
        format!("outbox.existingRows: {choice}, which counts only if the slot is not there"),
    );
}
