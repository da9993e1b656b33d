//! The resources of outbox-operator, and what can be worked out from them with no I/O.
//!
//! ```text
//! YAML ──manifest──▶ OutboxPipeline ──checked, defaults resolved──▶ Pipeline
//!                                                                      │
//!             conditions, Events, logs ◀── Problem (a Reason + its cause)
//! ```

// Clippy takes two printer columns of one type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

pub mod debezium;
pub mod definition;
mod duration;
mod layout;
mod lookalike;
pub mod manifest;
mod names;
mod pipeline;
mod problem;
mod reason;
mod reference;
mod secrets;
pub mod spec;
pub mod status;
pub mod task;
mod template;
pub mod yaml;

pub use duration::Duration;
pub use layout::{ID_HEADER, Layout, RESEND_HEADER};
pub use names::{Identifier, SlotName, TableName};
pub use pipeline::{Owner, Pipeline};
pub use problem::Problem;
pub use reason::Reason;
pub use reference::{Reference, Store};
pub use secrets::{Secret, Secrets};
pub use spec::OutboxPipeline;
pub use task::OutboxTask;
pub use template::{Part, Template};
