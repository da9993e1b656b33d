//! `record.debezium` and `outbox.messagePrefix`. The rules for the first are [`Mapping`]'s alone.

use outbox_crds::{Problem, TableName};
use serde_json::json;

use super::{
    draft::{Draft, Settings},
    patterns,
};
use crate::mapping::{Mapping, is_mapping_key};

const PREFIXES: &str = "message.prefix.include.list";
/// For a connector that takes logical messages of any prefix.
const USUAL_PREFIX: &str = "outbox";

/// `None` if a refusal leaves the mapping unknown.
pub fn translate(draft: &mut Draft) -> Option<Mapping> {
    let mut given = Settings::new();
    for key in draft.open("").into_iter().filter(|key| is_mapping_key(key)) {
        // To a transform, an empty option is not its default.
        let value = draft.get(&key).or_else(|| key.starts_with("transforms.").then(String::new));
        given.extend(value.map(|value| (key, value)));
    }
    let Some(mapping) = parse(draft, &mut given) else {
        // There is nothing to say of these until the refusal is dealt with.
        draft.settings.retain(|key, _| !given.contains_key(key));
        return None;
    };
    for inert in &mapping.inert {
        given.remove(&inert.key);
        draft.needless(&inert.key, inert.why);
    }
    for key in given.keys() {
        draft.literal(key);
        draft.translated(key, "record.debezium");
    }
    draft.put("record.debezium", json!(given));
    Some(mapping)
}

fn parse(draft: &mut Draft, given: &mut Settings) -> Option<Mapping> {
    let converters = ["key.converter", "value.converter"];
    let missing = Vec::from_iter(converters.into_iter().filter(|key| !given.contains_key(*key)));
    for key in &missing {
        let why = format!(
            "the worker's decides the bytes; give --worker FILE, or --set {key}=CLASS and its options"
        );
        draft.report.refuse(key, why);
    }
    if !missing.is_empty() {
        return None;
    }
    loop {
        let key = match Mapping::parse(given) {
            Ok(mapping) => return Some(mapping),
            Err(problem) => refuse(draft, &problem),
        };
        // Without one of these, others would be refused that are not at fault.
        let is_structural = key.starts_with("transforms")
            || key.starts_with("predicates")
            || key.contains(".converter");
        if is_structural || given.remove(&key).is_none() {
            return None;
        }
    }
}

/// Reports a problem of the mapping under the property that it names, and gives that property.
fn refuse(draft: &mut Draft, problem: &Problem) -> String {
    let message = problem.message();
    let named =
        message.strip_prefix("spec.record.debezium: ").and_then(|rest| rest.split_once(": "));
    let (key, why) = named.unwrap_or(("record.debezium", &message));
    draft.report.refuse(key, why);
    key.into()
}

pub fn require_routed(draft: &mut Draft, mapping: &Mapping, table: &TableName) {
    if let Err(problem) = mapping.require_routed(table) {
        refuse(draft, &problem);
    }
}

pub fn messages(draft: &mut Draft, mapping: Option<&Mapping>, flag: Option<&str>) {
    let (list, excluded) = (draft.literal(PREFIXES), "message.prefix.exclude.list");
    if !mapping.is_some_and(|mapping| mapping.decodes_messages) {
        let why = "with no DecodeLogicalDecodingMessageContent, Debezium sends logical messages \
                   as change events, and a pipeline does not";
        for (subject, is_given) in
            [(PREFIXES, list.is_some()), ("--message-prefix", flag.is_some())]
        {
            if is_given && mapping.is_some() {
                draft.report.refuse(subject, why);
            }
        }
        for key in [PREFIXES, excluded] {
            draft.needless(key, "no logical message is published");
        }
        return;
    }
    let named = list.as_deref().and_then(|list| {
        let names = patterns::split(list)
            .iter()
            .map(|item| patterns::names(item))
            .collect::<Option<Vec<_>>>()?;
        <[String; 1]>::try_from(names.concat()).ok().map(|[only]| only)
    });
    let assumed = (flag.is_none() && list.is_none()).then(|| {
        let text = format!(
            "unset, so Debezium publishes the messages of every prefix, and {USUAL_PREFIX:?} is \
             assumed. Messages with another prefix would never be sent: if the application \
             uses one, import again with --message-prefix PREFIX"
        );
        draft.report.check(PREFIXES, text);
        USUAL_PREFIX.to_owned()
    });
    let Some(prefix) = flag.map(String::from).or(named).or(assumed) else {
        let why = "it names no single prefix, and a pipeline publishes the logical messages of one; \
                   give it with --message-prefix PREFIX";
        return draft.report.refuse(PREFIXES, why);
    };
    let text = format!(
        "only transactional logical messages with exactly the prefix {prefix:?} are published"
    );
    draft.report.check("outbox.messagePrefix", text);
    if draft.get(excluded).is_some_and(|list| patterns::selects(&list, &prefix) == Some(true)) {
        draft
            .report
            .refuse(excluded, format!("it keeps {prefix} out, which the pipeline would publish"));
    }
    draft.needless(excluded, "only one prefix is published");
    draft.translate(PREFIXES, "outbox.messagePrefix", prefix);
}
