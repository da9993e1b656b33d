//! An application's two ends of the transactional outbox.
//!
//! - [`Outbox`] writes an [`Event`] in the same transaction as the change that it tells of.
//! - [`Consumer`] applies each event to PostgreSQL once, however often Kafka delivers it.
//!
//! The W3C trace context travels from one to the other.

#![warn(missing_docs)]

mod consumer;
mod database;
mod error;
mod outbox;
mod partitions;
mod record;
mod trace;

pub use consumer::Consumer;
pub use error::{Error, HandlerError};
pub use outbox::{Event, Outbox};
pub use record::Record;

/// Creates the table that a [`Consumer`] needs. Run it once, as one of your migrations.
///
/// ```sql
#[doc = include_str!("../processed_events.sql")]
/// ```
pub const PROCESSED_EVENTS_SQL: &str = include_str!("../processed_events.sql");
