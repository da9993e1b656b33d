use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CaSource, Issuer, KafkaIdentity, ProducerSpec, SchemaRegistrySpec, SecretSource, TlsSpec,
    ValueSource, Verify,
};
use crate::Problem;

const ONE_LOGIN: &str = "OAUTHBEARER takes either oauth or identity, and any other mechanism takes username and password";
const EXTENSIONS: &str = "an extension's name has only letters and is not auth, and its value has only printable ASCII with no comma or backslash";
const MIN_RECORD_BYTES: i32 = 1024;

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KafkaSpec {
    /// Brokers to connect to first, as host:port separated by commas.
    pub bootstrap_servers: ValueSource,
    /// Requires TLS. With a clientCertificate, it is mutual TLS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsSpec>,
    /// Logs in with SASL. Without tls, PLAIN and OAUTHBEARER send their credential in the clear.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sasl: Option<SaslSpec>,
    /// Creates a topic that an event needs and Kafka lacks. Existing topics are never changed.
    /// Unset: the brokers' auto.create.topics.enable decides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub create_topics: Option<CreateTopics>,
    /// A record that is larger than this before compression is a bad event, and is not sent. It is for a
    /// service that hangs up on a large request, as Event Hubs does. Unset: learnt by trying.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = MIN_RECORD_BYTES))]
    pub max_record_bytes: Option<i32>,
    /// The registry that has the schemas for record.schema. It is only read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_registry: Option<SchemaRegistrySpec>,
    /// Tuning, under librdkafka's names. No key here can weaken a guarantee or raise the relay's queue limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<ProducerSpec>,
}

impl KafkaSpec {
    /// What the API server checks, for a manifest that never met one.
    pub(crate) fn check(&self) -> Result<(), Problem> {
        if let Some(sasl) = &self.sasl
            && let Login::Token(oauth) = sasl.login()?
        {
            oauth.check()?;
        }
        if self.max_record_bytes.is_some_and(|bytes| bytes < MIN_RECORD_BYTES) {
            let why = format!("it must be at least {MIN_RECORD_BYTES}");
            return Err(Problem::invalid("kafka.maxRecordBytes", why));
        }
        self.schema_registry.as_ref().map_or(Ok(()), SchemaRegistrySpec::check)?;
        self.create_topics.as_ref().map_or(Ok(()), CreateTopics::check)?;
        self.producer.as_ref().map_or(Ok(()), ProducerSpec::check)
    }

    /// For a pipeline with `record.schema`.
    pub fn schema_registry(&self) -> Result<&SchemaRegistrySpec, Problem> {
        self.schema_registry.as_ref().ok_or_else(|| {
            Problem::invalid("record.schema", "it needs a registry")
                .with_remedy("Set kafka.schemaRegistry.url.")
        })
    }

