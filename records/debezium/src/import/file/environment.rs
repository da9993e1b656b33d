//! The variables of a container that runs Kafka Connect or Debezium Server.

use std::collections::BTreeMap;

use serde_json::Value;

use super::shell;
use crate::import::{draft::Settings, worker::Worker};

const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";

/// Only Debezium's image takes these with no `CONNECT_` before them.
const OF_DEBEZIUMS_IMAGE: [&str; 3] = ["CONFIG_STORAGE_TOPIC", "KEY_CONVERTER", "VALUE_CONVERTER"];

/// Unlike `CONNECT_URL`, these belong to no client of the worker.
const OF_ANY_WORKER: [&str; 5] = [
    "CONNECT_BOOTSTRAP_SERVERS",
    "CONNECT_GROUP_ID",
    "CONNECT_KEY_CONVERTER",
    "CONNECT_VALUE_CONVERTER",
    "CONNECT_PRODUCER_",
];

#[derive(Default)]
pub struct Environment {
    variables: BTreeMap<String, String>,
    image: String,
    /// `env_file` or `envFrom` adds variables that are not known here.
    is_partial: bool,
}

impl Environment {
    /// From an env file, a Dockerfile, a script, or what `env` prints.
    pub fn of_text(text: &str) -> Self {
        let mut environment = Self::default();
        for line in text.lines().map(str::trim) {
            match assignment(line) {
                // An env file needs no quotes around spaces.
                Some((name, value))
                    if !value.starts_with(['"', '\'']) && !value.ends_with('\\') =>
                {
                    environment.set(name, value.split(" #").next().unwrap_or_default().trim_end());
                }
                _ => environment.read_words(&shell::words(line)),
            }
        }
        environment
    }

    fn read_words(&mut self, words: &[String]) {
        if let [instruction, name, value] = words
            && instruction == "ENV"
            && !name.contains('=')
        {
            self.set(name, value);
        }
        for word in words {
            match assignment(word.trim_start_matches("--env=")) {
                Some((name, value)) => self.set(name, value),
                None if word.contains("debezium/connect") => self.image.clone_from(word),
                None => self.is_partial |= word.starts_with("--env-file"),
            }
        }
    }

    /// From a Compose service, a Kubernetes container, a ConfigMap, or what `docker inspect` prints.
    pub fn of_object(object: &Value) -> Option<Self> {
        let names = ["environment", "env", "Env", "data", "stringData"];
        let given = names.into_iter().find_map(|name| object.get(name))?;
        let mut environment = Self {
            image: object["image"].as_str().or(object["Image"].as_str()).unwrap_or_default().into(),
            is_partial: object.get("env_file").or(object.get("envFrom")).is_some(),
            ..Self::default()
        };
        let mut add = |name: &str, value: &Value| match value {
            Value::String(text) => environment.set(name, text),
            Value::Bool(_) | Value::Number(_) => environment.set(name, &value.to_string()),
            // It comes from a Secret, or from whoever starts the container.
            _ => environment.set(name, &format!("{{{{{name}}}}}")),
        };
        for (name, value) in given.as_object().into_iter().flatten() {
            add(name, value);
        }
        for item in given.as_array().into_iter().flatten() {
            match (item.as_str().and_then(assignment), item["name"].as_str().or(item.as_str())) {
                (Some((name, value)), _) => add(name, &value.into()),
                (None, Some(name)) => add(name, &item["value"]),
                (None, None) => {}
            }
        }
        Some(environment)
    }

    fn set(&mut self, name: &str, value: &str) {
        if is_name(name) {
            self.variables.insert(name.into(), value.into());
        }
    }

    pub fn server_properties(&self) -> Option<Settings> {
        self.variables.get("DEBEZIUM_SOURCE_CONNECTOR_CLASS")?;
        let own = self.variables.iter().filter(|(name, _)| name.starts_with("DEBEZIUM_"));
        Some(own.map(|(name, value)| (property(name), value.clone())).collect())
    }

    pub fn worker(&self) -> Option<Worker> {
        let has = |start: &&str| self.variables.keys().any(|name| name.starts_with(start));
        let is_debeziums = OF_DEBEZIUMS_IMAGE.iter().any(has)
            || (self.image.contains("debezium/connect") && has(&"BOOTSTRAP_SERVERS"));
        if !is_debeziums && !OF_ANY_WORKER.iter().any(has) {
            return None;
        }
        let prefixed = self.variables.iter().filter_map(|(name, value)| {
            Some((property(name.strip_prefix("CONNECT_")?), value.clone()))
        });
        let (mut settings, mut doubts) = (Settings::from_iter(prefixed), Vec::new());
        if self.is_partial {
            doubts.push("it takes more variables from elsewhere, and those were not read".into());
        }
        if is_debeziums {
            // Its entry point sets these three, whatever CONNECT_* says.
            let converter = (!self.is_partial).then_some(JSON);
            for (name, default) in [
                ("BOOTSTRAP_SERVERS", None),
                ("KEY_CONVERTER", converter),
                ("VALUE_CONVERTER", converter),
            ] {
                let given = self.variables.get(name).map(String::as_str);
                let Some(value) = given.or(default) else { continue };
                if settings.insert(property(name), value.into()).is_some_and(|it| it != value) {
                    doubts.push(format!(
                        "CONNECT_{name} was passed over, since Debezium's image replaces it with {name} or its default"
                    ));
                }
            }
        }
        Some(Worker::new(settings).with_doubts(doubts))
    }
}

fn assignment(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').filter(|(name, _)| is_name(name))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| matches!(c, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
}

/// As Confluent's images have it. Debezium's know only the single underscore.
fn property(name: &str) -> String {
    let name = name.to_lowercase().replace("___", "-");
    Vec::from_iter(name.split("__").map(|part| part.replace('_', "."))).join("_")
}
