//! Which table is the outbox, and what becomes of the rows that it already has.

use std::sync::LazyLock;

use outbox_crds::TableName;
use regex::Regex;

use super::{draft::Draft, patterns};

const LIST: &str = "table.include.list";
const HEARTBEAT: &str = "the heartbeat table";

static WRITTEN_TABLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?i)\b(?:insert\s+into|update(?:\s+only)?|delete\s+from|merge\s+into)\s+([\w."$]+)"#,
    )
    .expect("it is a constant")
});

static HELPER_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)heart_?beat|keep_?alive|[._](pulse|ping|signal(s|ing)?)$")
        .expect("it is a constant")
});

pub fn translate(draft: &mut Draft, chosen: Option<&str>, has_messages: bool) -> Option<TableName> {
    let list = draft.literal(LIST);
    let text = match (chosen, &list) {
        (Some(chosen), _) => Some(chosen.to_owned()),
        (None, Some(list)) => pick(draft, list, has_messages),
        (None, None) if has_messages => {
            let text =
                "unset, so only logical messages are published; name a table too with --table";
            draft.report.check(LIST, text);
            None
        }
        (None, None) => {
            draft.report.refuse(LIST, "it is unset; name the outbox with --table SCHEMA.TABLE");
            None
        }
    };
    let table = text.and_then(|text| match TableName::parse(&text) {
        Ok(table) => {
            draft.put("outbox.table", text);
            Some(table)
        }
        Err(why) => {
            draft.report.refuse(if chosen.is_some() { "--table" } else { LIST }, why);
            None
        }
    });
    // As Debezium names it, with no quotes.
    let name = table.as_ref().map(|t| format!("{}.{}", t.schema.as_str(), t.name.as_str()));
    if let (Some(name), Some(list)) = (&name, &list) {
        account_for_the_rest(draft, list, name);
    }
    if name.as_ref().is_some_and(|name| role(draft, name) == Some(HEARTBEAT)) {
        let text = "it writes to the outbox, and nothing will run it, so those events stop";
        draft.report.check("heartbeat.action.query", text);
    }
    filters(draft, name.as_deref());
    snapshot(draft, name.as_deref());
    table
}

fn pick(draft: &mut Draft, list: &str, has_messages: bool) -> Option<String> {
    let mut candidates = Vec::new();
    for pattern in patterns::split(list) {
        match patterns::names(&pattern) {
            Some(names) => candidates.extend(names),
            None if HELPER_NAME.is_match(&pattern) && !pattern.contains('|') => {}
            None => {
                let why = format!(
                    "{pattern} may match many tables; name the outbox with --table SCHEMA.TABLE"
                );
                draft.report.refuse(LIST, why);
                return None;
            }
        }
    }
    candidates.sort();
    candidates.dedup();
    let all = candidates.join(", ");
    let says_outbox = |name: &str| name.to_lowercase().contains("outbox");
    if has_messages
        && candidates.iter().all(|name| HELPER_NAME.is_match(name) && !says_outbox(name))
    {
        let text = "it has only heartbeat or signal tables, so only logical messages are \
                    published; name a table too with --table";
        draft.report.check(LIST, text);
        return None;
    }
    if candidates.len() > 1 {
        // A heartbeat may write to an outbox, so such a name is left out only on both signs.
        candidates.retain(|name| match (role(draft, name).is_some(), HELPER_NAME.is_match(name)) {
            (false, false) => true,
            (true, true) => false,
            _ => says_outbox(name),
        });
    }
    let Ok([name]) = <[String; 1]>::try_from(candidates) else {
        let why = format!(
            "a pipeline carries one table, and this has {all}; name it with --table. Each other \
             outbox needs a pipeline of its own: import it with --table, --name, \
             --set slot.name=NEW and --set publication.name=NEW, and have it Ready before the \
             connector stops, or its events in between may be lost"
        );
        draft.report.refuse(LIST, why);
        return None;
    };
    if name.chars().any(char::is_uppercase) {
        let text = format!(
            "Debezium ignores case and a pipeline does not; unless the table was created as {name} \
             in quotes, import again with --table {}",
            name.to_lowercase()
        );
        draft.report.check(LIST, text);
    }
    Some(name)
}

/// What another setting uses the table for.
fn role(draft: &Draft, name: &str) -> Option<&'static str> {
    let is_it = |other: &str| {
        let (name, other) = (name.to_lowercase(), other.replace('"', "").to_lowercase());
        name == other || name.ends_with(&format!(".{other}"))
    };
    let query = draft.get("heartbeat.action.query").unwrap_or_default();
    if WRITTEN_TABLE.captures_iter(&query).any(|found| is_it(&found[1])) {
        return Some(HEARTBEAT);
    }
    draft
        .list("signal.data.collection")
        .iter()
        .any(|table| is_it(table))
        .then_some("the signal table")
}

fn account_for_the_rest(draft: &mut Draft, list: &str, outbox: &str) {
    if patterns::selects(list, outbox) == Some(false) {
        draft.report.check(LIST, format!("it does not match {outbox}, which Debezium never sent"));
    }
    draft.translated(LIST, format!("outbox.table: {outbox}"));
    for pattern in patterns::split(list) {
        let Some(names) = patterns::names(&pattern) else {
            let text = format!(
                "whatever {pattern} matches, besides {outbox} and its partitions, is left out"
            );
            draft.report.check(LIST, text);
            continue;
        };
        for name in names.iter().filter(|name| !name.eq_ignore_ascii_case(outbox)) {
            let text = match role(draft, name) {
                Some(role) => format!("{name} is left out: it is {role}, and the relay needs none"),
                None if HELPER_NAME.is_match(name) => format!(
                    "{name} is left out: by its name it is a heartbeat or signal table, and the relay needs none"
                ),
                None => format!("{name} is left out, and its changes no longer reach Kafka"),
            };
            draft.report.check(LIST, text);
        }
    }
}

fn filters(draft: &mut Draft, outbox: Option<&str>) {
    let schema = outbox.and_then(|name| Some(name.split_once('.')?.0));
    for (key, name, includes) in [
        ("schema.include.list", schema, true),
        ("schema.exclude.list", schema, false),
        ("table.exclude.list", outbox, false),
    ] {
        if let (Some(list), Some(name)) = (draft.get(key), name)
            && patterns::selects(&list, name) == Some(!includes)
        {
            draft
                .report
                .refuse(key, format!("it keeps {name} out, which the pipeline would publish"));
        }
        draft.needless(key, "a pipeline carries only its own table");
    }
}

fn snapshot(draft: &mut Draft, outbox: Option<&str>) {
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
    let Some(outbox) = outbox else {
        return draft.needless(key, "there is no table");
    };
    let only = "snapshot.include.collection.list";
    if let Some(list) = draft.get(only) {
        publish &= patterns::selects(&list, outbox) != Some(false);
        draft.translated(only, "outbox.existingRows");
    }
    let overrides = "snapshot.select.statement.overrides";
    if publish
        && draft
            .list(overrides)
            .iter()
            .any(|name| name.replace('"', "").eq_ignore_ascii_case(outbox))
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
