//! A connector or a worker, in the forms that people keep them in. No error quotes the file, which holds passwords.
//!
//! A file is first read whole, as properties, JSON or YAML. If it is none of those, it is searched for
//! a connector's JSON and a worker's variables. Nothing in it is run, and no other file is opened.

mod documents;
mod embedded;
mod environment;
mod forms;
mod properties;
mod server;
mod shell;

use std::{
    fs::File,
    io::{Read, stdin},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{UTF_8, WINDOWS_1252};

use self::environment::Environment;
use super::{draft::Settings, report::Report, worker::Worker};

const MAX_BYTES: u64 = 16 << 20;
const MAX_EMBEDDED: usize = 1024;
const CLASS: &str = "connector.class";

const FETCH: &str = "Kafka Connect has the connector's JSON: \
    curl -s http://connect:8083/connectors/NAME | kubectl outbox import -";

#[derive(Clone, Default)]
pub struct Connector {
    pub name: Option<String>,
    pub namespace: Option<String>,
    /// The name of the Strimzi `KafkaConnect` that runs it.
    cluster: Option<String>,
    /// It was found inside something else, such as a script or a ConfigMap.
    is_embedded: bool,
    /// Debezium Server runs it, so it has no worker.
    is_standalone: bool,
    pub settings: Settings,
    /// What there is to say of the file's settings that are not among `settings`.
    pub report: Report,
}

#[derive(Default)]
pub struct Contents {
    connectors: Vec<Connector>,
    /// Strimzi's `KafkaConnect` resources, each with its name.
    clusters: Vec<(Option<String>, Worker)>,
    /// Those that variables or embedded properties describe.
    workers: Vec<Worker>,
    /// What the file seems to be, for when it has no connector.
    form: Option<&'static str>,
    /// Why a connector that is there could not be read.
    unread: Option<String>,
    embedded_count: usize,
    properties_in_utf8: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    File,
    /// A text inside a document. The texts inside that one are not searched in turn.
    Embedded,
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
        let is_properties = named_properties || properties::is_likely(&text);
        ensure!(is_properties || !malformed, "it is not UTF-8; save it as that");
        // Latin-1 is the encoding that Java gives the format.
        let text = if malformed { WINDOWS_1252.decode(bytes).0 } else { text };
        let mut contents = Self::from_text(&text, is_properties, Level::File)
            .map_err(|error| anyhow!("{error}. {FETCH}"))?;
        contents.properties_in_utf8 &= !malformed;
        Ok(contents)
    }

    fn from_text(text: &str, is_properties: bool, level: Level) -> Result<Self> {
        let whole = Self::read_whole(text, is_properties, level);
        if whole.as_ref().is_ok_and(Self::is_understood) {
            return whole;
        }
        let text = text.replace("\r\n", "\n");
        let mut found = Self { form: forms::guess(&text), ..Self::default() };
        // Terraform keeps the passwords in a map of their own, so its JSON is not the whole connector.
        if found.form != Some(forms::TERRAFORM) {
            found.search_text(&text)?;
        }
        if found.form.is_some() || !found.connectors.is_empty() || !found.workers.is_empty() {
            return Ok(found);
        }
        whole
    }

    fn read_whole(text: &str, is_properties: bool, level: Level) -> Result<Self> {
        let mut contents = Self::default();
        if is_properties {
            contents.properties_in_utf8 =
                properties::significant_lines(text).any(|line| !line.is_ascii());
            contents.add(None, properties::parse(text)?);
        } else {
            contents.read_documents(text, level)?;
        }
        Ok(contents)
    }

    /// Much that is neither passes for properties or YAML, and then has none of these settings.
    fn is_understood(&self) -> bool {
        let telling = [CLASS, "database.hostname", "bootstrap.servers", "value.converter"];
        let tells = |it: &Connector| telling.iter().any(|key| it.settings.contains_key(*key));
        self.connectors.iter().any(tells)
            || !self.clusters.is_empty()
            || !self.workers.is_empty()
            || self.form.is_some()
            || self.unread.is_some()
    }

    fn search_text(&mut self, text: &str) -> Result<()> {
        let text = embedded::without_comment_lines(text);
        for object in embedded::objects(&text).filter(|object| object.text.contains(CLASS)) {
            let mut inner = Self::default();
            let read = object.parse().and_then(|value| inner.collect(&value));
            inner.connectors.retain(|connector| connector.settings.contains_key(CLASS));
            if let [only @ Connector { name: None, .. }] = &mut inner.connectors[..] {
                only.name = object.name_in_url;
            }
            self.absorb(read.map(|()| inner))?;
        }
        self.add_environment(&Environment::of_text(&text))
    }

    /// Takes in what an embedded text holds. One that cannot be read spoils nothing else.
    fn absorb(&mut self, inner: Result<Self>) -> Result<()> {
        let inner =
            inner.unwrap_or_else(|why| Self { unread: Some(why.to_string()), ..Self::default() });
        self.embedded_count += inner.connectors.len().max(1);
        ensure!(
            self.embedded_count <= MAX_EMBEDDED,
            "it has more than {MAX_EMBEDDED} embedded connectors and workers"
        );
        for connector in inner.connectors {
            if !connector.settings.contains_key(CLASS) {
                if connector.settings.contains_key("value.converter") {
                    self.add_worker(Worker::new(connector.settings));
                }
            // A script may well send the same one twice, to make it or else to update it.
            } else if !self.connectors.iter().any(|other| other.settings == connector.settings) {
                self.connectors.push(Connector { is_embedded: true, ..connector });
            }
        }
        inner.workers.into_iter().for_each(|worker| self.add_worker(worker));
        self.unread = self.unread.take().or(inner.unread);
        Ok(())
    }

    fn add(&mut self, name: Option<String>, settings: Settings) {
        if server::is_configured_by(&settings) {
            match server::connector(settings) {
                Ok(connector) => self.connectors.push(connector),
                Err(why) => self.unread = Some(why.to_string()),
            }
        } else if !settings.is_empty() {
            let name = name.or_else(|| settings.get("name").cloned());
            self.connectors.push(Connector { name, settings, ..Connector::default() });
        }
    }

    fn add_worker(&mut self, worker: Worker) {
        if !self.workers.contains(&worker) {
            self.workers.push(worker);
        }
    }

    fn add_environment(&mut self, environment: &Environment) -> Result<()> {
        let mut inner = Self::default();
        match (environment.server_properties(), environment.worker()) {
            (Some(properties), _) => inner.add(None, properties),
            (None, Some(worker)) => inner.add_worker(worker),
            (None, None) => return Ok(()),
        }
        self.absorb(Ok(inner))
    }

    /// `wanted` is a name, or else a place in the file, from 1.
    pub fn connector(&self, wanted: Option<&str>) -> Result<Connector> {
        let all = &self.connectors;
        if all.is_empty() {
            let form = self.form.map(|form| format!(" It seems to be {form}."));
            let why =
                self.unread.as_ref().map(|why| format!(" Of the one that it mentions: {why}."));
            let hints = String::from_iter(form.into_iter().chain(why));
            bail!("the file has no connector that import can read.{hints} {FETCH}");
        }
        let is_postgres = |it: &&Connector| {
            all.len() == 1 || it.settings.get(CLASS).is_none_or(|class| class.contains("Postgres"))
        };
        let mut fitting = match wanted {
            Some(_) => Vec::from_iter(all.iter().filter(|it| it.name.as_deref() == wanted)),
            None => Vec::from_iter(all.iter().filter(is_postgres)),
        };
        if fitting.iter().any(|it| !it.is_embedded && it.settings.contains_key(CLASS)) {
            fitting.retain(|it| !it.is_embedded);
        }
        let by_place = || all.get(wanted?.parse::<usize>().ok()?.checked_sub(1)?);
        let chosen = if let [only] = fitting[..] { Some(only) } else { by_place() };
        chosen.cloned().with_context(|| {
            let names = all.iter().map(|it| it.name.as_deref().unwrap_or("one with no name"));
            format!(
                "the file has these connectors: {}; choose one with --connector NAME, \
                 or by its place, as in --connector 1",
                Vec::from_iter(names).join(", ")
            )
        })
    }

    /// The worker in this file that runs `connector`.
    pub fn worker_of(&self, connector: &Connector) -> Option<Worker> {
        match &self.workers[..] {
            _ if connector.is_standalone => Some(Worker::new(Settings::new())),
            [only] if connector.is_embedded => Some(only.clone()),
            _ => self.cluster_of(connector),
        }
    }

    fn cluster_of(&self, connector: &Connector) -> Option<Worker> {
        let named = self.clusters.iter().find(|(name, _)| *name == connector.cluster);
        named.map(|(_, worker)| worker.clone())
    }

    /// This file, taken as that of the worker that runs `connector`.
    pub fn worker(&self, connector: &Connector) -> Result<Worker> {
        if let Some(worker) = self.cluster_of(connector) {
            return Ok(worker);
        }
        match (&self.clusters[..], &self.workers[..], &self.connectors[..]) {
            ([(_, only)], ..) | ([], [only], _) => Ok(only.clone()),
            ([], [], [only]) if !only.is_embedded => Ok(Worker::new(only.settings.clone())),
            ([], [], _) => {
                bail!(
                    "--worker needs a worker's properties, its CONNECT_* variables or a KafkaConnect"
                )
            }
            _ => bail!("the file of --worker has several workers; give a copy with only one"),
        }
    }

    /// Says where the reading of `connector` may differ from what runs.
    pub fn report_doubts(&self, connector: &Connector, report: &mut Report) {
        if self.properties_in_utf8 {
            let text = "it has characters beyond ASCII, which were read as UTF-8. Kafka Connect reads a \
                        properties file as Latin-1, so compare them with what the REST API shows";
            report.check("the file", text);
        }
        if connector.is_embedded {
            let text = "the connector was found inside it, and nothing was run. If anything \
                        changes the settings on their way, compare with those that are in use";
            report.check("the file", text);
        }
        if let Some(why) = &self.unread {
            report.check("the file", format!("it mentions a connector that was not read: {why}"));
        }
    }
}
