//! kubectl and helm. Each is told the node's kubeconfig, so that it reaches no other cluster.

use std::process::Command;

use anyhow::Result;

use super::{Cluster, node};
use crate::process::run_with_input;

/// The node has put the pinned versions first on `PATH`.
fn command(program: &str) -> Result<Command> {
    let mut command = Command::new(program);
    command.arg("--kubeconfig").arg(node::kubeconfig(&node::directory()?));
    Ok(command)
}

pub(super) fn helm() -> Result<Command> {
    let mut command = command("helm")?;
    command.args(["--namespace", Cluster::SYSTEM]);
    Ok(command)
}

pub(super) async fn kubectl(arguments: &[&str]) -> Result<String> {
    kubectl_with_input(arguments, "").await
}

pub(super) async fn kubectl_with_input(arguments: &[&str], input: &str) -> Result<String> {
    run_with_input(command("kubectl")?.args(arguments), input).await
}

/// For `drop`, which can neither await nor fail.
pub(super) fn kubectl_blocking(namespace: &str, arguments: &[&str]) -> String {
    let output = command("kubectl").and_then(|mut command| {
        command.args(["--request-timeout=20s", "--namespace", namespace]).args(arguments);
        Ok(command.output()?.stdout)
    });
    String::from_utf8_lossy(&output.unwrap_or_default()).into_owned()
}
