//! A stand-in for the token services of AWS, Azure and Google, whose tokens real servers check at each login.
//! Its programs are in `tests/cloud`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use openssl::base64::encode_block;
use openssl::rsa::Rsa;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::process::run;
use crate::{Identity, Port, Postgres, Process, Scratch, cache, host, http, tools};

const REQUIREMENTS: &str = include_str!("../cloud/requirements.txt");

/// How a process comes by a cloud's credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Irsa,
    PodIdentity,
    Entra,
    GoogleMetadata,
    GoogleKey,
}

impl Flow {
    pub const ALL: [Self; 5] =
        [Self::Irsa, Self::PodIdentity, Self::Entra, Self::GoogleMetadata, Self::GoogleKey];

    pub fn cloud(self) -> &'static str {
        match self {
            Self::Irsa | Self::PodIdentity => "aws",
            Self::Entra => "azure",
            Self::GoogleMetadata | Self::GoogleKey => "google",
        }
    }

    /// As a pipeline's spec has it.
    pub fn identity(self) -> Value {
        let settings =
            if self.cloud() == "aws" { json!({"region": "eu-west-1"}) } else { json!({}) };
        json!({self.cloud(): settings})
    }
}

#[derive(Debug, Deserialize)]
pub struct Seen {
    /// For credentials, each with its method, path, fields and the headers that count.
    pub requests: Vec<Value>,
    pub logins: Vec<Login>,
}

/// A token that a server asked about.
#[derive(Debug, Deserialize)]
pub struct Login {
    pub subject: Option<String>,
    /// In Unix seconds.
    pub expiry: Option<f64>,
    pub refusal: Option<String>,
}

#[derive(Debug)]
pub struct Cloud {
    _process: Process,
    https: Port,
    http: Port,
    ldap: Port,
    scratch: Scratch,
}

