//! `record.debezium` and `outbox.messagePrefix`. The rules for the first are [`Mapping`]'s alone.

use outbox_crds::Problem;
use serde_json::json;

use super::{
    draft::{Draft, Settings},
    patterns, registry,
    table::Outbox,
};
use crate::mapping::{Mapping, is_mapping_key};

const PREFIXES: &str = "message.prefix.include.list";

/// `None` if a refusal leaves the mapping unknown.
pub fn translate(draft: &mut Draft) -> Option<Mapping> {
    let mut given = Settings::new();
    for key in draft.open("").into_iter().filter(|key| is_mapping_key(key)) {
        // To a transform, an empty option is not its default.
        let value = draft.get(&key).or_else(|| key.starts_with("transforms.").then(String::new));
        given.extend(value.map(|value| (key, value)));
    }
    let encodings = registry::set_aside(draft, &mut given);
    let mapping = parse(draft, &mut given);
    for encoding in encodings {
        encoding.refuse(draft, mapping.as_ref());
    }
    let Some(mapping) = mapping else {
        // There is nothing to say of these until the refusal is dealt with.
        draft.settings.retain(|key, _| !given.contains_key(key));
        return None;
    };
    for inert in &mapping.inert {
        given.remove(&inert.key);
        draft.needless(&inert.key, inert.why);
    }
    for key in given.keys() {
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

/// What a pattern matches is judged by the pipeline, table by table.
pub fn require_routed(draft: &mut Draft, mapping: &Mapping, outboxes: &[Outbox]) {
    let mut tables = outboxes.iter().filter_map(|outbox| outbox.pattern.exact());
    if let Err(problem) = tables.try_for_each(|table| mapping.require_routed(&table)) {
        refuse(draft, &problem);
    }
}

pub fn messages(draft: &mut Draft, mapping: Option<&Mapping>, chosen: &[String]) {
    let (list, excluded) = (draft.literal(PREFIXES), "message.prefix.exclude.list");
    if !mapping.is_some_and(|mapping| mapping.decodes_messages) {
        let why = "with no DecodeLogicalDecodingMessageContent, Debezium sends logical messages \
                   as change events, and a pipeline does not";
        for (subject, is_given) in
            [(PREFIXES, list.is_some()), ("--message-prefix", !chosen.is_empty())]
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
    let remedy = "give the prefixes with --message-prefix PREFIX";
    let prefixes = match (chosen, list.as_deref().map(patterns::spell_all)) {
        ([_, ..], _) => chosen.to_vec(),
        // As in Debezium.
        ([], None) => vec!["*".into()],
        ([], Some(None)) => {
            return draft.report.refuse(PREFIXES, format!("it cannot be written with *; {remedy}"));
        }
        ([], Some(Some(spelled))) => {
            if spelled.is_wider {
                draft.report.check(PREFIXES, format!("* stands for any text, and matches more than this does; for fewer, {remedy}"));
            }
            spelled.names
        }
    };
    if let Some(list) = draft.get(excluded) {
        let is_kept_out = |prefix: &&String| {
            prefix.contains('*') || patterns::selects(&list, prefix) == Some(true)
        };
        if let Some(prefix) = prefixes.iter().find(is_kept_out) {
            draft.report.refuse(excluded, format!("it may keep out messages of {prefix}, which the pipeline would publish; {remedy}"));
        }
    }
    draft.needless(excluded, "only the prefixes that the pipeline names are published");
    let (field, value) = match &prefixes[..] {
        [prefix] if !prefix.contains('*') => ("outbox.messagePrefix", json!(prefix)),
        _ => ("outbox.messagePrefixes", json!(prefixes)),
    };
    let text = format!(
        "only transactional logical messages are published, and case matters in the prefix: {value}"
    );
    draft.report.check(field, text);
    draft.translate(PREFIXES, field, value);
}
