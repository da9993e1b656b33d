//! `postgres.identity`: a token in place of the password, for permitted hosts whose certificates are verified.

use outbox_crds::{
    Problem, Reason, Secret,
    spec::{Issuer, PostgresSpec},
};
use outbox_identity::{Account, DatabaseTokens};

use super::{ConnectOptions, options::Host};
use crate::Error;

/// What a login shows the server.
#[derive(Clone)]
pub(super) enum Password {
    /// The one that goes with each host, if any.
    OfHost,
    Given(Secret),
    Token(DatabaseTokens),
    /// A token is called for, and nothing has been named to get it from.
    Withheld,
}

impl ConnectOptions {
    /// Has each role with an `identity` get its tokens from `account`. Until then such a role shows no password.
    pub fn with_account(mut self, spec: &PostgresSpec, account: &Account) -> Result<Self, Problem> {
        if let Some(issuer) = spec.issuer()? {
            self.password = self.tokens(&issuer, account)?;
        }
        if let Some(issuer) = spec.owner_issuer()? {
            let password = self.tokens(&issuer, account)?;
            self.owner.iter_mut().for_each(|owner| owner.password = password.clone());
        }
        Ok(self)
    }

    /// Every name and address that a connection may be made to.
    pub fn host_names(&self) -> Vec<&str> {
        let hosts = self.hosts.iter().chain(&self.standby_hosts);
        hosts
            .flat_map(|host| [Some(host.name.as_str()), host.address.as_deref()])
            .flatten()
            .collect()
    }

    fn tokens(&self, issuer: &Issuer, account: &Account) -> Result<Password, Problem> {
        Ok(Password::Token(account.for_postgres(issuer, &self.host_names())?))
    }

    pub(super) fn require_verified_tls(&self) -> Result<(), Problem> {
        if self.tls.is_verified && !self.hosts.iter().any(Host::is_socket) {
            return Ok(());
        }
        Err(Problem::invalid("postgres", "with identity, a token goes only over verified TLS")
            .with_remedy("Set postgres.tls, with the server's authority in ca unless the system's roots have it. verify: Ca always needs ca."))
    }

    pub(super) async fn password_for(&self, host: &Host) -> Result<Option<Secret>, Problem> {
        Ok(match &self.password {
            Password::OfHost => host.password.clone(),
            Password::Given(password) => Some(password.clone()),
            Password::Token(tokens) => {
                Some(tokens.password(&host.name, host.port, &self.user).await?)
            }
            Password::Withheld => None,
        })
    }

    /// There is no password to correct when a token is refused.
    pub(super) fn with_token_remedy(&self, mut error: Error) -> Error {
        if let (Password::Token(tokens), Reason::AuthenticationFailed) =
            (&self.password, error.problem.reason)
        {
            error.problem = error.problem.with_remedy(tokens.remedy());
        }
        error
    }
}
