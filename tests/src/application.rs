//! A process that uses one of the clients, with its logic in the test's database.

use std::process::{Command, ExitStatus};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{DEADLINE, Process, Scratch, tools};

/// Whose client an [`Application`] uses.
#[derive(Clone, Copy, Debug)]
pub enum Language {
    Rust,
    TypeScript,
}

/// A writer or a consumer, killed when dropped. To restart it, start another.
#[derive(Debug)]
pub struct Application {
    process: Process,
    _scratch: Scratch,
}

impl Application {
    /// Over and over, in one transaction, calls `change(OUT key text, OUT payload jsonb, OUT trace
    /// text, OUT keep bool)` and writes an event in that trace. It commits if `keep` is true.
    pub async fn writer(
        language: Language,
        uri: &str,
        (schema, table): (&str, &str),
        aggregate_type: &str,
    ) -> Result<Self> {
        let role = json!({
            "role": "writer", "uri": uri, "schema": schema, "table": table,
            "aggregateType": aggregate_type,
        });
        Self::start(language, &role).await
    }

    /// Calls `handle(id bytea, value text, trace text)` for each record, in a group named after the
    /// topic. Where that fails, the value `swallow` ignores the error, and `roll back` answers it
    /// with ROLLBACK. `patch` is merged into the settings below.
    pub async fn consumer(
        language: Language,
        uri: &str,
        bootstrap: &str,
        topic: &str,
        patch: Value,
    ) -> Result<Self> {
        let mut role = json!({
            "role": "consumer", "uri": uri, "topic": topic, "retentionMs": 3_600_000,
            "kafka": {
                "bootstrap.servers": bootstrap,
                "group.id": topic,
                "auto.commit.interval.ms": "200",
                "heartbeat.interval.ms": "500",
            },
        });
        json_patch::merge(&mut role, &patch);
        Self::start(language, &role).await
    }

    async fn start(language: Language, role: &Value) -> Result<Self> {
        let mut command = match language {
            Language::Rust => Command::new(tools::built("outbox-application")?),
            Language::TypeScript => {
                let mut node = tools::typescript("node").await?;
                node.arg("test/application.ts");
                node
            }
        };
        command.env("APPLICATION", role.to_string());
        let (name, scratch) = (format!("the {language:?} {}", role["role"]), Scratch::new("app")?);
        let process = Process::spawn(&name, &mut command, &scratch.join("log"))?;
        Ok(Self { process, _scratch: scratch })
    }

    /// Waits until its log holds `text` this many times.
    pub async fn logged(&self, text: &str, times: usize) -> Result<()> {
        self.process
            .until(&format!("it logs {text:?} {times} times"), || async {
                ensure!(self.log().matches(text).count() >= times, "it has not");
                Ok(())
            })
            .await
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGTERM, and does not wait.
    pub fn ask_to_stop(&self) -> Result<()> {
        self.process.signal(Signal::SIGTERM)
    }

    /// Sends SIGTERM, and fails unless it then exits with success.
    pub async fn terminate(&self) -> Result<()> {
        self.ask_to_stop()?;
        let status = self.exited().await?;
        ensure!(status.success(), "after SIGTERM it ended with {status}");
        Ok(())
    }

    /// Sends SIGKILL, and waits until it is gone. Fails if it had ended by itself.
    pub async fn kill(&self) -> Result<()> {
        self.process.signal(Signal::SIGKILL)?;
        self.exited().await.map(drop)
    }

    pub async fn exited(&self) -> Result<ExitStatus> {
        self.process.exited(DEADLINE).await
    }
}
