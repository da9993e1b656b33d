//! Tokens by OAuth 2's client credentials grant, for what librdkafka does not log in to.

use std::time::{Duration, Instant};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use outbox_crds::{Problem, Reason, Secret, Secrets, spec::OAuthSpec};
use outbox_http::{Client, Request, StatusCode, Trust};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{Claims, token_service::error_code};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Of a token that does not tell its own.
const USUAL_LIFETIME_SECONDS: i64 = 300;
const LONGEST_LIFETIME_SECONDS: i64 = 86_400;

pub struct OAuthClient {
    http: Client,
    endpoint: String,
    authorization: Secret,
    form: String,
    /// With the time to renew it at.
    token: Mutex<Option<(Secret, Instant)>>,
}

/// The header `Authorization` for HTTP's Basic scheme.
pub fn basic_authorization(user: &Secret, password: &Secret) -> Secret {
    let pair = format!("{}:{}", user.expose(), password.expose());
    Secret::new(format!("Basic {}", STANDARD.encode(pair)))
}

impl OAuthClient {
    pub fn new(spec: &OAuthSpec, secrets: &Secrets) -> Result<Self, Problem> {
        let roots = secrets.authorities(&spec.ca)?;
        let trust = Trust { roots: roots.as_deref(), ..Trust::default() };
        let http = Client::trusting(trust, TIMEOUT).map_err(|error| {
            Problem::new(Reason::InvalidSecret, format!("kafka.sasl.oauth.ca is unusable: {error}"))
        })?;
        let (id, secret) =
            (secrets.value(&spec.client_id)?, secrets.key(&spec.client_secret.secret_key_ref)?);
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(spec.scope.iter().map(|scope| ("scope", scope)))
            .finish();
        let authorization = basic_authorization(&id, &secret);
        Ok(Self {
            http,
            endpoint: spec.token_endpoint.clone(),
            authorization,
            form,
            token: Mutex::default(),
        })
    }

    /// One that has a fifth of its life left.
    pub async fn token(&self) -> Result<Secret, Problem> {
        let fresh = self.token.lock().await.clone().filter(|(_, until)| Instant::now() < *until);
        if let Some((token, _)) = fresh {
            return Ok(token);
        }
        let (token, lifetime) = self.request().await?;
        *self.token.lock().await = Some((token.clone(), Instant::now() + lifetime * 4 / 5));
        Ok(token)
    }

    /// For a token that a server has refused.
    pub async fn forget(&self) {
        *self.token.lock().await = None;
    }

    async fn request(&self) -> Result<(Secret, Duration), Problem> {
        let failed = |reason, what: String| {
            Problem::new(reason, format!("the token endpoint {what}"))
                .with_remedy("Check kafka.sasl.oauth, its Secret and the token endpoint.")
        };
        let request = Request::post(&self.endpoint)
            .header("authorization", self.authorization.expose())
            .header("content-type", "application/x-www-form-urlencoded")
            .body(Bytes::from(self.form.clone()))
            .map_err(|_| failed(Reason::InvalidSpec, "is no URL".into()))?;
        let answer = self.http.send(request).await.map_err(|error| {
            failed(Reason::TokenUnavailable, format!("cannot be reached: {}", error.root_cause()))
        })?;
        let (status, granted) =
            (answer.status(), serde_json::from_slice::<Value>(answer.body()).unwrap_or_default());
        let Some(token) = granted["access_token"].as_str().filter(|_| status == StatusCode::OK)
        else {
            let is_refusal = [400, 401, 403].contains(&status.as_u16());
            let code = error_code(answer.body()).unwrap_or_else(|| "no token".into());
            let reason = if is_refusal { Reason::TokenRefused } else { Reason::TokenUnavailable };
            return Err(failed(reason, format!("answered {status}, with {code}")));
        };
        let token = Secret::new(token);
        let by_claims =
            || Some(Claims::of(&token)?.expires_at?.saturating_sub(Timestamp::now().as_second()));
        let seconds =
            granted["expires_in"].as_i64().or_else(by_claims).unwrap_or(USUAL_LIFETIME_SECONDS);
        Ok((token, Duration::from_secs(seconds.clamp(0, LONGEST_LIFETIME_SECONDS).unsigned_abs())))
    }
}
