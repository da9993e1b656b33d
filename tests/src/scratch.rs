//! Temporary directories that go away even when this process is killed.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The parent of this process's directories, and the shell that removes it after our death.
static ROOT: Mutex<Option<(PathBuf, Child)>> = Mutex::new(None);

/// A temporary directory, removed when dropped. `OUTBOX_TEST_KEEP=1` keeps it.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new(name: &str) -> Result<Self> {
        let keep = std::env::var("OUTBOX_TEST_KEEP").as_deref() == Ok("1");
        let parent = if keep { std::env::temp_dir() } else { root()? };
        let directory = tempfile::Builder::new()
            .prefix(&format!("{name}-"))
            .disable_cleanup(keep)
            .tempdir_in(parent)?;
        if keep {
            eprintln!("keeping {}", directory.path().display());
        }
        Ok(Self(directory))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file and its parent directories. A reader sees the old contents or the new.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap_or(self.path()))?;
        let draft = tempfile::NamedTempFile::new_in(self.path())?;
        fs::write(&draft, contents)?;
        draft.persist(&path).with_context(|| format!("writing {}", path.display()))?;
        Ok(path)
    }
}

fn root() -> Result<PathBuf> {
    let mut root = ROOT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((path, _)) = &*root {
        return Ok(path.clone());
    }
    let path = tempfile::Builder::new().prefix("outbox-").tempdir()?.keep();
    // A server that is still dying may add a file, and so fail the first removal.
    let sweeper = Command::new("sh")
        .args(["-c", r#"read -r _; rm -rf "$0" || { sleep 3; rm -rf "$0"; }"#])
        .arg(&path)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    *root = Some((path.clone(), sweeper));
    Ok(path)
}
