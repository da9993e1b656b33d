//! Starting one of the node's servers.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{Process, tools};

/// Runs `name` in the node's directory, to which the paths in `flags` are relative.
/// Its log is `NAME.log` there.
pub(super) async fn start(directory: &Path, name: &str, flags: &[&str]) -> Result<Process> {
    let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", tools::kubernetes().await?.display());
    let mut command = Command::new(name);
    // A developer's proxy settings would lead nowhere.
    command.env_clear().env("PATH", path).current_dir(directory).args(flags);
    Process::spawn(name, &mut command, &directory.join(format!("{name}.log")))
}
