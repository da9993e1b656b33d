use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Issuer, PostgresIdentity, SecretSource, TlsSpec, ValueSource};
use crate::{Duration, Problem};

const NOT_BOTH: &str = "give password or identity, not both";
const ONE_OF_THEM: &str = "give either password or identity";

// The rules for optional fields sit here, because one on the field is bypassed by unsetting it.
#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("has(self.slot) == has(oldSelf.slot) && (!has(self.slot) || self.slot == oldSelf.slot)").message("slot is immutable"),
    validation = Rule::new("has(self.publication) == has(oldSelf.publication) && (!has(self.publication) || self.publication == oldSelf.publication)").message("publication is immutable"),
    validation = Rule::new("self.stateSchema == oldSelf.stateSchema").message("stateSchema is immutable"),
    validation = Rule::new("!has(self.password) || !has(self.identity)").message(NOT_BOTH),
    validation = Rule::new("!has(self.uri.value) || !self.uri.value.matches('://[^/@:]*:[^/@]+@|[?&](ssl)?password=')").message("a URI given as text may hold no password; use postgres.password or uri.secretKeyRef")
)]
#[serde(rename_all = "camelCase")]
pub struct PostgresSpec {
    /// A libpq URI, which may name several hosts; the primary is found among them. It must lead straight
    /// to PostgreSQL, not to a pooler. Given as text, it may hold no password.
    pub uri: ValueSource,
    /// The role, in place of the URI's. It needs REPLICATION.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<ValueSource>,
    /// The role's password, in place of the URI's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<SecretSource>,
    /// Logs in with a short-lived token of relay.serviceAccountName, in place of a password. That service
    /// account must permit it, and the server's certificate must be verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<PostgresIdentity>,
    /// A second role, which creates and owns the tables and the publication, looks after partitions and
    /// retention, and grants the first what it needs. Its Secret never reaches the relay's Pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<OwnerSpec>,
    /// Requires TLS. The stricter of this and the URI's sslmode wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsSpec>,
    /// The replication slot. Unset: outbox_NAMESPACE_NAME_HASH. Immutable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = r"^[a-z0-9_]+$"))]
    pub slot: Option<String>,
    /// The publication. Unset: outbox_NAMESPACE_NAME_HASH. Immutable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub publication: Option<String>,
    /// The schema where pipelines keep their positions, so that these fail over with the data. Immutable.
    #[serde(default = "state_schema")]
    #[schemars(length(min = 1, max = 63))]
    pub state_schema: String,
    /// Takes over a slot, publication or state row that someone else made, once they have stopped.
    #[serde(default)]
    pub adopt: bool,
    /// The standbys that may be promoted.
    #[serde(default)]
    pub standbys: StandbysSpec,
}

impl PostgresSpec {
    /// Who vouches for the relay's role, if it has no password.
    pub fn issuer(&self) -> Result<Option<Issuer>, Problem> {
        if self.password.is_some() && self.identity.is_some() {
            return Err(Problem::invalid("postgres", NOT_BOTH));
        }
        self.identity.as_ref().map(|identity| identity.issuer("postgres.identity")).transpose()
    }

    /// The same for the owner.
    pub fn owner_issuer(&self) -> Result<Option<Issuer>, Problem> {
        match self.owner.as_ref().map(|owner| (&owner.password, &owner.identity)) {
            None | Some((Some(_), None)) => Ok(None),
            Some((None, Some(identity))) => identity.issuer("postgres.owner.identity").map(Some),
            Some(_) => Err(Problem::invalid("postgres.owner", ONE_OF_THEM)),
        }
    }

    /// Whether the operator logs in as the owner alone, and so needs no token.
    pub fn is_owner_enough(&self) -> bool {
        self.identity.is_some() && self.owner.as_ref().is_some_and(|it| it.password.is_some())
    }
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.password) != has(self.identity)").message(ONE_OF_THEM))]
#[serde(rename_all = "camelCase")]
pub struct OwnerSpec {
    /// The role. It needs CREATE on the database. It needs REPLICATION only if it has a password while the
    /// relay has an identity, since it then drops the slot.
    pub username: ValueSource,
    /// The role's password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<SecretSource>,
    /// Logs in with a token of relay.serviceAccountName, in place of a password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<PostgresIdentity>,
}

fn state_schema() -> String {
    "outbox_operator".into()
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StandbysSpec {
    /// Where to verify the slot's copies, besides the URI's hosts, each as host or host:port.
    /// Every address of a name is tried, so a headless Service works.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 260)))]
    pub hosts: Vec<String>,
    /// Auto holds each event until the standbys have it, so that a failover cannot undo what Kafka holds.
    /// It waits for the standbys that synchronous_standby_names asks for. If that is empty, it waits for
    /// one standby if there is one, and gives up on one that stays away or behind. Never sends at once.
    #[serde(default)]
    pub wait: Wait,
    /// Above 0, holds each event until this many standbys have it, whatever wait says.
    #[serde(default)]
    #[schemars(range(min = 0, max = 16))]
    pub quorum: i32,
    /// After an event has waited this long, such as 30s, delivers without the standbys and says so.
    /// Unset: no limit for a quorum or for synchronous standbys, and otherwise 10s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    #[default]
    Auto,
    Never,
}
