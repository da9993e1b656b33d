//! What each release left behind, for every later one to open. See docs/development.md.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::tools;

fn root() -> PathBuf {
    tools::repository().join("tests/fixtures/upgrade")
}

/// The directory of each release.
pub fn all() -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root())? {
        found.push(entry?.path());
    }
    ensure!(!found.is_empty(), "{} is empty", root().display());
    Ok(found)
}

/// The directory of this version, if `make fixture` has asked for it to be written.
pub fn requested() -> Result<Option<PathBuf>> {
    if env::var_os("OUTBOX_FIXTURE").is_none() {
        return Ok(None);
    }
    let directory = root().join(env!("CARGO_PKG_VERSION"));
    fs::create_dir_all(&directory)?;
    Ok(Some(directory))
}
