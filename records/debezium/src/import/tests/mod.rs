//! What the tests of import share.

use clap::Parser;
use serde_json::{Value, json};

mod embedded;
mod files;
mod logins;
mod placeholders;
mod registry;
mod server;
mod settings;
mod tables;
mod workers;

use super::{report::Disposition, *};

const STRING: &str = "org.apache.kafka.connect.storage.StringConverter";

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

struct Outcome {
    documents: Vec<Value>,
    report: Report,
}

impl Outcome {
    #[track_caller]
    fn spec(&self) -> &Value {
        &self.documents.first().unwrap_or_else(|| panic!("{}", self.report))["spec"]
    }

    #[track_caller]
    fn says(&self, disposition: Disposition, key: &str, text: &str) {
        let report = self.report.to_string();
        let has_line =
            report.lines().any(|l| l.starts_with(&format!("  {key}: ")) && l.contains(text));
        assert!(
            has_line && self.report.dispositions(key).any(|v| v == disposition),
            "{key}\n{report}"
        );
        assert!(disposition != Disposition::Refused || self.documents.is_empty());
    }
}

fn config(patch: Value) -> Value {
    let mut config = json!({
        "name": "Orders_Outbox",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "db.shop",
        "database.port": 6543,
        "database.user": "app",
        "database.password": "hunter2",
        "database.dbname": "my shop",
        "topic.prefix": "shop",
        "table.include.list": "public\\.outbox",
        "tombstones.on.delete": false,
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
        "key.converter": STRING,
        "value.converter": STRING,
    });
    json_patch::merge(&mut config, &patch);
    config
}

fn read(file: &[u8], worker: Option<&str>, flags: &str) -> Result<Outcome> {
    let arguments = ["import", "-"].into_iter().chain(flags.split_whitespace());
    let worker = worker.map(|text| Contents::parse(text.as_bytes(), false)).transpose()?;
    let options = Arguments::try_parse_from(arguments)?.options;
    let Imported { manifests, report } = import(Contents::parse(file, false)?, worker, &options)?;
    assert!(!report.to_string().contains("hunter2"), "{report}");
    let documents = manifests.map_or(Ok(Vec::new()), |text| serde_saphyr::from_multiple(&text))?;
    Ok(Outcome { documents, report })
}

fn with(patch: Value, flags: &str) -> Outcome {
    let config = config(patch);
    let flags = format!("--bootstrap-servers kafka:9092 {flags}");
    let outcome = read(config.to_string().as_bytes(), None, &flags).unwrap();
    for key in config.as_object().unwrap().keys().filter(|_| !outcome.documents.is_empty()) {
        assert!(outcome.report.dispositions(key).next().is_some(), "nothing is said of {key}");
    }
    outcome
}

fn strimzi(name: &str, patch: Value) -> Value {
    let mut config = config(patch);
    let [class, _] = ["connector.class", "name"].map(|key| config[key].take());
    json!({
        "kind": "KafkaConnector",
        "metadata": {"name": name, "namespace": "shop", "labels": {"strimzi.io/cluster": "connect"}},
        "spec": {"class": class, "tasksMax": 1, "config": config},
    })
}

fn yaml(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap()
}

/// Why nothing can be imported from `file`.
#[track_caller]
fn failure(file: &str, flags: &str) -> String {
    let error = format!("{:#}", read(file.as_bytes(), None, flags).err().expect(file));
    assert!(!error.contains("hunter2"), "{error}");
    error
}
