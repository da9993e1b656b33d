//! JSON and YAML: the REST API's answers, Kubernetes objects and Compose files.

use anyhow::{Result, anyhow, bail};
use outbox_crds::yaml;
use serde_json::{Map, Value};

use super::{
    CLASS, Connector, Contents, Level, environment::Environment, forms, properties, shell,
};
use crate::import::{draft::Settings, worker::Worker};

impl Contents {
    pub(super) fn read_documents(&mut self, text: &str, level: Level) -> Result<()> {
        for mut document in documents(text)? {
            if document["services"].is_object() && !mentions_class(&document) {
                self.form = Some(forms::COMPOSE);
                interpolate(&mut document);
            } else {
                self.collect(&document)?;
            }
            if level == Level::File {
                self.search(&document)?;
            }
        }
        Ok(())
    }

    /// Finds the connectors that are written as maps.
    pub(super) fn collect(&mut self, value: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().map(String::from);
        let (metadata, spec) = (&value["metadata"], &value["spec"]);
        match (value, value["kind"].as_str()) {
            (Value::Array(items), _) => items.iter().try_for_each(|item| self.collect(item))?,
            (_, Some("KafkaConnector")) => {
                let mut settings = settings(&spec["config"])?;
                settings.extend(text(&spec["class"]).map(|class| (CLASS.into(), class)));
                self.connectors.push(Connector {
                    name: text(&metadata["name"]),
                    namespace: text(&metadata["namespace"]),
                    cluster: text(&metadata["labels"]["strimzi.io/cluster"]),
                    settings,
                    ..Connector::default()
                });
            }
            (_, Some("KafkaConnect")) => {
                let worker = Worker::strimzi(settings(&spec["config"])?, spec);
                self.clusters.push((text(&metadata["name"]), worker));
            }
            (_, Some("DebeziumServer")) => self.form = Some(forms::SERVER_RESOURCE),
            (_, Some(_)) => {
                self.form.get_or_insert(forms::KUBERNETES);
                // Those of a List, and of an OpenShift Template.
                let lists = ["items", "objects"].into_iter().filter_map(|it| value[it].as_array());
                lists.flatten().try_for_each(|item| self.collect(item))?;
            }
            _ if value["config"].is_object() => {
                self.add(text(&value["name"]), settings(&value["config"])?);
            }
            (Value::Object(members), _) if is_bare_map(members) => self.add(None, settings(value)?),
            // Such as the answer to GET /connectors?expand=info.
            (Value::Object(members), _) => members.values().try_for_each(|m| self.collect(m))?,
            _ => {}
        }
        Ok(())
    }

    /// Finds the connectors and workers that are written as texts, or as variables.
    fn search(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::String(text) if text.contains(CLASS) || text.contains("offset.storage") => {
                let inner = Self::from_text(text, properties::is_likely(text), Level::Embedded);
                if inner.is_ok() || text.contains(CLASS) { self.absorb(inner) } else { Ok(()) }
            }
            Value::Array(items) => items.iter().try_for_each(|item| self.search(item)),
            Value::Object(members) => {
                if let Some(environment) = Environment::of_object(value) {
                    self.add_environment(&environment)?;
                }
                // kubectl keeps a copy of the whole object in an annotation.
                let mut members = members.iter().filter(|(name, _)| *name != "metadata");
                members.try_for_each(|(_, member)| self.search(member))
            }
            _ => Ok(()),
        }
    }
}

fn documents(text: &str) -> Result<Vec<Value>> {
    let first = properties::significant_lines(text).next().unwrap_or_default();
    if !first.starts_with(['{', '[', '/']) {
        return yaml::documents(text)
            .map_err(|error| anyhow!("it is not YAML, JSON or properties: {error}"));
    }
    // YAML reads what is left: comments that start with #, and several documents.
    match jsonc_parser::parse_to_serde_value(text, &Default::default()) {
        Ok(document) => Ok(vec![document]),
        Err(error) => yaml::documents(text).map_err(|_| anyhow!("it is not JSON: {error}")),
    }
}

/// Whether a map somewhere in it is a connector's.
fn mentions_class(value: &Value) -> bool {
    value.as_object().is_some_and(|map| map.contains_key(CLASS) || map.values().any(mentions_class))
}

/// Compose fills in variables in every text, before a container sees it.
fn interpolate(value: &mut Value) {
    match value {
        Value::String(text) => *text = shell::as_compose_reads(text),
        Value::Array(items) => items.iter_mut().for_each(interpolate),
        Value::Object(members) => members.values_mut().for_each(interpolate),
        _ => {}
    }
}

fn is_bare_map(members: &Map<String, Value>) -> bool {
    members.iter().any(|(key, value)| key.contains('.') && !value.is_object())
}

fn settings(map: &Value) -> Result<Settings> {
    let mut settings = Settings::new();
    for (key, value) in map.as_object().into_iter().flatten() {
        let text = match value {
            Value::Null => continue,
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            _ => bail!("{key} is a list or a map; write it as text, as Kafka Connect needs it"),
        };
        settings.insert(key.clone(), text);
    }
    Ok(settings)
}
