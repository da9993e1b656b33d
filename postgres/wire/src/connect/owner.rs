//! `postgres.owner`: a second login for DDL, to the same server and under the same TLS and rules.

use outbox_crds::{Problem, Secrets, spec::OwnerSpec};

use super::{ConnectOptions, Session, identity::Password};
use crate::Result;

impl ConnectOptions {
    /// Neither the relay's password nor one from a password file is ever offered for the owner.
    pub(super) fn for_owner(
        &self,
        spec: &OwnerSpec,
        secrets: &Secrets,
    ) -> std::result::Result<Self, Problem> {
        let password = spec.password.as_ref().map(|source| secrets.key(&source.secret_key_ref));
        Ok(Self {
            user: secrets.value(&spec.username)?.expose().to_owned(),
            password: password.transpose()?.map_or(Password::Withheld, Password::Given),
            acts_for: Some(self.user.clone()),
            ..self.clone()
        })
    }

    /// Has the owner make every connection, for a process that cannot log in as the relay's role.
    pub fn owner_alone(mut self) -> Self {
        self.owner.take().map_or(self, |owner| *owner)
    }
}

impl Session {
    /// A session of `postgres.owner` with this same server, or `None` if this one serves as that.
    pub async fn as_owner(&self) -> Result<Option<Self>> {
        let Some(owner) = &self.owner else { return Ok(None) };
        let role = self.value("current_user", &[]).await?;
        let opened = owner.join(self).await;
        let mut session = opened.map_err(|error| error.during("logging in as postgres.owner"))?;
        session.acts_for = Some(role);
        Ok(Some(session))
    }

    /// In a session of the owner, the relay's role.
    pub fn acts_for(&self) -> Option<&str> {
        self.acts_for.as_deref()
    }
}
