//! Which tables are outboxes.

use std::sync::LazyLock;

use outbox_crds::TablePattern;
use regex::Regex;
use serde_json::json;

use super::{
    draft::Draft,
    patterns::{self, Spelled},
    snapshot,
};

const LIST: &str = "table.include.list";
const SCHEMAS: &str = "schema.include.list";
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

/// An outbox, or a pattern of them.
pub struct Outbox {
    /// As Debezium names it, with no quotes.
    pub name: String,
    pub pattern: TablePattern,
}

impl Outbox {
    fn parse(text: &str) -> Result<Self, String> {
        let pattern = TablePattern::parse(text)?;
        Ok(Self {
            name: pattern.exact().map_or_else(|| text.replace('"', ""), |name| name.path()),
            pattern,
        })
    }

    /// Whether a pattern of `list` matches it. `None` if that depends on which tables there are.
    pub fn is_in(&self, list: &str) -> Option<bool> {
        is_selected(list, &self.name, self.pattern.exact().is_some())
    }

    fn schema_is_in(&self, list: &str) -> Option<bool> {
        is_selected(list, self.name.split_once('.')?.0, self.pattern.schema.exact().is_some())
    }

    /// Whether it stands for the table that Debezium calls `name`.
    pub fn covers(&self, name: &str) -> bool {
        let pattern = outbox_crds::Pattern::new(&self.name.to_lowercase());
        pattern.matches(name.to_lowercase().as_bytes())
    }
}

fn is_selected(list: &str, name: &str, is_exact: bool) -> Option<bool> {
    match is_exact {
        true => patterns::selects(list, name),
        false => patterns::spell_all(list)?
            .names
            .iter()
            .any(|it| it == name || it == "*")
            .then_some(true),
    }
}

pub fn translate(draft: &mut Draft, chosen: &[String], has_messages: bool) -> Vec<Outbox> {
    let list = draft.literal(LIST);
    let texts = match (chosen, &list) {
        ([_, ..], _) => chosen.to_vec(),
        ([], Some(list)) => pick(draft, list, has_messages),
        ([], None) if has_messages => {
            let text =
                "unset, so only logical messages are published; name a table too with --table";
            draft.report.check(LIST, text);
            Vec::new()
        }
        ([], None) => {
            draft.report.refuse(LIST, "it is unset; name the outbox with --table SCHEMA.TABLE");
            Vec::new()
        }
    };
    let outboxes: Result<Vec<_>, _> = texts.iter().map(|text| Outbox::parse(text)).collect();
    let outboxes = outboxes.unwrap_or_else(|why| {
        draft.report.refuse(if chosen.is_empty() { LIST } else { "--table" }, why);
        Vec::new()
    });
    let (field, value) = match (&outboxes[..], &texts[..]) {
        ([outbox], [text]) if outbox.pattern.exact().is_some() => ("outbox.table", json!(text)),
        _ => ("outbox.tables", json!(texts)),
    };
    if !outboxes.is_empty() {
        draft.put(field, value);
        if let Some(list) = &list {
            let names = Vec::from_iter(outboxes.iter().map(|outbox| outbox.name.as_str()));
            draft.translated(LIST, format!("{field}: {}", names.join(", ")));
            account_for_the_rest(draft, list, &outboxes, !chosen.is_empty());
        }
    }
    if outboxes.iter().any(|outbox| role(draft, &outbox.name) == Some(HEARTBEAT)) {
        let text = "it writes to the outbox, and nothing will run it, so those events stop";
        draft.report.check("heartbeat.action.query", text);
    }
    filters(draft, &outboxes);
    snapshot::translate(draft, &outboxes);
    outboxes
}

