//! Google's access tokens: from the metadata server, or for the key in `GOOGLE_APPLICATION_CREDENTIALS`.

use jiff::Timestamp;
use openssl::{error::ErrorStack, hash::MessageDigest, pkey::PKey, sign::Signer};
use outbox_crds::{Problem, Reason, Secret};
use serde::Deserialize;
use serde_json::json;

use crate::{
    Origin, Token, jwt,
    origin::{read_token, variable},
    token_service::TokenService,
};

pub const METADATA_HOST: &str = "metadata.google.internal";

const CLOUD_SQL_SCOPE: &str = "https://www.googleapis.com/auth/sqlservice.login";
const KAFKA_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub async fn cloud_sql_token(origin: &Origin) -> Result<Token, Problem> {
    Ok(access_token(origin, CLOUD_SQL_SCOPE).await?.0)
}

/// Managed Kafka takes the access token as the third part of something like a JWT.
pub async fn kafka_token(origin: &Origin) -> Result<Token, Problem> {
    let (Token { text, expires_at }, email) = access_token(origin, KAFKA_SCOPE).await?;
    let header = json!({"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"});
    let (now, end) = (Timestamp::now().as_second(), expires_at.as_second());
    let claims = json!({"iss": "Google", "sub": email, "iat": now, "exp": end});
    let parts = [&header.to_string(), &claims.to_string(), text.expose()].map(jwt::part);
    Ok(Token { text: Secret::new(parts.join(".")), expires_at })
}

/// With the address of its account.
async fn access_token(origin: &Origin, scope: &str) -> Result<(Token, String), Problem> {
    if let Origin::Delegated(_) = origin {
        let cause = "Google's metadata server gives a token only to the relay's own Pods";
        return Err(Problem::new(Reason::OwnerNeedsLogin, cause));
    }
    match variable("GOOGLE_APPLICATION_CREDENTIALS") {
        Some(path) => for_key(&path, scope).await,
        None => from_metadata_server(scope).await,
    }
}

async fn from_metadata_server(scope: &str) -> Result<(Token, String), Problem> {
    #[derive(Deserialize)]
    struct Account {
        email: String,
    }
    const FLAVOR: &[(&str, &str)] = &[("metadata-flavor", "Google")];
    let host = variable("GCE_METADATA_HOST").unwrap_or(METADATA_HOST.into());
    let at = |path: &str| {
        TokenService::new(
            "Google's metadata server",
            format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/{path}"),
            "Grant the relay's service account roles/iam.workloadIdentityUser on the Google service account.",
        )
    };
    let (about, tokens) = (at("?recursive=true"), at(&format!("token?scopes={scope}")));
    let Account { email } = about.json(&about.get(FLAVOR).await?)?;
    Ok((tokens.access_token(&tokens.get(FLAVOR).await?)?, email))
}

async fn for_key(path: &str, scope: &str) -> Result<(Token, String), Problem> {
    #[derive(Deserialize)]
    struct Key {
        client_email: String,
        private_key: String,
        private_key_id: Option<String>,
        token_uri: String,
    }
    let unusable = || {
        Problem::new(Reason::IdentityMissing, format!("{path} is not a service account's key"))
            .with_remedy(
                "Give such a key in GOOGLE_APPLICATION_CREDENTIALS, or unset that on Google Cloud.",
            )
    };
    let key: Key = serde_json::from_str(read_token(path)?.expose()).map_err(|_| unusable())?;
    let now = Timestamp::now().as_second();
    let header = json!({"typ": "JWT", "alg": "RS256", "kid": key.private_key_id});
    let claims = json!({
        "iss": key.client_email, "scope": scope, "aud": "https://oauth2.googleapis.com/token",
        "iat": now, "exp": now + 3600,
    });
    let signed = [header, claims].map(|part| jwt::part(part.to_string())).join(".");
    let signature = sign(&key.private_key, &signed).map_err(|_| unusable())?;
    let remedy = "Check that the key and its service account are enabled.";
    let google = TokenService::new("Google's token service", key.token_uri, remedy);
    let assertion = format!("{signed}.{}", jwt::part(signature));
    let form =
        [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)];
    Ok((google.access_token(&google.post(&form).await?)?, key.client_email))
}

fn sign(private_key: &str, text: &str) -> Result<Vec<u8>, ErrorStack> {
    let key = PKey::private_key_from_pem_passphrase(private_key.as_bytes(), b"")?;
    Signer::new(MessageDigest::sha256(), &key)?.sign_oneshot_to_vec(text.as_bytes())
}
