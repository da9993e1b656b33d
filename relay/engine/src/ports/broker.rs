//! Kafka, below transactions and retries: single requests, and a producer's queue.

use std::{collections::BTreeSet, pin::Pin};

use outbox_crds::Problem;
use outbox_model::SourceOffset;

use super::Consumer;
use crate::{
    kafka::{DeliveryError, RecordQueue, TopicLimits},
    stats::OffsetRun,
};

/// A request that is under way, whether or not it is polled. It may never be answered.
pub type Request<T> = Pin<Box<dyn Future<Output = Result<T, Problem>>>>;

pub struct TopicMetadata {
    pub name: String,
    /// Their number, or why Kafka can have no topic of this name.
    pub partitions: Result<usize, String>,
    /// If they were asked for, and Kafka gave them.
    pub limits: Option<TopicLimits>,
}

#[derive(Clone, Copy)]
pub struct ProducerSettings<'a> {
    pub batch_bytes: usize,
    /// It is also the consumer group.
    pub transactional_id: Option<&'a str>,
    /// It reports an error that persists for a few seconds, where others try again for good. That can leave a hole
    /// before later records, so outside a transaction it is given only one at a time.
    pub gives_up: bool,
}

/// The offset of the pipeline's consumer group under partition 0 of one topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredOffset {
    pub topic: String,
    /// The highest has the newest `source_offset`.
    pub offset: i64,
    /// The offset's metadata.
    pub source_offset: Option<SourceOffset>,
}

/// A cluster, and the credentials for it.
pub trait Broker {
    type Producer: Producer;
    type Consumer: Consumer;

    /// The size of a batch, until a topic refuses one as too large.
    fn batch_bytes(&self) -> usize;

    /// Starts to connect, and does not wait for that.
    fn producer(&self, settings: ProducerSettings<'_>) -> Result<Self::Producer, Problem>;

    /// It connects at its first request.
    fn consumer(&self) -> Self::Consumer;
}

/// An idempotent producer that stops at the first batch which Kafka refuses.
pub trait Producer: RecordQueue {
    /// Returns when there may be delivery reports. Cancelling it loses none.
    async fn reported(&self);

    /// Gives the outcome for each record's sequence number, in any order.
    fn take_reports(&mut self, each: impl FnMut(usize, Result<(), DeliveryError>));

    /// Where the records of those reports were written.
    fn take_offsets(&mut self) -> Vec<OffsetRun>;

    /// Hears that a record is delivered for good, `latency` seconds after its commit.
    fn delivered(&mut self, sequence: usize, latency: Option<f64>);

    /// Whether smaller batches might have passed a topic's size limit.
    fn met_size_limit(&self) -> bool;

    /// Whether a connection has failed since Kafka last answered.
    fn has_connection_error(&self) -> bool;

    /// Explains that `what` has stalled, by the last failure of a connection if there is one.
    fn unreachable(&self, what: &str) -> Problem;

    /// With no topic, asks only whether Kafka answers. Creates the topic if the pipeline says so.
    fn look_up(&self, topic: Option<&str>, with_limits: bool) -> Request<Option<TopicMetadata>>;

    /// Fences every earlier producer, which settles its last transaction, and begins the first. Gives the topics
    /// that Kafka lists, which may be too few.
    fn init_transactions(&self) -> Request<BTreeSet<String>>;

    /// Must come once before the first commit, even with no topics, since it finds the consumer group.
    fn read_offsets(&self, topics: BTreeSet<String>) -> Request<Vec<StoredOffset>>;

    /// Begins to add the `offsets` of the next commit, which saves time if that has the same. It commits nothing.
    fn send_offsets_early(&self, offsets: Vec<StoredOffset>);

    /// Commits the transaction with `offsets`, and begins the next. Every record has been acknowledged.
    fn commit_transaction(&self, offsets: Vec<StoredOffset>) -> Request<()>;
}
