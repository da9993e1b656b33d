//! The engine's port for a schema registry, on Confluent's API. It sends nothing but GET, and follows no redirect.

use std::{cell::Cell, time::Duration};

use outbox_crds::{
    Problem, Reason, Secret, Secrets,
    spec::{KafkaSpec, OAuthSpec, RegistryAddress, SchemaRegistrySpec, Verify},
};
use outbox_engine::ports::{RegisteredSchema, SchemaRegistry, SchemaText};
use outbox_http::{Bytes, Client, Request, Response, StatusCode, Trust};
use outbox_identity::{OAuthClient, basic_authorization};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 4 << 20;
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// The registry's codes for a subject, a version and a schema that it lacks.
const NOT_FOUND: [u64; 3] = [40401, 40402, 40403];

/// Confluent Cloud's headers, each with the extensions that can give it, in order.
const CONFLUENT_HEADERS: [(&str, &[&str]); 2] = [
    ("target-sr-cluster", &["schemaRegistryCluster", "logicalCluster"]),
    ("confluent-identity-pool-id", &["identityPoolId"]),
];

pub struct Registry {
    http: Client,
    address: RegistryAddress,
    login: Login,
}

enum Login {
    Anonymous,
    Password(Secret),
    /// The token is Kafka's too, so a registry gets it only once it `is_demanded`.
    Token {
        client: Box<OAuthClient>,
        headers: Vec<(&'static str, String)>,
        is_demanded: Cell<bool>,
    },
}

impl Registry {
    pub fn new(kafka: &KafkaSpec, secrets: &Secrets) -> Result<Self, Problem> {
        let spec = kafka.schema_registry()?;
        let address = spec.address(secrets.value(&spec.url)?.expose())?;
        let oauth = kafka.sasl.as_ref().and_then(|sasl| sasl.oauth.as_ref());
        let login = match (&spec.username, &spec.password, oauth) {
            (Some(username), Some(password), _) => {
                let (username, password) =
                    (secrets.value(username)?, secrets.key(&password.secret_key_ref)?);
                Login::Password(basic_authorization(&username, &password))
            }
            (_, _, Some(oauth)) if address.is_private => Login::Token {
                client: Box::new(OAuthClient::new(oauth, secrets)?),
                headers: confluent_headers(oauth),
                is_demanded: Cell::new(false),
            },
            _ => Login::Anonymous,
        };
        Ok(Self { http: client(spec, secrets)?, address, login })
    }

    fn problem(&self, reason: Reason, what: impl AsRef<str>) -> Problem {
        Problem::new(
            reason,
            format!("the schema registry at {} {}", self.address.host, what.as_ref()),
        )
    }

    /// No problem quotes more of an answer than its codes. `wanted` is what a message calls the thing at `path`.
    async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        wanted: &str,
    ) -> Result<Option<T>, Problem> {
        let is_denied = |answer: &Response<Bytes>| {
            [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&answer.status())
        };
        let mut answer = self.send(path).await?;
        if let Login::Token { client, is_demanded, .. } = &self.login
            && is_denied(&answer)
        {
            if is_demanded.replace(true) && answer.status() == StatusCode::UNAUTHORIZED {
                client.forget().await;
            }
            answer = self.send(path).await?;
        }
        let status = answer.status();
        if let (StatusCode::OK, Ok(found)) = (status, serde_json::from_slice(answer.body())) {
            return Ok(Some(found));
        }
        let code = serde_json::from_slice::<Value>(answer.body()).unwrap_or_default()["error_code"]
            .as_u64();
        if status == StatusCode::NOT_FOUND && code.is_some_and(|code| NOT_FOUND.contains(&code)) {
            return Ok(None);
        }
        let detail = code.map_or(String::new(), |code| format!(", with the code {code},"));
        let reason =
            if is_denied(&answer) { Reason::RegistryDenied } else { Reason::RegistryUnreachable };
        let problem =
            self.problem(reason, format!("answered {status}{detail} when asked for {wanted}"));
        Err(match (status.as_u16(), &self.login) {
            (401 | 403, Login::Anonymous) => problem.with_remedy(
                "Set kafka.schemaRegistry.username and password, or kafka.sasl.oauth. Either needs verified TLS to the registry.",
            ),
            (200..=399 | 404, _) => problem.with_remedy(
                "That is not Confluent's API. Correct kafka.schemaRegistry.url, which for Apicurio ends in /apis/ccompat/v7 or v6.",
            ),
            _ => problem,
        })
    }

