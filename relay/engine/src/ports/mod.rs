//! All that the engine needs from outside. An implementation moves bytes and decides nothing.

#![expect(async_fn_in_trait, reason = "the engine runs on one thread, so no future need be Send")]

mod broker;
mod clock;
mod reader;
mod registry;
mod replication;
mod store;
mod verify;

use outbox_crds::{Problem, Secrets};
pub use outbox_schemas::SchemaText;

pub use self::{
    broker::{Broker, Producer, ProducerSettings, Request, StoredOffset, TopicMetadata},
    clock::Clock,
    reader::TableReader,
    registry::{RegisteredSchema, SchemaRegistry},
    replication::ReplicationConnection,
    store::{Catalog, DeadLetterStore, LeaseStore, ProofStore, Store, StoredDeadLetter, TaskStore},
    verify::{Cleanup, ConsumedRecord, Consumer, Fetched, Seek, VerifyStore},
};
use crate::ScanSizes;

/// The world of one relay process.
pub trait Environment {
    type Clock: Clock;
    type Store: Store;
    type Broker: Broker;
    type Registry: SchemaRegistry;

    const SCAN_SIZES: ScanSizes = ScanSizes::USUAL;

    fn clock(&self) -> &Self::Clock;

    /// The credentials as they are now. They change when they are rotated.
    fn secrets(&self) -> Result<Secrets, Problem>;

    /// Opens a session with the primary.
    async fn connect(&self, secrets: &Secrets) -> Result<Self::Store, Problem>;

    fn broker(&self, secrets: &Secrets) -> Result<Self::Broker, Problem>;

    /// Only for a pipeline with `record.schema`. It connects at its first request.
    fn registry(&self, secrets: &Secrets) -> Result<Self::Registry, Problem>;

    /// Asks for provisioning and status to be brought up to date soon, if this process does that.
    fn request_maintenance(&self);
}

pub(crate) type ConnectionOf<E> = <<E as Environment>::Store as Store>::Connection;
pub(crate) type ProducerOf<E> = <<E as Environment>::Broker as Broker>::Producer;
