//! `OutboxPipeline` as users write it. The doc of each field is what `kubectl explain` prints.

mod delivery;
mod identity;
mod kafka;
mod outbox;
mod postgres;
mod producer;
mod record;
mod registry;
mod relay;
mod source;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    delivery::*, identity::*, kafka::*, outbox::*, postgres::*, producer::*, record::*,
    registry::*, relay::*, source::*,
};
use crate::{Problem, status::PipelineStatus};

/// Where events come from, what their records look like, and where they go.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "outbox-operator.io",
    version = "v1",
    kind = "OutboxPipeline",
    doc = "Streams the rows inserted into a PostgreSQL outbox table to Kafka.",
    namespaced,
    shortname = "outbox",
    status = "PipelineStatus",
    derive = "PartialEq",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Table", type_ = "string", json_path = ".spec.outbox.table"),
    printcolumn(
        name = "WAL",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="WalHealthy")].reason"#
    ),
    printcolumn(
        name = "Failover",
        type_ = "string",
        priority = "1",
        json_path = r#".status.conditions[?(@.type=="FailoverSafe")].reason"#
    ),
    printcolumn(
        name = "Tables",
        type_ = "integer",
        priority = "1",
        json_path = ".status.tables.streamed"
    ),
    printcolumn(name = "Slot", type_ = "string", priority = "1", json_path = ".status.slot"),
    printcolumn(name = "Leader", type_ = "string", priority = "1", json_path = ".status.leader"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PipelineSpec {
    /// Makes the operator stop the relay's Pods. The slot stays and keeps all WAL written meanwhile, so
    /// suspend only briefly. The table is still maintained.
    #[serde(default)]
    pub suspend: bool,
    /// For a major upgrade, a restore or a move. The relay delivers what there is, stores a proof of that and drops
    /// the slot. Then nothing connects to the database. Back at false, the table is compared with the proof.
    #[serde(default)]
    pub detached: bool,
    /// What happens to the slot and the publication when the pipeline is deleted. Delete drops the slot,
    /// and the publication if the pipeline made it. Retain leaves both, and the slot goes on keeping WAL.
    /// The table is never dropped.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// The database that holds the outbox.
    pub postgres: PostgresSpec,
    /// The table that the application inserts events into, or the logical messages that it emits.
    pub outbox: OutboxSpec,
    /// How a row becomes a Kafka record. $(column) stands for a column's value, $(@schema) and $(@table) for
    /// the names of its outbox table, and $$ for $. status.record shows the defaults in force.
    #[serde(default)]
    pub record: RecordSpec,
    /// The cluster that receives the events.
    pub kafka: KafkaSpec,
    /// What the relay does when delivery cannot simply go on.
    #[serde(default)]
    pub delivery: DeliverySpec,
    /// The Pods that stream the events.
    #[serde(default)]
    pub relay: RelaySpec,
}

impl PipelineSpec {
    /// Those of every login with `identity`, to PostgreSQL and to Kafka.
    pub fn issuers(&self) -> Result<Vec<Issuer>, Problem> {
        let all = [self.postgres.issuer()?, self.postgres.owner_issuer()?, self.kafka.issuer()?];
        Ok(all.into_iter().flatten().collect())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Retain,
}
