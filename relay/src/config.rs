//! The manifest and the Secrets beside it, from files.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process,
};

use outbox_crds::{
    Owner, Pipeline, Problem, Reason, Reference, Secrets, manifest, relay::TOKEN_FILE,
};
use outbox_identity::{Account, Hosts, Origin};
use outbox_wire::{Access, ConnectOptions};

pub const PROGRAM: &str = "outbox-relay";

/// PostgreSQL cuts a longer `application_name`.
const MAX_NAME_BYTES: usize = 63;

pub struct Config {
    pub pipeline: Pipeline,
    pub revision: String,
    /// Gets the tokens for every `identity`.
    pub account: Account,
    /// From the manifest. A file of the same name and key takes precedence.
    own_secrets: Secrets,
    secrets_dir: PathBuf,
    access: Access,
}

impl Config {
    /// A `managed` relay runs for the operator, on a manifest by someone who may use only the namespace.
    /// It sends tokens only to those hosts.
    pub fn load(file: &Path, secrets_dir: &Path, managed: Option<Hosts>) -> Result<Self, Problem> {
        let text = File::open(file)
            .and_then(|file| io::read_to_string(file.take(manifest::MAX_BYTES as u64 + 1)))
            .map_err(|error| {
                Problem::new(
                    Reason::InvalidSpec,
                    format!("cannot read {}: {error}", file.display()),
                )
                .with_remedy("Give the path of a UTF-8 file with an OutboxPipeline.")
            })?;
        let mut pipeline = Pipeline::locate(&manifest::parse(&text)?)?;
        outbox_records::check(&pipeline)?;
        if managed.is_some() {
            pipeline.spec.postgres.owner = None;
        } else {
            // A file exported from a cluster must not pass for the pipeline that runs there.
            pipeline.owner.uid.clear();
        }
        Ok(Self {
            own_secrets: manifest::secrets(&text, &pipeline)?,
            pipeline,
            revision: manifest::revision(&text),
            secrets_dir: secrets_dir.into(),
            access: if managed.is_some() { Access::Restricted } else { Access::Local },
            account: Account::new(
                Origin::Own { token_file: secrets_dir.join(TOKEN_FILE) },
                managed,
            ),
        })
    }

    /// Reads the files as they are now, since they change when credentials are rotated.
    pub fn secrets(&self) -> Result<Secrets, Problem> {
        let mut secrets = self.own_secrets.clone();
        let spec = &self.pipeline.spec;
        for reference in
            BTreeSet::from_iter([Reference::all(spec)?, Reference::postgres(spec)?].concat())
        {
            let directory = self.secrets_dir.join(reference.directory());
            let mut read = || {
                for entry in fs::read_dir(&directory)? {
                    let key = entry?.file_name().to_string_lossy().into_owned();
                    if reference.selects(&key) {
                        secrets.insert(&reference, &key, fs::read(directory.join(&key))?);
                    }
                }
                Ok::<_, io::Error>(())
            };
            let unread = read().err().map_or(String::new(), |error| format!(" ({error})"));
            secrets.require(&[reference]).map_err(|mut problem| {
                problem.cause = format!("{} in {}{unread}", problem.cause, directory.display());
                match (problem.reason, self.access) {
                    (Reason::SecretMissing, Access::Local) => {
                        problem.with_remedy("Write it to a file there, or correct --secrets-dir.")
                    }
                    _ => problem,
                }
            })?;
        }
        Ok(secrets)
    }

    pub fn connect_options(&self, secrets: &Secrets) -> Result<ConnectOptions, Problem> {
        let spec = &self.pipeline.spec.postgres;
        let name = application_name(&self.pipeline.owner, env::var("POD_NAME").ok());
        ConnectOptions::new(spec, secrets, self.access, &name)?.with_account(spec, &self.account)
    }
}

/// Tells this process from every other relay. A Pod's name begins with its pipeline's, and its end is its own.
fn application_name(Owner { namespace, name, .. }: &Owner, pod: Option<String>) -> String {
    let whole = format!(
        "{PROGRAM} {namespace}/{}",
        pod.unwrap_or_else(|| format!("{name} {}", process::id()))
    );
    if whole.len() <= MAX_NAME_BYTES {
        return whole;
    }
    let end = &whole[whole.ceil_char_boundary(whole.len() - 16)..];
    format!("{}~{end}", &whole[..whole.floor_char_boundary(MAX_NAME_BYTES - 1 - end.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_relay_has_an_application_name_of_its_own_however_long_its_pipelines() {
        let name = |namespace: &str, pod: &str| {
            let owner =
                Owner { namespace: namespace.into(), name: "orders".into(), uid: String::new() };
            application_name(&owner, Some(format!("orders-relay-5d9c7b6f48-{pod}")))
        };
        assert_eq!(name("shop", "x2x7k"), "outbox-relay shop/orders-relay-5d9c7b6f48-x2x7k");
        let [one, other] = ["x2x7k", "q8w4z"].map(|pod| name(&"n".repeat(63), pod));
        assert!(one != other && one.len() == MAX_NAME_BYTES && one.starts_with(PROGRAM));
    }
}
