//! A connector or a worker, in the forms that people keep them in. No error quotes the file, which holds passwords.

use std::{
    fs::File,
    io::{Read, stdin},
    path::Path,
    sync::LazyLock,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{UTF_8, WINDOWS_1252};
use java_properties::PropertiesIter;
use outbox_crds::yaml;
use regex::Regex;
use serde_json::{Map, Value};

use super::{draft::Settings, worker::Worker};

const MAX_BYTES: u64 = 16 << 20;

static PROPERTY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"^[^\s:="'{\[]+\s*="#).expect("it is a constant"));

#[derive(Clone)]
pub struct Connector {
    pub name: Option<String>,
    pub namespace: Option<String>,
    /// The name of the Strimzi `KafkaConnect` that runs it.
    cluster: Option<String>,
    pub settings: Settings,
}

#[derive(Default)]
pub struct Contents {
    connectors: Vec<Connector>,
    /// Strimzi's `KafkaConnect` resources, each with its name.
    clusters: Vec<(Option<String>, Worker)>,
    properties_in_utf8: bool,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let source: Box<dyn Read> =
                if path == "-" { Box::new(stdin()) } else { Box::new(File::open(path)?) };
            let mut bytes = Vec::new();
            source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 16 MiB");
            Self::parse(&bytes, path.extension().is_some_and(|ending| ending == "properties"))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(bytes: &[u8], named_properties: bool) -> Result<Self> {
        let (text, _, malformed) = UTF_8.decode(bytes);
        let is_remark = |line: &&str| line.is_empty() || line.starts_with(['#', '!']);
        let first = text.split(['\r', '\n']).map(str::trim).find(|line| !is_remark(line));
        let first = first.unwrap_or_default();

        let mut contents = Self::default();
        if named_properties || PROPERTY.is_match(first) {
            // Latin-1 is the encoding that Java gives the format.
            let text = if malformed { WINDOWS_1252.decode(bytes).0 } else { text };
            let mut settings = Settings::new();
            PropertiesIter::new_with_encoding(without_comments(&text).as_bytes(), UTF_8)
                .read_into(|key, value| drop(settings.insert(key, value)))
                .map_err(|error| anyhow!("it is no properties file: {error}"))?;
            let mut lines = text.lines().map(str::trim).filter(|line| !is_remark(line));
            contents.properties_in_utf8 = !malformed && lines.any(|line| !line.is_ascii());
            contents.add(None, settings);
            return Ok(contents);
        }
        ensure!(!malformed, "it is not UTF-8; save it as that");
        for document in documents(&text, first.starts_with(['{', '[', '/']))? {
            contents.collect(&document)?;
        }
        Ok(contents)
    }

    fn collect(&mut self, value: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().map(String::from);
        let (metadata, spec) = (&value["metadata"], &value["spec"]);
        match (value, value["kind"].as_str()) {
            (Value::Array(items), _) => items.iter().try_for_each(|item| self.collect(item))?,
            (_, Some("KafkaConnector")) => {
                let mut settings = settings(&spec["config"])?;
                settings
                    .extend(text(&spec["class"]).map(|class| ("connector.class".into(), class)));
                self.connectors.push(Connector {
                    name: text(&metadata["name"]),
                    namespace: text(&metadata["namespace"]),
                    cluster: text(&metadata["labels"]["strimzi.io/cluster"]),
                    settings,
                });
            }
            (_, Some("KafkaConnect")) => {
                let worker = Worker::strimzi(settings(&spec["config"])?, spec);
                self.clusters.push((text(&metadata["name"]), worker));
            }
            (_, Some(_)) => self.collect_list(&value["items"])?,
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

    fn collect_list(&mut self, items: &Value) -> Result<()> {
        items.as_array().into_iter().flatten().try_for_each(|item| self.collect(item))
    }

    fn add(&mut self, name: Option<String>, settings: Settings) {
        if !settings.is_empty() {
            let name = name.or_else(|| settings.get("name").cloned());
            self.connectors.push(Connector { name, namespace: None, cluster: None, settings });
        }
    }

    pub fn connector(&self, wanted: Option<&str>) -> Result<Connector> {
        let all = &self.connectors;
        ensure!(
            !all.is_empty(),
            "the file has no connector; give the REST API's JSON, its config map, \
             a properties file or a KafkaConnector"
        );
        let fits =
            |connector: &&Connector| match (wanted, connector.settings.get("connector.class")) {
                (Some(_), _) => connector.name.as_deref() == wanted,
                (None, class) => {
                    all.len() == 1 || class.is_none_or(|class| class.contains("Postgres"))
                }
            };
        if let [only] = Vec::from_iter(all.iter().filter(fits))[..] {
            return Ok(only.clone());
        }
        let names = all.iter().map(|found| found.name.as_deref().unwrap_or("one with no name"));
        bail!(
            "the file has these connectors: {}; choose one with --connector NAME",
            Vec::from_iter(names).join(", ")
        )
    }

    /// The `KafkaConnect` in this file that runs `connector`.
    pub fn cluster_of(&self, connector: &Connector) -> Option<Worker> {
        let named = self.clusters.iter().find(|(name, _)| *name == connector.cluster);
        named.map(|(_, worker)| worker.clone())
    }

    /// This file, taken as that of the worker that runs `connector`.
    pub fn worker(&self, connector: &Connector) -> Result<Worker> {
        match (self.cluster_of(connector), &self.clusters[..], &self.connectors[..]) {
            (Some(worker), ..) => Ok(worker),
            (None, [(_, only)], _) => Ok(only.clone()),
            (None, [], [only]) => Ok(Worker::new(only.settings.clone())),
            _ => bail!("--worker needs a worker's properties, or a file with one KafkaConnect"),
        }
    }

    pub fn doubt(&self) -> Option<&'static str> {
        self.properties_in_utf8.then_some(
            "it has characters beyond ASCII, which were read as UTF-8. Kafka Connect reads a \
             properties file as Latin-1, so compare them with what the REST API shows",
        )
    }
}

/// The parser would read escapes in comments, which Java does not. Lines keep their numbers.
fn without_comments(text: &str) -> String {
    let (mut kept, mut continues) = (String::new(), false);
    for line in text.replace("\r\n", "\n").split(['\r', '\n']) {
        if continues || !line.trim_start_matches([' ', '\t', '\x0c']).starts_with(['#', '!']) {
            kept.push_str(line);
            continues = line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
        }
        kept.push('\n');
    }
    kept
}

fn documents(text: &str, looks_like_json: bool) -> Result<Vec<Value>> {
    if !looks_like_json {
        return yaml::documents(text)
            .map_err(|error| anyhow!("it is not YAML, JSON or properties: {error}"));
    }
    // YAML reads what is left: comments that start with #, and several documents.
    match jsonc_parser::parse_to_serde_value(text, &Default::default()) {
        Ok(document) => Ok(vec![document]),
        Err(error) => yaml::documents(text).map_err(|_| anyhow!("it is not JSON: {error}")),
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
