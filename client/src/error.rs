//! What ends a consumer, and what only delays a record.

use rdkafka::error::KafkaError;

/// Any error of a handler. Its transaction is rolled back, and the record is tried again.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Why a [`Consumer`](crate::Consumer) stopped. No offset has passed a record that was not handled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The Kafka configuration names no consumer group.
    #[error("the Kafka configuration has no group.id; set one")]
    MissingGroup,
    /// The database lacks the table of [`PROCESSED_EVENTS_SQL`](crate::PROCESSED_EVENTS_SQL).
    #[error("no table processed_events is on the search path; run processed_events.sql")]
    MissingTable,
    /// A record has no `id` header, so a repeat of it could not be recognised.
    #[error(
        "the record at offset {offset} of {topic}, partition {partition}, has no id header; \
         stop what wrote it, and move the group's offset past it"
    )]
    MissingId {
        /// The record's topic.
        topic: String,
        /// Its partition.
        partition: i32,
        /// Its offset.
        offset: i64,
    },
    /// The name of one of a record's headers is not UTF-8.
    #[error(
        "the record at offset {offset} of {topic}, partition {partition}, has a header whose name is not \
         UTF-8; stop what wrote it, and move the group's offset past it"
    )]
    UnreadableHeader {
        /// The record's topic.
        topic: String,
        /// Its partition.
        partition: i32,
        /// Its offset.
        offset: i64,
    },
    /// The Kafka client refused its configuration, or cannot go on.
    #[error(transparent)]
    Kafka(#[from] KafkaError),
}
