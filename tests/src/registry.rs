//! Apicurio, through its copy of Confluent's API, and Confluent's own deserializers, whose programs are in `tests/schemas`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use crate::process::run_with_input;
use crate::{Port, Process, Record, Scratch, host, http, tools};

const REQUIREMENTS: &str = include_str!("../schemas/requirements.txt");
const APICURIO: (&str, &str) = ("apicurio-registry-app", "2.3.1.Final");

/// It keeps its schemas in memory, asks for no login, and checks no compatibility.
#[derive(Debug)]
pub struct Registry {
    process: Process,
    port: Port,
    _scratch: Scratch,
    /// Its database fails two registrations at once.
    registering: Mutex<()>,
}

impl Registry {
    /// Where Confluent's API is.
    pub const PATH: &str = "/apis/ccompat/v6";

    /// The one that this process's tests share. Name subjects with [`unique`](crate::unique), and cause trouble on
    /// a [`Proxy`](crate::Proxy).
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<Result<Registry>> = OnceCell::const_new();
        let started = SHARED.get_or_init(Self::start).await.as_ref();
        started.map_err(|error| anyhow!("the shared registry did not start: {error:#}"))
    }

    async fn start() -> Result<Self> {
        let (port, scratch) = (Port::reserve()?, Scratch::new("registry")?);
        let mut command = Command::new(tools::java().await?.join("lib/jvm/bin/java"));
        command.current_dir(scratch.path()).args(tools::QUICK_JVM);
        command.arg(format!("-Dquarkus.http.host={}", host()));
        command.arg(format!("-Dquarkus.http.port={}", port.address().port()));
        command.arg("-jar").arg(apicurio().await?);
        let process = Process::spawn("the registry", &mut command, &scratch.join("log"))?;
        let registry = Self { process, port, _scratch: scratch, registering: Mutex::default() };
        // The first use loads so many classes that a relay's request could time out.
        let first_use = || async {
            let id = registry.register("warm", ("AVRO", r#"{"type": "int"}"#), &[]).await?;
            let path = format!("{}/subjects/warm/versions/latest", Self::PATH);
            http::get(registry.address(), &path).await.map(|_| id)
        };
        registry.process.until("the registry takes a schema", first_use).await?;
        Ok(registry)
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        format!("http://{}{}", self.address(), Self::PATH)
    }

    /// Adds a version, and gives its id. Each of `references` is a name, and the subject whose first version it means.
    pub async fn register(
        &self,
        subject: &str,
        (kind, schema): (&str, &str),
        references: &[(&str, &str)],
    ) -> Result<u32> {
        let reference = |(name, subject): &(&str, &str)| json!({"name": name, "subject": subject, "version": 1});
        let references = Vec::from_iter(references.iter().map(reference));
        let body = json!({"schemaType": kind, "schema": schema, "references": references});
        let path = format!("{}/subjects/{subject}/versions", Self::PATH);
        let _turn = self.registering.lock().await;
        let (_, answer) = http::post(self.address(), &path, &body).await?;
        let id = serde_json::from_str::<Value>(&answer)?["id"].as_u64();
        Ok(id.with_context(|| format!("registering {subject}: {answer}"))?.try_into()?)
    }

    /// What Confluent's deserializers make of each record's value.
    pub async fn read(&self, records: &[Record]) -> Result<Vec<Value>> {
        let values = Vec::from_iter(records.iter().map(|it| it.value.as_ref().map(hex::encode)));
        Ok(serde_json::from_value(confluent(&["read.py", &self.url()], &json!(values)).await?)?)
    }
}

/// Runs a program of `tests/schemas` with its arguments. It reads JSON and prints JSON.
pub async fn confluent(program: &[&str], input: &Value) -> Result<Value> {
    let mut command = Command::new(python().await?);
    command
        .env_clear()
        .current_dir(tools::repository().join("tests/schemas"))
        .arg("-B")
        .args(program);
    Ok(serde_json::from_str(&run_with_input(&mut command, &input.to_string()).await?)?)
}

/// A Python that has Confluent's client and `protoc`.
pub(crate) async fn python() -> Result<PathBuf> {
    tools::python_with("schemas", REQUIREMENTS).await
}

/// The server's jar.
pub(crate) async fn apicurio() -> Result<PathBuf> {
    let (name, version) = APICURIO;
    let directory =
        tools::maven_archive("apicurio", &format!("io.apicurio:{name}:{version}:tar.gz:all"))
            .await?;
    Ok(directory.join(format!("{name}-{version}-runner.jar")))
}
