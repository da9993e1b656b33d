//! Passwords and certificates, and references to them. A reference is never followed: it names a file or a
//! variable of the worker, not of this machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::{draft::Draft, placeholders};

/// `${provider:key}` or `${provider:path:key}`. The router's `${routedByValue}` is neither.
static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{[^}:]*:[^}]*\}").expect("it is a constant"));

/// `${NAME}`, which a script or a template fills in.
static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^\s*\$\{[^}:]+\}\s*$").expect("it is a constant"));

/// What Strimzi's provider reads, under its usual names. A cloud's secret manager has the same form.
static KUBERNETES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\$\{(?:(?:k8s|kube|kubernetes)[-_]?)?[sS]ecrets?:(?:([a-z0-9][-a-z0-9]*)/)?([a-z0-9][-.a-z0-9]*):([._a-zA-Z0-9][-._a-zA-Z0-9]*)\}$")
        .expect("it is a constant")
});

/// Any other may be a variable with a password as its default, as in `${NAME:-password}`.
fn may_be_shown(reference: &str) -> bool {
    let providers = ["${file:", "${env:", "${directory:", "${secrets:"];
    providers.iter().any(|start| reference.starts_with(start)) && !reference.contains(":-")
}

/// `text`, without the references that the report may not show.
pub fn masked(text: &str) -> String {
    let mask = |found: &Captures<'_>| {
        if may_be_shown(&found[0]) { found[0].to_owned() } else { "${...}".to_owned() }
    };
    REFERENCE.replace_all(text, mask).into_owned()
}

pub fn has_reference(value: &str) -> bool {
    REFERENCE.is_match(value)
}

/// Two Secrets, so that applying the one that is printed never undoes the one that a person makes.
pub struct Credentials {
    printed_name: String,
    printed: BTreeMap<String, String>,
    missing_name: String,
    missing: Vec<&'static str>,
    /// The settings whose values the user's own Secrets give, so that a placeholder in them does no harm.
    asked_for: BTreeSet<String>,
}

impl Credentials {
    pub fn new(pipeline: &str) -> Self {
        Self {
            printed_name: format!("{pipeline}-credentials"),
            printed: BTreeMap::new(),
            missing_name: format!("{pipeline}-provided"),
            missing: Vec::new(),
            asked_for: BTreeSet::new(),
        }
    }

    pub fn mark_asked_for(&mut self, setting: &str) {
        self.asked_for.insert(setting.into());
    }

    pub fn is_asked_for(&self, setting: &str) -> bool {
        self.asked_for.contains(setting)
    }

    pub fn literals(&self) -> Option<(&str, &BTreeMap<String, String>)> {
        (!self.printed.is_empty()).then_some((&self.printed_name, &self.printed))
    }

    pub fn command_for_the_missing(&self, namespace: Option<&str>) -> Option<String> {
        let namespace = namespace.map(|name| format!(" -n {name}")).unwrap_or_default();
        let files =
            String::from_iter(self.missing.iter().map(|key| format!(" --from-file={key}=FILE")));
        let name = &self.missing_name;
        (!files.is_empty())
            .then(|| format!("kubectl create secret generic {name}{namespace}{files}"))
    }
}

impl Draft {
    /// Asks the user to put `what` under `key` of a Secret, and gives that Secret's name.
    pub fn ask_for(&mut self, setting: &str, key: &'static str, what: &str) -> String {
        let name = self.credentials.missing_name.clone();
        self.credentials.missing.push(key);
        self.credentials.mark_asked_for(setting);
        self.report.check(setting, format!("put {what} under the key {key} of the Secret {name}"));
        name
    }

    /// A `secretKeyRef` for `text`, which is all or part of `setting`. `key` is its key in a Secret of ours.
    pub fn secret(&mut self, setting: &str, text: &str, key: &'static str) -> Value {
        let source = |name: &str, key: &str| json!({"secretKeyRef": {"name": name, "key": key}});
        if let Some(parts) = KUBERNETES.captures(text.trim()) {
            let (name, key) = (&parts[2], &parts[3]);
            self.credentials.mark_asked_for(setting);
            match (parts.get(1).map(|found| found.as_str()), self.namespace.as_deref()) {
                (Some(theirs), None) => {
                    let text = format!(
                        "apply the pipeline in {theirs}, or copy the Secret {name} from there"
                    );
                    self.report.check(setting, text);
                }
                (Some(theirs), Some(ours)) if theirs != ours => {
                    let text = format!(
                        "copy the Secret {name} from {theirs} to {ours}: a pipeline uses only those of its own namespace"
                    );
                    self.report.check(setting, text);
                }
                _ => self.translated(setting, format!("the key {key} of the Secret {name}")),
            }
            return source(name, key);
        }
        if has_reference(text) || placeholders::is_in(setting, text) {
            let what = match REFERENCE.find(text).map(|found| found.as_str()) {
                Some(whole) if whole == text.trim() && may_be_shown(whole) => {
                    format!("what {whole} gives")
                }
                _ => "its value, with each reference filled in,".into(),
            };
            return source(&self.ask_for(setting, key, &what), key);
        }
        self.credentials.printed.insert(key.into(), text.into());
        let name = self.credentials.printed_name.clone();
        self.translated(setting, format!("the Secret {name}"));
        source(&name, key)
    }

    /// Like [`secret`](Self::secret), for text that may stand in the pipeline.
    pub fn value(&mut self, setting: &str, text: &str, key: &'static str) -> Value {
        // Part of a login's line cannot be refused alone.
        let is_open_part =
            placeholders::is_credential(setting) && placeholders::is_in(setting, text);
        if has_reference(text) || PLACEHOLDER.is_match(text) || is_open_part {
            self.secret(setting, text, key)
        } else {
            json!({"value": text})
        }
    }
}
