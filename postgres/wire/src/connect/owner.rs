//! `postgres.owner`: a second login for DDL, to the same server and under the same TLS and rules.

use outbox_crds::{Problem, Secret, Secrets, spec::OwnerSpec};

use super::{ConnectOptions, Session};
use crate::Result;

impl ConnectOptions {
    /// Neither the relay's password nor one from a password file is ever offered for the owner.
    pub(super) fn for_owner(
        &self,
        spec: &OwnerSpec,
        secrets: &Secrets,
    ) -> std::result::Result<OwnerLogin, Problem> {
        let user = secrets.value(&spec.username)?.expose().to_owned();
        let password = secrets.key(&spec.password.secret_key_ref)?;
        Ok(OwnerLogin { target: Self { user, ..self.clone() }, password })
    }
}

pub(super) struct OwnerLogin {
    target: ConnectOptions,
    password: Secret,
}

impl Session {
    /// A session of `postgres.owner` with this same server, or `None` if the pipeline has one role.
    pub async fn as_owner(&self) -> Result<Option<Self>> {
        let Some(owner) = &self.owner else { return Ok(None) };
        let role = self.value("current_user", &[]).await?;
        let opened = owner.target.join(self, &owner.password).await;
        let mut session = opened.map_err(|error| error.during("logging in as postgres.owner"))?;
        session.acts_for = Some(role);
        Ok(Some(session))
    }

    /// In a session of the owner, the relay's role.
    pub fn acts_for(&self) -> Option<&str> {
        self.acts_for.as_deref()
    }
}
