//! How a process proves that it may act as the service account.

use std::{collections::BTreeMap, env, fs, path::PathBuf, sync::Arc};

use futures::future::BoxFuture;
use outbox_crds::{Problem, Reason, Secret};

/// Asks Kubernetes for a token of the service account, for one audience.
pub type RequestToken =
    Arc<dyn Fn(String) -> BoxFuture<'static, Result<Secret, Problem>> + Send + Sync>;

#[derive(Clone)]
pub enum Origin {
    /// The process runs as the account, and has the cloud's usual environment variables.
    Own {
        /// Holds the token for `serviceAccountToken`.
        token_file: PathBuf,
    },
    /// The process has an identity of its own, which must never be used.
    Delegated(Delegation),
}

#[derive(Clone)]
pub struct Delegation {
    /// Those of the service account, which name the cloud's role.
    pub annotations: BTreeMap<String, String>,
    pub request_token: RequestToken,
}

impl Delegation {
    pub(crate) fn annotation(&self, name: &str) -> Option<String> {
        let value = self.annotations.get(name).map(|value| value.trim().to_owned());
        value.filter(|value| !value.is_empty())
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Token files are replaced before they expire, so each use reads them anew.
pub(crate) fn read_token(path: impl Into<PathBuf>) -> Result<Secret, Problem> {
    let path = path.into();
    fs::read_to_string(&path).map(|text| Secret::new(text.trim())).map_err(|error| {
        Problem::new(Reason::IdentityMissing, format!("cannot read {}: {error}", path.display()))
            .with_remedy("Mount the file there, and let the relay's user read it.")
    })
}
