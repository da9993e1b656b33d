//! Short-lived tokens of the relay's service account, for PostgreSQL and Kafka.
//!
//! An [`Account`] gets a credential from a cloud's token service, renews it in the background, and makes the token for
//! each login from it. Where a token service is comes from this process's environment alone, never from a pipeline.
//!
//! An [`OAuthClient`] is apart from that: it has the endpoint and the secret of `kafka.sasl.oauth`, and no identity.

mod account;
mod aws;
mod azure;
mod credential;
mod google;
mod hosts;
mod jwt;
mod oauth;
mod origin;
mod renewal;
mod sigv4;
mod token_service;

pub use account::{Account, DatabaseTokens, KafkaTokens};
pub use credential::Token;
pub use hosts::{Hosts, broker_hosts};
pub use jwt::Claims;
pub use oauth::{OAuthClient, basic_authorization};
pub use origin::{Delegation, Origin, RequestToken};
