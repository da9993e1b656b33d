//! New data directories.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Postgres, unprivileged};
use crate::cache;
use crate::process::{run, run_with_input};

const INITDB: &[&str] = &[
    "--username=postgres",
    "--auth=reject",
    "--encoding=UTF8",
    "--locale=C",
    "--wal-segsize=1",
    "--no-sync",
];

fn roles_and_database() -> String {
    format!(
        "ALTER ROLE postgres PASSWORD '{}'\n\
         CREATE ROLE app LOGIN REPLICATION PASSWORD '{}'\n\
         CREATE DATABASE app OWNER app\n",
        Postgres::SUPERUSER_PASSWORD,
        Postgres::PASSWORD
    )
}

/// Makes a cluster with nothing in it.
pub(super) async fn initdb(programs: &Path, data: &Path, options: &[&str]) -> Result<()> {
    run(unprivileged(&programs.join("initdb")).args(INITDB).args(options).arg(data)).await.map(drop)
}

/// Makes a cluster with a system identifier of its own.
pub(super) async fn initialize(programs: &Path, data: &Path) -> Result<()> {
    initdb(programs, data, &[]).await?;
    let mut backend = unprivileged(&programs.join("postgres"));
    backend.args(["--single", "-F", "-c", "exit_on_error=on", "-D"]).arg(data).arg("postgres");
    run_with_input(&mut backend, &roles_and_database()).await.map(drop)
}

/// Much faster than [`initialize`], but all copies share a system identifier.
pub(super) async fn copy_template(programs: &Path, data: &Path) -> Result<()> {
    let recipe = format!("{programs:?} {INITDB:?} {}", roles_and_database());
    let template = cache::entry("initdb", &recipe, |directory| async move {
        initialize(programs, &directory.join("data")).await
    });
    copy(&template.await?.join("data"), data).await
}

pub(super) async fn copy(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("cp").arg("-Rp").arg(from).arg(to)).await.map(drop)
}
