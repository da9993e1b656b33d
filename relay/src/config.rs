//! The manifest and the Secrets beside it, from files.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use outbox_crds::{Pipeline, Problem, Reason, Reference, Secrets, manifest, relay::TOKEN_FILE};
use outbox_identity::{Account, Hosts, Origin};
use outbox_wire::{Access, ConnectOptions};

pub const PROGRAM: &str = "outbox-relay";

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
        ConnectOptions::new(spec, secrets, self.access, PROGRAM)?.with_account(spec, &self.account)
    }
}