    async fn send(&self, path: &str) -> Result<Response<Bytes>, Problem> {
        let mut request = Request::get(format!("{}{path}", self.address.url))
            .header("accept", "application/vnd.schemaregistry.v1+json, application/json");
        match &self.login {
            Login::Password(authorization) => {
                request = request.header("authorization", authorization.expose())
            }
            Login::Token { client, headers, is_demanded } if is_demanded.get() => {
                let token = client.token().await.map_err(|problem| {
                    let reason = match problem.reason {
                        Reason::TokenUnavailable => Reason::RegistryUnreachable,
                        _ => Reason::RegistryDenied,
                    };
                    self.problem(reason, format!("wants a token, and {}", problem.cause))
                        .with_remedy(problem.remedy())
                })?;
                request = request.header("authorization", format!("Bearer {}", token.expose()));
                request = headers.iter().fold(request, |it, (name, value)| it.header(*name, value));
            }
            _ => {}
        }
        let unreachable = |why: String| {
            self.problem(Reason::RegistryUnreachable, format!("cannot be reached: {why}"))
        };
        let request = request.body(Bytes::new()).map_err(|error| unreachable(error.to_string()))?;
        self.http.send(request).await.map_err(|error| unreachable(error.root_cause().to_string()))
    }
}

impl SchemaRegistry for Registry {
    async fn version(
        &self,
        subject: &str,
        version: Option<u32>,
    ) -> Result<Option<RegisteredSchema>, Problem> {
        #[derive(Deserialize)]
        struct Answer {
            id: u32,
            version: u32,
            #[serde(flatten)]
            text: SchemaText,
        }
        let version = version.map_or("latest".into(), |number| number.to_string());
        let path =
            format!("/subjects/{}/versions/{version}", utf8_percent_encode(subject, IN_PATH));
        let answer = self.get(&path, &format!("the subject {subject:?}")).await?;
        Ok(answer.map(|Answer { id, version, text }| RegisteredSchema { id, version, text }))
    }

    async fn schema(&self, context: &str, id: u32) -> Result<Option<SchemaText>, Problem> {
        // A registry cannot parse a larger one, and would not say that it lacks it.
        if i32::try_from(id).is_err() {
            return Ok(None);
        }
        let mut path = format!("/schemas/ids/{id}");
        if !context.is_empty() {
            path += &format!("?subject={}", utf8_percent_encode(context, IN_PATH));
        }
        self.get(&path, &format!("the schema {id}")).await
    }

    async fn ping(&self) -> Result<(), Problem> {
        let Err(problem) = self.get::<Vec<String>>("/schemas/types", "its types of schema").await
        else {
            return Ok(());
        };
        // A gateway may let only subjects through. That it lacks one is an answer too.
        self.version("outbox-operator-ping", None).await.map(drop).or(Err(problem))
    }
}

fn client(spec: &SchemaRegistrySpec, secrets: &Secrets) -> Result<Client, Problem> {
    let tls = spec.tls.clone().unwrap_or_default();
    let roots = secrets.authorities(&tls.ca)?;
    let identity =
        tls.client_certificate.as_ref().map(|source| secrets.identity(source)).transpose()?;
    let trust = Trust {
        roots: roots.as_deref(),
        ignores_host_name: tls.verify == Verify::Ca,
        identity: identity.as_ref().map(|(chain, key)| (chain.as_str(), key.expose())),
    };
    let client = Client::trusting(trust, TIMEOUT).map_err(|error| {
        Problem::new(
            Reason::InvalidSecret,
            format!("kafka.schemaRegistry.tls is unusable: {error}"),
        )
    })?;
    Ok(client.with_max_answer(MAX_ANSWER_BYTES))
}

fn confluent_headers(oauth: &OAuthSpec) -> Vec<(&'static str, String)> {
    let header = |(header, extensions): (&'static str, &[&str])| {
        Some((header, extensions.iter().find_map(|name| oauth.extensions.get(*name))?.clone()))
    };
    CONFLUENT_HEADERS.into_iter().filter_map(header).collect()
}
