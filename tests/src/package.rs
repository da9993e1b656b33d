//! What a user installs, made from the last commit and away from the checkout.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::run;
use crate::{Scratch, cluster, tools};

pub(crate) const PROGRAMS: [&str; 3] = ["outbox-operator", "outbox-relay", "kubectl-outbox"];
pub(crate) const CHART: &str = "chart.tgz";
pub(crate) const IMAGE: &str = "image.tar";

/// A part of the package that the tests were told to use in place of the checkout.
pub(crate) fn chosen(part: &str) -> Option<PathBuf> {
    env::var_os("OUTBOX_TEST_PACKAGE").map(|directory| Path::new(&directory).join(part))
}

/// Fills the directory with the programs, the chart and the image.
pub async fn make(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    let directory = directory.canonicalize()?;
    let scratch = Scratch::new("package")?;
    let clone = scratch.join("clone");
    run(Command::new("git").args(["clone", "--quiet"]).arg(tools::repository()).arg(&clone))
        .await?;

    eprintln!("helm package");
    let mut helm = Command::new(tools::program("helm").await?);
    helm.arg("package").arg(clone.join("charts/outbox-operator"));
    run(helm.arg("--destination").arg(scratch.join("charts"))).await?;
    let chart = fs::read_dir(scratch.join("charts"))?.next().context("helm made no archive")??;
    fs::copy(chart.path(), directory.join(CHART))?;

    eprintln!("cargo install --git");
    let mut cargo = Command::new("cargo");
    cargo.current_dir(scratch.path()).args(["install", "--locked", "--force", "--git"]);
    cargo.arg(format!("file://{}", clone.display())).args(["outbox-relay", "outbox-operator"]);
    // The image has the optimised build.
    cargo.arg("--debug").arg("--target-dir").arg(scratch.join("target"));
    run(cargo.arg("--root").arg(&directory)).await?;

    eprintln!("buildah build");
    cluster::compile_image(&clone, &directory.join(IMAGE)).await
}