fn pick(draft: &mut Draft, list: &str, has_messages: bool) -> Vec<String> {
    let schemas = draft.get(SCHEMAS).and_then(|list| patterns::spell_all(&list));
    let mut candidates = Vec::new();
    for pattern in patterns::split(list) {
        let Some(Spelled { names, is_wider }) = patterns::spell(&pattern) else {
            let why = format!(
                "{pattern} cannot be written with *; name the outboxes with --table SCHEMA.TABLE"
            );
            draft.report.refuse(LIST, why);
            return Vec::new();
        };
        let names = names.iter().flat_map(|name| with_schema(name));
        let names =
            Vec::from_iter(names.flat_map(|name| match (name.strip_prefix("*."), &schemas) {
                (Some(table), Some(schemas)) => {
                    schemas.names.iter().map(|schema| format!("{schema}.{table}")).collect()
                }
                _ => vec![name],
            }));
        if is_wider || schemas.as_ref().is_some_and(|schemas| schemas.is_wider) {
            let text = format!(
                "{pattern} becomes {}, in which * stands for any text. Whatever else that matches is published too; \
                 to name fewer tables, import again with --table",
                names.join(", ")
            );
            draft.report.check(LIST, text);
        }
        candidates.extend(names);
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
        return Vec::new();
    }
    if candidates.len() > 1 {
        // A heartbeat may write to an outbox, so such a name is left out only on both signs.
        candidates.retain(|name| match (role(draft, name).is_some(), HELPER_NAME.is_match(name)) {
            (false, false) => true,
            (true, true) => false,
            _ => says_outbox(name),
        });
    }
    if candidates.is_empty() {
        draft
            .report
            .refuse(LIST, format!("none of {all} is plainly an outbox; name it with --table"));
    }
    for name in candidates.iter().filter(|name| name.chars().any(char::is_uppercase)) {
        let text = format!(
            "Debezium ignores case and a pipeline does not; unless the table was created as {name} \
             in quotes, import again with --table {}",
            name.to_lowercase()
        );
        draft.report.check(LIST, text);
    }
    candidates
}

/// In Debezium a star may span the dot between schema and table, and in a pipeline it may not.
fn with_schema(name: &str) -> Vec<String> {
    if name.contains('.') || !name.contains('*') {
        return vec![name.into()];
    }
    name.match_indices('*').map(|(at, _)| format!("{}*.{}", &name[..at], &name[at..])).collect()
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

fn account_for_the_rest(draft: &mut Draft, list: &str, outboxes: &[Outbox], were_chosen: bool) {
    for Outbox { name, .. } in outboxes.iter().filter(|outbox| outbox.is_in(list) == Some(false)) {
        draft.report.check(LIST, format!("it does not match {name}, which Debezium never sent"));
    }
    for pattern in patterns::split(list) {
        let names =
            patterns::spell(&pattern).map_or(vec![pattern.clone()], |spelled| spelled.names);
        for name in names.iter().filter(|name| !outboxes.iter().any(|outbox| outbox.covers(name))) {
            let text = match role(draft, name) {
                Some(role) => format!("{name} is left out: it is {role}, and the relay needs none"),
                None if HELPER_NAME.is_match(name) => format!(
                    "{name} is left out: by its name it is a heartbeat or signal table, and the relay needs none"
                ),
                None if !name.contains('*') => {
                    format!("{name} is left out, and its changes no longer reach Kafka")
                }
                None if were_chosen => {
                    format!("whatever {pattern} matches and --table does not is left out")
                }
                None => continue,
            };
            draft.report.check(LIST, text);
        }
    }
}

fn filters(draft: &mut Draft, outboxes: &[Outbox]) {
    type IsIn = fn(&Outbox, &str) -> Option<bool>;
    let filters: [(_, IsIn, _); 3] = [
        (SCHEMAS, Outbox::schema_is_in, true),
        ("schema.exclude.list", Outbox::schema_is_in, false),
        ("table.exclude.list", Outbox::is_in, false),
    ];
    for (key, is_in, includes) in filters {
        let list = draft.get(key);
        let why = outboxes.iter().find_map(|outbox| match (is_in(outbox, list.as_ref()?), &outbox.name) {
            (Some(is_in), name) if is_in != includes => Some(format!("it keeps {name} out, which the pipeline would publish")),
            (None, name) if outbox.pattern.exact().is_none() => Some(format!(
                "it may keep out some of {name}, and a pipeline publishes all that match; name the outboxes with --table"
            )),
            _ => None,
        });
        if let Some(why) = why {
            draft.report.refuse(key, why);
        }
        draft.needless(key, "a pipeline carries only its own tables");
    }
}
