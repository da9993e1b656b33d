//! Debezium's PostgreSQL connector on a standalone Kafka Connect worker.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{DEADLINE, Kafka, Port, Postgres, Process, Scratch, tools};

/// A worker, killed when dropped. It keeps its offsets from one start to the next.
#[derive(Debug)]
pub struct Debezium {
    process: Option<Process>,
    command: Command,
    port: Port,
    scratch: Scratch,
}

impl Debezium {
    /// The configuration of an outbox connector with String converters, as the role `app`.
    /// `patch` is a JSON merge patch. It must give `table.include.list`.
    pub fn connector(postgres: &Postgres, patch: Value) -> Value {
        let string = "org.apache.kafka.connect.storage.StringConverter";
        let mut connector = json!({
            "name": "orders",
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "topic.prefix": "shop",
            "database.hostname": postgres.address().ip(),
            "database.port": postgres.address().port(),
            "database.user": "app",
            "database.password": Postgres::PASSWORD,
            "database.dbname": "app",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "key.converter": string,
            "value.converter": string,
        });
        json_patch::merge(&mut connector, &patch);
        connector
    }

    /// A worker that is not yet started.
    pub async fn new(kafka: &Kafka) -> Result<Self> {
        Self::with_settings(kafka, &[], tools::QUICK_JVM).await
    }

    /// Like [`new`](Self::new). `settings` override the worker's, and `jvm` is all the JVM's options.
    pub async fn with_settings(
        kafka: &Kafka,
        settings: &[(&str, &str)],
        jvm: &[&str],
    ) -> Result<Self> {
        let (port, scratch) = (Port::reserve()?, Scratch::new("debezium")?);
        let mut properties = format!(
            "bootstrap.servers={}\n\
             listeners=http://{}\n\
             plugin.path={}\n\
             plugin.discovery=service_load\n\
             offset.storage.file.filename=offsets\n\
             key.converter=org.apache.kafka.connect.json.JsonConverter\n\
             value.converter=org.apache.kafka.connect.json.JsonConverter\n",
            kafka.bootstrap(),
            port.address(),
            tools::debezium().await?.display(),
        );
        properties.extend(settings.iter().map(|(name, value)| format!("{name}={value}\n")));
        scratch.write("worker.properties", properties)?;
        let command = tools::kafka_with(jvm).await?;
        Ok(Self { process: None, command, port, scratch })
    }

    /// Starts the worker with these connectors, and returns at once; see [`streams`](Self::streams).
    pub fn start(&mut self, connectors: &[&Value]) -> Result<()> {
        ensure!(self.process.is_none(), "Kafka Connect is already running");
        let mut command = Command::new(self.command.get_program());
        command.current_dir(self.scratch.path()).args(self.command.get_args());
        command.args(["org.apache.kafka.connect.cli.ConnectStandalone", "worker.properties"]);
        for (number, connector) in connectors.iter().enumerate() {
            command.arg(self.scratch.write(format!("{number}.json"), connector.to_string())?);
        }
        self.process =
            Some(Process::spawn("Kafka Connect", &mut command, &self.scratch.join("log"))?);
        Ok(())
    }

    /// Has the running worker start a connector.
    pub async fn add(&self, connector: &Value) -> Result<()> {
        let name = connector["name"].as_str().context("the connector has no name")?;
        let path = format!("{name}/config");
        let attempt = || self.rest("PUT", &path, connector.clone());
        self.process()?.until("it takes the connector", attempt).await.map(drop)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        self.rest("DELETE", name, Value::Null).await.map(drop)
    }

    /// Waits until a connector has made its snapshot and streams from `slot`.
    pub async fn streams(&self, postgres: &Postgres, slot: &str) -> Result<()> {
        let query = format!(
            "SELECT EXISTS (SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
                            WHERE slot_name = '{slot}' AND state = 'streaming')"
        );
        let streams = || async {
            ensure!(postgres.value::<bool>(&query).await?, "nothing does");
            Ok(())
        };
        // On a busy machine a JVM can take over a minute to start.
        self.process()?
            .until_within(&format!("it streams from {slot}"), 3 * DEADLINE, streams)
            .await
    }

    /// Sends SIGTERM, at which the worker stores its offsets, and waits until it is gone.
    pub async fn stop(&mut self) -> Result<()> {
        self.process()?.signal(Signal::SIGTERM)?;
        self.process()?.exited(DEADLINE).await?;
        self.process = None;
        Ok(())
    }

    /// Calls the REST API at `/connectors/PATH`. The body and the answer are null where there is none.
    pub async fn rest(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}/connectors/{path}", self.port.address()))
            .header("Content-Type", "application/json")
            .body(if body.is_null() { String::new() } else { body.to_string() })?;
        let exchange = async {
            let client = Client::builder(TokioExecutor::new()).build_http();
            let (head, body) = client.request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(
                head.status.is_success(),
                "{}: {}",
                head.status,
                String::from_utf8_lossy(&body)
            );
            Ok(if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? })
        };
        timeout(DEADLINE, exchange).await?.with_context(|| format!("{method} /connectors/{path}"))
    }

    /// The JVM, for its process id and its log.
    pub fn process(&self) -> Result<&Process> {
        self.process.as_ref().context("Kafka Connect is not running")
    }
}
