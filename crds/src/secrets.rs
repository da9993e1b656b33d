//! The Secrets and ConfigMaps that a spec refers to, whether they came from the API or from files.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use crate::{
    Problem, Reason,
    spec::{
        CaSource, ClientCertificate, KafkaSpec, Login, PipelineSpec, SecretKeyRef, TlsSpec,
        ValueSource,
    },
};

/// Text that `Debug` hides.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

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
            all.push(Self::of_key(&owner.password.secret_key_ref));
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

    fn secret(name: &str, key: &str) -> Self {
        Self { store: Store::Secret, name: name.to_owned(), key: Some(key.to_owned()) }
    }

    fn of_key(source: &SecretKeyRef) -> Self {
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
        match kafka.sasl.as_ref().map(|sasl| sasl.login()).transpose()? {
            None => {}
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

    fn of_ca(source: &CaSource) -> Result<Self, Problem> {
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

/// The contents of references.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(BTreeMap<(Store, String, String), Vec<u8>>);

impl Secrets {
    pub fn insert(&mut self, object: &Reference, key: &str, content: Vec<u8>) {
        self.0.insert((object.store, object.name.clone(), key.to_owned()), content);
    }

    pub fn value(&self, source: &ValueSource) -> Result<Secret, Problem> {
        match &source.secret_key_ref {
            Some(key) => self.key(key),
            None => Ok(Secret::new(source.value.clone().unwrap_or_default())),
        }
    }

    /// The text of a key, less the line ending that `echo` or an editor left.
    pub fn key(&self, source: &SecretKeyRef) -> Result<Secret, Problem> {
        let text = self.text(&Reference::of_key(source))?;
        Ok(Secret::new(text.trim_end_matches(['\r', '\n'])))
    }

    /// The authorities as one PEM text, or `None` for the system's.
    pub fn authorities(&self, sources: &[CaSource]) -> Result<Option<String>, Problem> {
        let read = |source| {
            let reference = Reference::of_ca(source)?;
            let text = self.text(&reference)?;
            // librdkafka takes an empty setting for none, and would trust the system's roots.
            if text.trim().is_empty() {
                let cause = format!("{reference} holds no certificate");
                return Err(Problem::new(Reason::InvalidSecret, cause));
            }
            Ok(text)
        };
        let texts = sources.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        Ok((!texts.is_empty()).then(|| texts.join("\n")))
    }

    /// The certificate chain and its private key, in PEM.
    pub fn identity(&self, source: &ClientCertificate) -> Result<(String, Secret), Problem> {
        let text = |key| self.text(&Reference::secret(&source.secret_name, key));
        Ok((text(&source.cert_key)?, Secret::new(text(&source.key_key)?)))
    }

    /// Fails on the first reference that has no content.
    pub fn require(&self, references: &[Reference]) -> Result<(), Problem> {
        references.iter().try_for_each(|reference| self.text(reference).map(drop))
    }

    /// The certificates in a reference's keys and nothing else of them, so that it may be shown.
    pub fn certificates(&self, reference: &Reference) -> String {
        const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
        const END: &str = "-----END CERTIFICATE-----";
        let text = self.text(reference).unwrap_or_default();
        let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
        let whole = bodies.filter(|body| !body.contains('-'));
        whole.map(|body| format!("{BEGIN}{body}{END}\n")).collect()
    }

    fn text(&self, reference: &Reference) -> Result<String, Problem> {
        let contents: Vec<&[u8]> = (self.0.iter())
            .filter(|((store, name, key), _)| {
                *store == reference.store && *name == reference.name && reference.selects(key)
            })
            .map(|(_, content)| content.as_slice())
            .collect();
        if contents.is_empty() {
            return Err(Problem::new(Reason::SecretMissing, format!("there is no {reference}")));
        }
        String::from_utf8(contents.join(&b'\n')).map_err(|_| {
            Problem::new(Reason::InvalidSecret, format!("{reference} is not UTF-8 text"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_final_line_ending_is_not_part_of_a_value() {
        let source = SecretKeyRef { name: "app".into(), key: "password".into() };
        let mut secrets = Secrets::default();
        assert_eq!(secrets.key(&source).unwrap_err().reason, Reason::SecretMissing);
        secrets.insert(&Reference::of_key(&source), "password", b" pass word \r\n".to_vec());
        let secret = secrets.key(&source).unwrap();
        assert_eq!((secret.expose(), format!("{secret:?}").as_str()), (" pass word ", "[hidden]"));
    }

    #[test]
    fn with_no_key_every_ca_certificate_is_trusted_and_nothing_else() {
        let tls: TlsSpec = serde_json::from_str(r#"{"ca": [{"secretName": "ca"}]}"#).unwrap();
        let reference = Reference::of_ca(&tls.ca[0]).unwrap();
        let mut secrets = Secrets::default();
        for key in ["ca.crt", "ca-2027.crt", "ca.key", "tls.crt"] {
            secrets.insert(&reference, key, key.into());
        }
        assert_eq!(secrets.authorities(&tls.ca).unwrap().unwrap(), "ca-2027.crt\nca.crt");
    }

    #[test]
    fn an_empty_authority_does_not_mean_the_systems() {
        let tls: TlsSpec = serde_json::from_str(r#"{"ca": [{"secretName": "ca"}]}"#).unwrap();
        let mut secrets = Secrets::default();
        secrets.insert(&Reference::of_ca(&tls.ca[0]).unwrap(), "ca.crt", Vec::new());
        assert_eq!(secrets.authorities(&tls.ca).unwrap_err().reason, Reason::InvalidSecret);
    }

    #[test]
    fn a_reference_cannot_leave_the_secrets_directory() {
        for (name, key) in [("..", "passwd"), ("/etc", "passwd"), ("app", "../x"), ("", "x")] {
            let problem = Reference::checked(vec![Reference::secret(name, key)]).unwrap_err();
            assert_eq!(problem.reason, Reason::InvalidSpec);
        }
    }
}
