//! A Debezium connector's configuration in, a pipeline out.
//!
//! ```text
//! file ──▶ Connector ──worker, --set, --var────▶ Draft ──▶ manifests and a Report
//!                                                  ▲
//!                       database, record, table, kafka, then the remainder
//! ```
//!
//! Every setting gets a disposition. One that no step knows is refused, or reported if Debezium ignores it too,
//! so none is dropped in silence.

mod credentials;
mod database;
mod draft;
mod file;
mod ignored;
mod kafka;
mod kafka_security;
mod patterns;
mod placeholders;
mod record;
mod registry;
mod remainder;
mod report;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;
mod worker;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use outbox_crds::{Pipeline, manifest};
use serde_json::json;

use self::{
    draft::Draft,
    file::{Connector, Contents},
    placeholders::Variables,
    report::Report,
    worker::Worker,
};

/// Leaves room in a label's 63 characters for what is added to the names of Secrets.
const MAX_NAME: usize = 50;

#[derive(Args, Default)]
pub struct Options {
    /// The connector's JSON or properties, a Strimzi KafkaConnector, Debezium Server's properties, or
    /// a script, .http file or Kubernetes object that holds one. Nothing is run. - is standard input.
    file: PathBuf,
    /// Kafka's brokers, as host:port separated by commas.
    #[arg(long, value_name = "LIST")]
    bootstrap_servers: Option<String>,
    /// The pipeline's namespace. Default: that of the KafkaConnector, or else none.
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The pipeline's name. Default: the connector's.
    #[arg(long)]
    name: Option<String>,
    /// The worker's properties, its Strimzi KafkaConnect, or a file with its CONNECT_* variables, for
    /// the converters, brokers and producer settings that the connector leaves to it.
    #[arg(long, value_name = "FILE")]
    worker: Option<PathBuf>,
    /// Which connector, where FILE has several: its name, or its place from 1.
    #[arg(long, value_name = "NAME")]
    connector: Option<String>,
    /// An outbox, as schema.table, in place of table.include.list. * stands for any text. May be repeated.
    #[arg(long)]
    table: Vec<String>,
    /// A prefix of logical messages to publish, in place of the connector's. * stands for any text. May be repeated.
    #[arg(long, value_name = "PREFIX")]
    message_prefix: Vec<String>,
    /// Adds or replaces a setting of the connector. May be repeated.
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Fills a placeholder, such as ${NAME}, $NAME or {{NAME}}, in every setting. May be repeated.
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    var: Vec<(String, String)>,
    /// Leaves out a setting whose effect you can do without. May be repeated.
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
}

struct Imported {
    /// `None` if a setting was refused.
    manifests: Option<String>,
    report: Report,
}

/// Reads the files that `options` names. Gives the report, and the manifests or why there are none.
pub fn run(options: &Options) -> Result<(String, Result<String>)> {
    let contents = Contents::read(&options.file)?;
    let worker = options.worker.as_deref().map(Contents::read).transpose()?;
    let Imported { manifests, report } = import(contents, worker, options)?;
    let manifests = manifests.context(
        "no pipeline was written. Correct what is refused above, in the file or with \
         --set KEY=VALUE. Where you can do without a setting's effect, give --unset KEY.",
    );
    Ok((report.to_string(), manifests))
}

fn import(contents: Contents, worker: Option<Contents>, options: &Options) -> Result<Imported> {
    let connector = contents.connector(options.connector.as_deref())?;
    let worker = match worker {
        Some(file) => Some(file.worker(&connector)?),
        None => contents.worker_of(&connector),
    };
    let (mut variables, mut report) = (Variables::new(&options.var), connector.report.clone());
    contents.report_doubts(&connector, &mut report);
    let name =
        options.name.clone().unwrap_or_else(|| name_of(&connector, &mut variables, &mut report));
    let own_namespace = || Some(variables.fill("namespace", connector.namespace.as_ref()?).0);
    let namespace = options.namespace.clone().or_else(own_namespace);
    for (flag, text) in [("--name", Some(&name)), ("--namespace", namespace.as_ref())] {
        if let Some(text) = text.filter(|text| **text != label(text, 63) || text.is_empty()) {
            bail!("{text:?} is no Kubernetes name; give {flag} with up to 63 of a-z, 0-9 and -");
        }
    }

    let mut draft = Draft::new(connector.settings, name, namespace, report);
    draft.settings.extend(options.set.iter().cloned());
    Worker::supply(worker.as_ref(), &mut draft);
    for key in &options.unset {
        draft.unset(key)?;
    }
    variables.fill_settings(&mut draft);
    ignored::leave_out_of_the_mapping(&mut draft);
    draft.modernise();
    database::translate(&mut draft);
    let mapping = record::translate(&mut draft);
    let messages = mapping.as_ref().is_some_and(|mapping| mapping.decodes_messages);
    let outboxes = table::translate(&mut draft, &options.table, messages);
    if let Some(mapping) = &mapping {
        record::require_routed(&mut draft, mapping, &outboxes);
    }
    record::messages(&mut draft, mapping.as_ref(), &options.message_prefix);
    kafka::translate(&mut draft, options.bootstrap_servers.as_deref());
    kafka_security::translate(&mut draft);
    remainder::settle(&mut draft);
    placeholders::refuse_the_unfilled(&mut draft);
    finish(draft)
}

fn finish(draft: Draft) -> Result<Imported> {
    let Draft { mut report, credentials, name, namespace, spec, .. } = draft;
    let metadata = |name: &str| match &namespace {
        Some(namespace) => json!({"name": name, "namespace": namespace}),
        None => json!({"name": name}),
    };
    let mut manifests = serde_saphyr::to_string(&json!({
        "apiVersion": "outbox-operator.io/v1",
        "kind": "OutboxPipeline",
        "metadata": metadata(&name),
        "spec": spec,
    }))?;
    if !report.has_refusal()
        && let Err(problem) = manifest::parse(&manifests).and_then(|read| Pipeline::new(&read))
    {
        report.refuse("the pipeline", problem.cause);
    }
    if let Some((name, data)) = credentials.literals() {
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata(name),
            "stringData": data,
        });
        manifests = format!("{manifests}---\n{}", serde_saphyr::to_string(&secret)?);
    }
    if let Some(command) = credentials.command_for_the_missing(namespace.as_deref()) {
        report.check("a Secret to make", command);
    }
    Ok(Imported { manifests: (!report.has_refusal()).then_some(manifests), report })
}

fn name_of(connector: &Connector, variables: &mut Variables, report: &mut Report) -> String {
    let given = [connector.name.as_ref(), connector.settings.get("topic.prefix")];
    for text in given.into_iter().flatten() {
        let (filled, unfilled) = variables.fill("name", text);
        if !unfilled.is_empty() {
            report.refuse("the name", placeholders::remedy("name", &unfilled, "--name NAME"));
            break;
        }
        let name = label(&filled, MAX_NAME);
        if !name.is_empty() {
            return name;
        }
    }
    "outbox".into()
}

/// The nearest DNS label.
fn label(text: &str, length: usize) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let label: String = text.chars().map(plain).skip_while(|c| *c == '-').take(length).collect();
    label.trim_end_matches('-').into()
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}
