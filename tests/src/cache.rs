//! What is installed or built once, and shared by every checkout on the machine.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

pub(crate) fn directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let directory = variable("OUTBOX_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("outbox-operator")))
        .or_else(|| Some(env::home_dir()?.join(".cache/outbox-operator")))
        .context("there is no home directory; set OUTBOX_CACHE")?;
    fs::create_dir_all(&directory).with_context(|| format!("creating {}", directory.display()))?;
    Ok(directory.canonicalize()?)
}

/// Excludes other threads and processes until the file is dropped.
pub(crate) async fn lock(name: &str) -> Result<File> {
    let file = File::create(directory()?.join(format!(".{name}.lock")))?;
    Ok(tokio::task::spawn_blocking(|| file.lock().map(|()| file)).await??)
}

/// A short digest for file names.
pub(crate) fn digest(text: &str) -> String {
    // A test's first use of OpenSSL, which would else be torn down at exit under librdkafka's threads.
    openssl::init();
    hex::encode(&openssl::sha::sha256(text.as_bytes())[..4])
}

/// A directory that `build` fills on first use. A changed `recipe` makes another.
pub(crate) async fn entry<F>(
    name: &str,
    recipe: &str,
    build: impl FnOnce(PathBuf) -> F,
) -> Result<PathBuf>
where
    F: Future<Output = Result<()>>,
{
    let name = format!("{name}-{}", digest(recipe));
    let path = directory()?.join(&name);
    let marker = path.join(".complete");
    let _lock = lock(&name).await?;
    if !marker.exists() {
        eprintln!("preparing {}", path.display());
        // Built in place, since a conda prefix cannot be moved.
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        fs::create_dir(&path)?;
        build(path.clone()).await.with_context(|| format!("preparing {name}"))?;
        fs::write(marker, recipe)?;
    }
    Ok(path)
}
