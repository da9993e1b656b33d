//! What references hold, whether it came from the API or from files.

use std::{collections::BTreeMap, fmt};

use crate::{
    Problem, Reason, Reference, Store,
    spec::{CaSource, ClientCertificate, SecretKeyRef, ValueSource},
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
    use crate::spec::TlsSpec;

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
}
