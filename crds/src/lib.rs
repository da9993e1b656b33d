//! The resources of outbox-operator, and what can be worked out from them with no I/O.
//!
//! ```text
//! YAML ──manifest──▶ OutboxPipeline ──checked, defaults resolved──▶ Pipeline
//!                                                                      │
//!             conditions, Events, logs ◀── Problem (a Reason + its cause)
//! ```

// Clippy takes two printer columns of one type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

pub mod definition;
mod duration;
pub mod manifest;
mod names;
mod patterns;
mod pipeline;
mod problem;
mod reason;
mod record;
mod reference;
pub mod relay;
mod secrets;
pub mod spec;
pub mod status;
pub mod task;
pub mod yaml;

pub use duration::Duration;
pub use names::{Identifier, SlotName, TableName};
pub use patterns::{Pattern, TablePattern};
pub use pipeline::{MAX_TABLES, Owner, Past, Pipeline};
pub use problem::Problem;
pub use reason::Reason;
pub use record::{ID_HEADER, RESEND_HEADER, valid_topic};
pub use reference::{Reference, Store};
pub use secrets::{Secret, Secrets};
pub use spec::OutboxPipeline;
pub use task::OutboxTask;
