//! The way out to Kafka.
//!
//! ```text
//! KafkaSink ──┬─ Dispatcher: which record may go next, and what is delivered
//!             ├─ TransactionManager: under ExactlyOnce, when to fence, read offsets and commit
//!             └─ a Producer of the broker's port, replaced after any failure
//! ```

mod deadlines;
mod dispatcher;
mod in_flight;
mod isolation;
mod limits;
mod receipts;
mod routes;
mod sink;
mod transaction_manager;
mod transactions;
mod window;

use outbox_crds::{Problem, Secrets};

pub(crate) use self::sink::KafkaSink;
pub use self::{
    dispatcher::{DeliveryError, Dispatcher, RecordQueue, SendOutcome},
    in_flight::Position,
    limits::{Objection, TopicLimits},
    receipts::Receipt,
    transactions::TRANSACTION_TIMEOUT,
};
use crate::{ports::Environment, stats::SharedStats};

/// Succeeds once Kafka answers a new producer with these credentials.
pub async fn probe(environment: &impl Environment, secrets: &Secrets) -> Result<(), Problem> {
    KafkaSink::new(environment, secrets, SharedStats::default())?.prepare().await
}
