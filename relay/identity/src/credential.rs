//! What a token service gives, and what a server is shown.

use jiff::Timestamp;
use outbox_crds::Secret;

/// What a server is shown at a login.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub text: Secret,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug)]
pub(crate) enum Credential {
    Token(Token),
    /// Each token is signed with these.
    AwsKeys(AwsKeys),
}

#[derive(Clone, Debug)]
pub(crate) struct AwsKeys {
    pub id: String,
    pub secret: Secret,
    pub session_token: Option<Secret>,
    pub expires_at: Timestamp,
}

impl Credential {
    pub fn expires_at(&self) -> Timestamp {
        match self {
            Self::Token(token) => token.expires_at,
            Self::AwsKeys(keys) => keys.expires_at,
        }
    }
}
