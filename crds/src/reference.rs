//! The Secrets and ConfigMaps that a spec refers to.

use std::{fmt, path::PathBuf};

use crate::{
    Problem, Reason,
    spec::{CaSource, KafkaSpec, Login, PipelineSpec, SecretKeyRef, TlsSpec, ValueSource},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Store {
    Secret,
    ConfigMap,
}

/// One key of a Secret or ConfigMap, or all of its CA certificates.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub store: Store,
    pub name: String,
    key: Option<String>,
}

impl Reference {
    /// Everything that the relay needs to read, which `postgres.owner` is not.
    /// No name or key in it can lead out of a directory.
    pub fn all(spec: &PipelineSpec) -> Result<Vec<Self>, Problem> {
        let mut all = Self::of_login(spec)?;
        all.extend(Self::of_kafka(&spec.kafka)?);
        Self::checked(all)
    }

    /// What it takes to connect to PostgreSQL, as the relay's role and as the owner.
    pub fn postgres(spec: &PipelineSpec) -> Result<Vec<Self>, Problem> {
        let mut all = Self::of_login(spec)?;
        if let Some(owner) = &spec.postgres.owner {
            all.extend(Self::of_value("postgres.owner.username", &owner.username)?);
            all.extend(owner.password.iter().map(|source| Self::of_key(&source.secret_key_ref)));
        }
        Self::checked(all)
    }

    fn of_login(spec: &PipelineSpec) -> Result<Vec<Self>, Problem> {
        let postgres = &spec.postgres;
        let mut all = Vec::from_iter(Self::of_value("postgres.uri", &postgres.uri)?);
        if let Some(username) = &postgres.username {
            all.extend(Self::of_value("postgres.username", username)?);
        }
        all.extend(postgres.password.iter().map(|source| Self::of_key(&source.secret_key_ref)));
        if let Some(tls) = &postgres.tls {
            all.extend(Self::of_tls(tls)?);
        }
        Ok(all)
    }

    /// `None` stands for every `ca*.crt`.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Whether `key` of the object is wanted. Others must not be mounted: CA Secrets often hold `ca.key`.
    pub fn selects(&self, key: &str) -> bool {
        match &self.key {
            Some(wanted) => key == wanted,
            None => key.starts_with("ca") && key.ends_with(".crt"),
        }
    }

    /// Where the object's keys are files, below the relay's `--secrets-dir`.
    pub fn directory(&self) -> PathBuf {
        match self.store {
            Store::Secret => PathBuf::from(&self.name),
            // No Secret can have this name.
            Store::ConfigMap => PathBuf::from("_configmaps").join(&self.name),
        }
    }

    fn checked(mut all: Vec<Self>) -> Result<Vec<Self>, Problem> {
        let plain = |text: &str| {
            !matches!(text, "" | ".")
                && !text.starts_with("..")
                && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
        };
        if let Some(odd) =
            all.iter().find(|r| !plain(&r.name) || !r.key.as_deref().is_none_or(plain))
        {
            let cause = format!("{odd}: a name or key has only letters, digits, -, _ and .");
            return Err(Problem::new(Reason::InvalidSpec, cause));
        }
        all.sort();
        all.dedup();
        Ok(all)
    }

    pub(crate) fn secret(name: &str, key: &str) -> Self {
        Self { store: Store::Secret, name: name.to_owned(), key: Some(key.to_owned()) }
    }

    pub(crate) fn of_key(source: &SecretKeyRef) -> Self {
        Self::secret(&source.name, &source.key)
    }

    fn of_value(field: &str, source: &ValueSource) -> Result<Option<Self>, Problem> {
        if source.value.is_some() == source.secret_key_ref.is_some() {
            return Err(Problem::invalid(field, "give either value or secretKeyRef"));
        }
        Ok(source.secret_key_ref.as_ref().map(Self::of_key))
    }

    fn of_kafka(kafka: &KafkaSpec) -> Result<Vec<Self>, Problem> {
        let mut all =
            Vec::from_iter(Self::of_value("kafka.bootstrapServers", &kafka.bootstrap_servers)?);
        if let Some(tls) = &kafka.tls {
            all.extend(Self::of_tls(tls)?);
        }
        if let Some(registry) = &kafka.schema_registry {
            all.extend(Self::of_value("kafka.schemaRegistry.url", &registry.url)?);
            if let Some(username) = &registry.username {
                all.extend(Self::of_value("kafka.schemaRegistry.username", username)?);
            }
            all.extend(registry.password.iter().map(|source| Self::of_key(&source.secret_key_ref)));
            if let Some(tls) = &registry.tls {
                all.extend(Self::of_tls(tls)?);
            }
        }
        match kafka.sasl.as_ref().map(|sasl| sasl.login()).transpose()? {
            None | Some(Login::Identity(_)) => {}
            Some(Login::Password { username, password }) => {
                all.extend(Self::of_value("kafka.sasl.username", username)?);
                all.push(Self::of_key(&password.secret_key_ref));
            }
            Some(Login::Token(oauth)) => {
                all.extend(Self::of_value("kafka.sasl.oauth.clientId", &oauth.client_id)?);
                all.push(Self::of_key(&oauth.client_secret.secret_key_ref));
                all.extend(oauth.ca.iter().map(Self::of_ca).collect::<Result<Vec<_>, _>>()?);
            }
        }
        Ok(all)
    }

    pub(crate) fn of_ca(source: &CaSource) -> Result<Self, Problem> {
        let (store, name) = match (&source.secret_name, &source.config_map_name) {
            (Some(name), None) => (Store::Secret, name),
            (None, Some(name)) => (Store::ConfigMap, name),
            _ => {
                return Err(Problem::invalid("*.ca", "give either secretName or configMapName"));
            }
        };
        Ok(Self { store, name: name.clone(), key: source.key.clone() })
    }

    fn of_tls(tls: &TlsSpec) -> Result<Vec<Self>, Problem> {
        let identity = tls.client_certificate.iter().flat_map(|source| {
            [&source.cert_key, &source.key_key]
                .map(|key| Ok(Self::secret(&source.secret_name, key)))
        });
        tls.ca.iter().map(Self::of_ca).chain(identity).collect()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.as_deref().unwrap_or("ca*.crt");
        write!(f, "key {key:?} of {:?} {:?}", self.store, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_cannot_leave_the_secrets_directory() {
        for (name, key) in [("..", "passwd"), ("/etc", "passwd"), ("app", "../x"), ("", "x")] {
            let problem = Reference::checked(vec![Reference::secret(name, key)]).unwrap_err();
            assert_eq!(problem.reason, Reason::InvalidSpec);
        }
    }
}
