//! JSON Web Tokens, which are read and written here and verified elsewhere.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use outbox_crds::Secret;
use serde::Deserialize;
use serde_json::Value;

/// What a service account's token says of itself.
#[derive(Clone, Debug, Deserialize)]
pub struct Claims {
    #[serde(rename = "sub")]
    pub subject: String,
    #[serde(default)]
    aud: Value,
    /// In Unix seconds.
    #[serde(rename = "exp")]
    pub expires_at: Option<i64>,
}

impl Claims {
    pub fn of(token: &Secret) -> Option<Self> {
        let claims = URL_SAFE_NO_PAD.decode(token.expose().split('.').nth(1)?).ok()?;
        serde_json::from_slice(&claims).ok()
    }

    pub fn audiences(&self) -> Vec<&str> {
        let all = self.aud.as_array().map_or(std::slice::from_ref(&self.aud), Vec::as_slice);
        all.iter().filter_map(Value::as_str).collect()
    }
}

/// One of a token's three parts.
pub(crate) fn part(content: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(content)
}
