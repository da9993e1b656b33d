//! A Prometheus server, and `promtool`.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::process::run_with_input;
use crate::{Port, Process, Scratch, http, tools};

/// Scrapes and evaluates twice a second.
#[derive(Debug)]
pub struct Prometheus {
    process: Process,
    port: Port,
    _scratch: Scratch,
}

impl Prometheus {
    pub async fn start(targets: &[SocketAddr], rules: &Path) -> Result<Self> {
        let (scratch, port) = (Scratch::new("prometheus")?, Port::reserve()?);
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [rules],
            "scrape_configs": [{"job_name": "outbox", "static_configs": [{"targets": targets}]}],
        });
        let mut command = Command::new(tools::prometheus().await?.join("prometheus"));
        command.arg("--config.file").arg(scratch.write("config.yaml", config.to_string())?);
        command.arg("--storage.tsdb.path").arg(scratch.join("data"));
        command.arg(format!("--web.listen-address={}", port.address()));
        let process = Process::spawn("prometheus", &mut command, &scratch.join("log"))?;
        Ok(Self { process, port, _scratch: scratch })
    }

    /// The `data` of an answer of the HTTP API, such as to `rules`.
    pub async fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let escape =
            |text: &str| String::from_iter(text.bytes().map(|byte| format!("%{byte:02x}")));
        let pairs = parameters.iter().map(|(name, value)| format!("{name}={}&", escape(value)));
        let path = format!("/api/v1/{path}?{}", String::from_iter(pairs));
        let (code, body) = http::get(self.port.address(), &path).await?;
        ensure!(code == 200, "{code} {body}");
        Ok(serde_json::from_str::<Value>(&body)?["data"].take())
    }

    /// Waits until a query gives a series whose value is a number.
    pub async fn until(&self, query: &str) -> Result<()> {
        let is_number = |series: &Value| series["value"][1] != "NaN";
        let attempt = || async {
            let data = self.get("query", &[("query", query)]).await?;
            let result = data["result"].as_array().context("no result")?;
            ensure!(result.iter().any(is_number), "it gives {data}");
            Ok(())
        };
        self.process.until(&format!("{query} has data"), attempt).await
    }
}

/// Runs `promtool`, and fails with its complaint.
pub async fn promtool(arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(tools::prometheus().await?.join("promtool"));
    run_with_input(command.args(arguments), input).await
}