    /// Who vouches for the relay, with `sasl.identity`.
    pub fn issuer(&self) -> Result<Option<Issuer>, Problem> {
        let Some(Login::Identity(identity)) =
            self.sasl.as_ref().map(SaslSpec::login).transpose()?
        else {
            return Ok(None);
        };
        // With the system's roots and no check of the name, any public certificate would pass.
        if !self.tls.as_ref().is_some_and(|tls| tls.verify == Verify::Full || !tls.ca.is_empty()) {
            return Err(Problem::invalid(
                "kafka.sasl.identity",
                "a token goes only over verified TLS",
            )
            .with_remedy("Set kafka.tls: {}. With verify: Ca, also give the authority in ca."));
        }
        identity.issuer().map(Some)
    }
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CreateTopics {
    /// Unset: the brokers' num.partitions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub partitions: Option<i32>,
    /// Unset: the brokers' default.replication.factor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub replication_factor: Option<i32>,
    /// Settings of the topic as text, such as retention.ms: "604800000".
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub config: BTreeMap<String, String>,
}

impl CreateTopics {
    fn check(&self) -> Result<(), Problem> {
        let numbers = [
            ("partitions", self.partitions, 10_000),
            ("replicationFactor", self.replication_factor, 100),
        ];
        match numbers
            .iter()
            .find(|(_, given, most)| given.is_some_and(|n| !(1..=*most).contains(&n)))
        {
            None => Ok(()),
            Some((field, _, most)) => Err(Problem::invalid(
                &format!("kafka.createTopics.{field}"),
                format!("it must be from 1 to {most}"),
            )),
        }
    }
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.mechanism == 'OAUTHBEARER' ? has(self.oauth) != has(self.identity) && !has(self.username) && !has(self.password) : !has(self.oauth) && !has(self.identity) && has(self.username) && has(self.password)").message(ONE_LOGIN))]
#[serde(rename_all = "camelCase")]
pub struct SaslSpec {
    /// OAUTHBEARER takes oauth or identity. The others take username and password.
    #[serde(default)]
    pub mechanism: Mechanism,
    /// The Kafka user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<ValueSource>,
    /// The user's password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<SecretSource>,
    /// Gets tokens with the OAuth 2 client credentials grant, and renews them before they expire.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oauth: Option<OAuthSpec>,
    /// Logs in with a short-lived token of relay.serviceAccountName, in place of oauth. That service account
    /// must permit it, and kafka.tls must verify the brokers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<KafkaIdentity>,
}

/// The fields of a [`SaslSpec`] that its mechanism uses.
pub enum Login<'a> {
    Password { username: &'a ValueSource, password: &'a SecretSource },
    Token(&'a OAuthSpec),
    Identity(&'a KafkaIdentity),
}

impl SaslSpec {
    pub fn login(&self) -> Result<Login<'_>, Problem> {
        let by_token = self.mechanism == Mechanism::OAuthBearer;
        match (by_token, &self.username, &self.password, &self.oauth, &self.identity) {
            (true, None, None, Some(oauth), None) => Ok(Login::Token(oauth)),
            (true, None, None, None, Some(identity)) => Ok(Login::Identity(identity)),
            (false, Some(username), Some(password), None, None) => {
                Ok(Login::Password { username, password })
            }
            _ => Err(Problem::invalid("kafka.sasl", ONE_LOGIN)),
        }
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mechanism {
    #[default]
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "OAUTHBEARER")]
    OAuthBearer,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OAuthSpec {
    /// The https or http URL that issues tokens, which must be JWTs. It may hold no user or password.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^/?#@\s]+([/?]\S*)?$"))]
    pub token_endpoint: String,
    /// The client, sent with its secret by HTTP Basic authentication.
    pub client_id: ValueSource,
    /// The client's secret.
    pub client_secret: SecretSource,
    /// The scopes to ask for, separated by spaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub scope: Option<String>,
    /// SASL extensions to send with each token, such as logicalCluster and identityPoolId for Confluent Cloud.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16))]
    pub extensions: BTreeMap<String, String>,
    /// The authorities to trust for tokenEndpoint, in PEM. Unset: the system's roots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub ca: Vec<CaSource>,
}

impl OAuthSpec {
    fn check(&self) -> Result<(), Problem> {
        let url = &self.token_endpoint;
        let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"));
        let server = rest.and_then(|rest| rest.split(['/', '?']).next()).unwrap_or_default();
        if server.is_empty() || server.contains(['@', '#']) || url.contains(char::is_whitespace) {
            let why = "it must be an https or http URL with no user or password";
            return Err(Problem::invalid("kafka.sasl.oauth.tokenEndpoint", why));
        }
        let is_sendable = |(name, value): (&String, &String)| {
            !["", "auth"].contains(&name.as_str())
                && name.bytes().all(|b| b.is_ascii_alphabetic())
                && !value.is_empty()
                && value.bytes().all(|b| b.is_ascii_graphic() && !b",\\".contains(&b))
        };
        if !self.extensions.iter().all(is_sendable) {
            return Err(Problem::invalid("kafka.sasl.oauth.extensions", EXTENSIONS));
        }
        Ok(())
    }
}
