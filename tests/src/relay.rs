//! The built `outbox-relay`, run as a user would run it without Kubernetes.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::time::timeout;

use crate::process::finish;
use crate::{DEADLINE, Finished, Manifest, Port, Process, Scratch, tools};

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// One process of `outbox-relay run`, killed when dropped. To restart it, start another.
#[derive(Debug)]
pub struct Relay {
    process: Process,
    port: Port,
    scratch: Scratch,
}

impl Relay {
    /// Starts a relay and returns at once; see [`ready`](Self::ready).
    pub fn start(manifest: &Manifest) -> Result<Self> {
        Self::start_with(manifest, |command| command)
    }

    /// Like [`start`](Self::start), with more arguments or environment variables.
    pub fn start_with(
        manifest: &Manifest,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Self> {
        let (port, scratch) = (Port::reserve()?, Scratch::new("relay")?);
        let mut command = command("run", manifest, &scratch)?;
        adjust(command.args(["--listen", &port.address().to_string()]));
        let name = format!("the relay at {}", port.address());
        let process = Process::spawn(&name, &mut command, &scratch.join("log"))?;
        Ok(Self { process, port, scratch })
    }

    /// Runs `outbox-relay check` to its end.
    pub async fn check(manifest: &Manifest) -> Result<Finished> {
        Self::once("check", manifest, &[]).await
    }

    /// Runs `outbox-relay task FILE --secrets-dir DIR ARGUMENTS...` to its end.
    pub async fn task(manifest: &Manifest, arguments: &[&str]) -> Result<Finished> {
        Self::once("task", manifest, arguments).await
    }

    async fn once(subcommand: &str, manifest: &Manifest, arguments: &[&str]) -> Result<Finished> {
        let scratch = Scratch::new("relay")?;
        let mut command = command(subcommand, manifest, &scratch)?;
        let finished = timeout(2 * DEADLINE, finish(command.args(arguments), Stdio::null())).await;
        finished.with_context(|| format!("outbox-relay {subcommand} did not end"))?
    }

    /// Replaces one key of a Secret under the running relay, as the kubelet would.
    pub fn set_secret(&self, name: &str, key: &str, value: &str) -> Result<()> {
        write_secret(&self.scratch, name, key, value)
    }

    /// The status code and body of a GET, such as of `/healthz` or `/readyz`.
    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        let uri = format!("http://{}{path}", self.port.address()).parse()?;
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let exchange = async {
            let (head, body) = client.get(uri).await?.into_parts();
            let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
            Ok((head.status.as_u16(), body))
        };
        timeout(HTTP_TIMEOUT, exchange).await.with_context(|| format!("no answer to GET {path}"))?
    }

    /// The answer of `/status`.
    pub async fn status(&self) -> Result<Value> {
        let (code, body) = self.get("/status").await?;
        serde_json::from_str(&body).with_context(|| format!("/status answered {code} {body:?}"))
    }

    /// Waits for a status that `accept`s, and returns it. An error shows the last status and the log.
    pub async fn until(&self, what: &str, accept: impl Fn(&Value) -> bool) -> Result<Value> {
        self.process
            .until(what, || async {
                let status = self.status().await?;
                ensure!(accept(&status), "its status is {status:#}");
                Ok(status)
            })
            .await
    }

    /// Waits until `Ready` is true, and returns that condition.
    pub async fn ready(&self) -> Result<Value> {
        self.until_condition("Ready", "status", "True").await
    }

    /// Waits until `Ready` is false, and returns that condition.
    pub async fn not_ready(&self) -> Result<Value> {
        self.until_condition("Ready", "status", "False").await
    }

    /// Waits until the condition of type `kind` has this reason, and returns that condition.
    pub async fn condition(&self, kind: &str, reason: &str) -> Result<Value> {
        self.until_condition(kind, "reason", reason).await
    }

    /// Waits until its role is `Leader`, `Standby` or `Starting`, and returns the status.
    pub async fn role(&self, role: &str) -> Result<Value> {
        self.until(&format!("its role is {role}"), |status| status["role"] == role).await
    }

    async fn until_condition(&self, kind: &str, field: &str, value: &str) -> Result<Value> {
        let what = format!("the {field} of {kind} is {value}");
        let status = self.until(&what, |status| condition(status, kind)[field] == value).await?;
        Ok(condition(&status, kind).clone())
    }

    /// Waits until its log holds `text`.
    pub async fn logged(&self, text: &str) -> Result<()> {
        self.process
            .until(&format!("it logs {text:?}"), || async {
                ensure!(self.log().contains(text), "it has not");
                Ok(())
            })
            .await
    }

    /// All that it has written to standard error and standard output.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGTERM, and fails unless it then exits with success.
    pub async fn terminate(&self) -> Result<()> {
        self.process.signal(Signal::SIGTERM)?;
        let status = self.exited().await?;
        ensure!(status.success(), "after SIGTERM the relay ended with {status}");
        Ok(())
    }

    /// Sends SIGKILL, and waits until it is gone.
    pub async fn kill(&self) -> Result<()> {
        self.process.signal(Signal::SIGKILL)?;
        self.exited().await.map(drop)
    }

    /// Sends SIGSTOP.
    pub fn freeze(&self) -> Result<()> {
        self.process.signal(Signal::SIGSTOP)
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) -> Result<()> {
        self.process.signal(Signal::SIGCONT)
    }

    /// Waits until it exits.
    pub async fn exited(&self) -> Result<ExitStatus> {
        self.process.exited(DEADLINE).await
    }

    /// For other signals, and its process id.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The most memory that the running relay has had resident, in bytes. Linux only.
    pub fn peak_memory(&self) -> Result<u64> {
        self.process.ensure_running()?;
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.context("the kernel reports no VmHWM")?.trim().parse::<u64>()? * 1024)
    }
}

/// The condition of type `kind` in a status, or null.
pub(crate) fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn command(subcommand: &str, manifest: &Manifest, scratch: &Scratch) -> Result<Command> {
    for (name, keys) in &manifest.secrets {
        for (key, value) in keys {
            write_secret(scratch, name, key, value)?;
        }
    }
    let mut command = Command::new(tools::built("outbox-relay")?);
    command.arg(subcommand).arg(scratch.write("pipeline.yaml", manifest.yaml()?)?);
    command.arg("--secrets-dir").arg(scratch.join("secrets"));
    // A developer's own libpq settings must not steer a test.
    let is_libpq = |name: &OsString| name.as_encoded_bytes().starts_with(b"PG");
    for name in std::env::vars_os().map(|(name, _)| name).filter(is_libpq) {
        command.env_remove(name);
    }
    Ok(command)
}

fn write_secret(scratch: &Scratch, name: &str, key: &str, value: &str) -> Result<()> {
    scratch.write(Path::new("secrets").join(name).join(key), value).map(drop)
}