impl Cloud {
    /// `authority` has signed `identity`, and each credential lasts for `lifetime`.
    pub async fn start(authority: &str, identity: &Identity, lifetime: Duration) -> Result<Self> {
        let scratch = Scratch::new("cloud")?;
        scratch.write("ca.crt", authority)?;
        scratch.write("server.crt", &identity.certificate)?;
        scratch.write("server.key", &identity.key)?;
        let google_key = Rsa::generate(2048)?;
        scratch.write("google.key", google_key.private_key_to_pem()?)?;
        scratch.write("google.pem", google_key.public_key_to_pem()?)?;
        let [https, http, ldap] = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
        let mut command = script("serve.py").await?;
        command.current_dir(scratch.path()).arg(host().to_string());
        command.args([&https, &http, &ldap].map(|port| port.address().port().to_string()));
        command.arg(lifetime.as_secs().to_string());
        let process = Process::spawn("the cloud", &mut command, &scratch.join("log"))?;
        process.until("it answers", || http::get(http.address(), "/seen")).await?;
        Ok(Self { _process: process, https, http, ldap, scratch })
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.https.address())
    }

    /// Where a broker has a token checked.
    pub(crate) fn checker(&self) -> String {
        format!("http://{}/kafka/token", self.http.address())
    }

    /// The variables that the cloud would give a Pod, but for where its services are.
    pub fn environment(&self, flow: Flow) -> Result<BTreeMap<String, String>> {
        let file = |name: &str, content: String| {
            anyhow::Ok(self.scratch.write(name, content)?.display().to_string())
        };
        let projected = |name: &str, audience: &str| {
            let expiry = jiff::Timestamp::now().as_second() + 3600;
            file(name, unsigned_jwt(&json!({"sub": "relay", "aud": [audience], "exp": expiry})))
        };
        let own = match flow {
            Flow::Irsa => vec![
                ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/relay".into()),
                ("AWS_ROLE_SESSION_NAME", "outbox-relay".into()),
                ("AWS_WEB_IDENTITY_TOKEN_FILE", projected("irsa", "sts.amazonaws.com")?),
            ],
            Flow::PodIdentity => vec![
                (
                    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
                    format!("http://{}/v1/credentials", self.http.address()),
                ),
                (
                    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
                    projected("pod", "pods.eks.amazonaws.com")?,
                ),
            ],
            Flow::Entra => vec![
                ("AZURE_CLIENT_ID", "client".into()),
                ("AZURE_TENANT_ID", "tenant".into()),
                ("AZURE_FEDERATED_TOKEN_FILE", projected("entra", "api://AzureADTokenExchange")?),
            ],
            Flow::GoogleMetadata => Vec::new(),
            Flow::GoogleKey => {
                let key = json!({
                    "type": "service_account",
                    "client_email": "relay@shop.iam.gserviceaccount.com",
                    "private_key": std::fs::read_to_string(self.scratch.join("google.key"))?,
                    "token_uri": self.url("/google/token"),
                });
                vec![("GOOGLE_APPLICATION_CREDENTIALS", file("key.json", key.to_string())?)]
            }
        };
        let roots = self.scratch.join("ca.crt").display().to_string();
        let common = [
            ("AWS_ENDPOINT_URL_STS", self.url("/")),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("AZURE_AUTHORITY_HOST", self.url("/")),
            ("GCE_METADATA_HOST", self.http.address().to_string()),
            ("SSL_CERT_FILE", roots),
        ];
        Ok(common.into_iter().chain(own).map(|(name, value)| (name.into(), value)).collect())
    }

    /// Has the cloud's own library get a credential for PostgreSQL, with no other variables than these.
    pub async fn ask_as_its_maker(
        &self,
        flow: Flow,
        environment: &BTreeMap<String, String>,
    ) -> Result<()> {
        let (mut command, roots) = (script("makers.py").await?, self.scratch.join("ca.crt"));
        command.envs(environment).env("REQUESTS_CA_BUNDLE", &roots).env("AWS_CA_BUNDLE", &roots);
        run(command.arg(flow.cloud())).await.map(drop)
    }

    /// Has `server` take only tokens of `cloud` from each of `roles`, and only over TLS. Others keep their passwords.
    pub async fn guard(&self, server: &Postgres, cloud: &str, roles: &str) -> Result<()> {
        let (host, ldap, port) = (host(), self.ldap.address().port(), server.address().port());
        server
            .set_hba(&format!(
                "hostssl all {roles} all ldap ldapserver={host} ldapport={ldap} ldapprefix=\"{cloud} {host} {port} \"\n\
                 host all {roles} all reject\n\
                 host all all all scram-sha-256"
            ))
            .await
    }

    /// While it is down, every request for a credential gets 503. Tokens are still checked.
    pub async fn set_down(&self, is_down: bool) -> Result<()> {
        let (status, _) =
            http::get(self.http.address(), if is_down { "/down" } else { "/up" }).await?;
        ensure!(status == 200);
        Ok(())
    }

    pub async fn seen(&self) -> Result<Seen> {
        Ok(serde_json::from_str(&http::get(self.http.address(), "/seen").await?.1)?)
    }
}

/// A JWT with no signature.
pub fn unsigned_jwt(claims: &Value) -> String {
    let part = |value: &Value| {
        let text = encode_block(value.to_string().as_bytes());
        text.replace('+', "-").replace('/', "_").replace('=', "")
    };
    format!("{}.{}.", part(&json!({"alg": "none"})), part(claims))
}

/// A Python that has the clouds' own libraries.
pub(crate) async fn python() -> Result<PathBuf> {
    tools::python_with("cloud", REQUIREMENTS).await
}

/// It inherits no variable, so that no library finds a developer's own account.
async fn script(name: &str) -> Result<Command> {
    let mut command = Command::new(python().await?);
    command.env_clear().env("HOME", cache::directory()?).env("AWS_EC2_METADATA_DISABLED", "true");
    command.arg("-B").arg(tools::repository().join("tests/cloud").join(name));
    Ok(command)
}
