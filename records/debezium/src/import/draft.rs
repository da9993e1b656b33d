//! The connector's settings, and the pipeline that grows out of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    credentials::{self, Credentials},
    placeholders::Unfilled,
    report::{Disposition, Report},
};

pub type Settings = BTreeMap<String, String>;

/// Names from Debezium 1, each with today's.
const RENAMED: [(&str, &str); 3] = [
    ("database.server.name", "topic.prefix"),
    ("table.whitelist", "table.include.list"),
    ("schema.whitelist", "schema.include.list"),
];

pub struct Draft {
    pub settings: Settings,
    /// The settings that still have a placeholder.
    pub unfilled: BTreeMap<String, Unfilled>,
    pub name: String,
    pub namespace: Option<String>,
    pub spec: Value,
    pub credentials: Credentials,
    pub report: Report,
}

impl Draft {
    pub fn new(
        settings: Settings,
        name: String,
        namespace: Option<String>,
        report: Report,
    ) -> Self {
        Self {
            settings,
            unfilled: BTreeMap::new(),
            credentials: Credentials::new(&name),
            name,
            namespace,
            spec: json!({"deletionPolicy": "Retain", "postgres": {"adopt": true}, "outbox": {}}),
            report,
        }
    }

    /// `name` is as the file has it, or as the report prints it.
    pub fn unset(&mut self, name: &str) -> Result<()> {
        let is_printed_so = |key: &&String| {
            key.escape_debug().to_string().trim() == name.trim()
                || RENAMED.contains(&(key.as_str(), name))
        };
        let exact = self.settings.get_key_value(name).map(|(key, _)| key);
        let key = exact.or_else(|| self.settings.keys().find(is_printed_so)).cloned();
        let key =
            key.with_context(|| format!("--unset {name}: the connector has no such setting"))?;
        self.settings.remove(&key);
        self.report.check(&key, "left out, as --unset asks");
        Ok(())
    }

    pub fn modernise(&mut self) {
        for (old, new) in RENAMED {
            match (self.get(old), self.get(new)) {
                (Some(value), None) => {
                    self.settings.insert(new.into(), value);
                    if let Some(unfilled) = self.unfilled.remove(old) {
                        self.unfilled.insert(new.into(), unfilled);
                    }
                    self.translated(old, format!("read as {new}"));
                }
                _ => self.needless(old, format!("{new} took its place")),
            }
        }
    }

    /// A setting, trimmed. An empty one counts as unset.
    pub fn get(&self, key: &str) -> Option<String> {
        self.settings.get(key).map(|value| value.trim().to_owned()).filter(|v| !v.is_empty())
    }

    /// A setting that must be known now, and so cannot be left to a config provider or a placeholder.
    pub fn literal(&mut self, key: &str) -> Option<String> {
        let value = self.get(key)?;
        if credentials::has_reference(&value) || self.unfilled.contains_key(key) {
            let why = format!("a config provider supplies it; give it with --set {key}=VALUE");
            self.report.refuse(key, why);
            return None;
        }
        Some(value)
    }

    /// One of a few words, which Debezium reads in any case.
    pub fn word(&mut self, key: &str) -> Option<String> {
        self.literal(key).map(|word| word.to_lowercase())
    }

    pub fn is_true(&mut self, key: &str) -> bool {
        self.word(key).as_deref() == Some("true")
    }

    pub fn list(&self, key: &str) -> Vec<String> {
        let list = self.get(key).unwrap_or_default();
        list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    /// The settings that start with `prefix` and have no disposition yet.
    pub fn open(&self, prefix: &str) -> Vec<String> {
        let is_open = |key: &&String| {
            key.starts_with(prefix) && self.report.dispositions(key).next().is_none()
        };
        self.settings.keys().filter(is_open).cloned().collect()
    }

    /// Sets the field at a dotted path below `spec`.
    pub fn put(&mut self, path: &str, value: impl Into<Value>) {
        *path.split('.').fold(&mut self.spec, |parent, name| &mut parent[name]) = value.into();
    }

    /// Sets a field and names it as what `key` became.
    pub fn translate(&mut self, key: &str, path: &str, value: impl Into<Value>) {
        self.put(path, value);
        self.translated(key, path);
    }

    pub fn translated(&mut self, key: &str, into: impl Into<String>) {
        self.settle(Disposition::Translated, key, into);
    }

    pub fn needless(&mut self, key: &str, why: impl Into<String>) {
        self.settle(Disposition::Needless, key, why);
    }

    /// Says nothing of a setting that is absent or has its disposition.
    pub fn settle(&mut self, disposition: Disposition, key: &str, text: impl Into<String>) {
        if self.settings.contains_key(key) && self.report.dispositions(key).next().is_none() {
            self.report.add(disposition, key, text);
        }
    }
}
