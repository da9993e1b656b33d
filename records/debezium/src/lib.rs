//! All that imitates or imports Debezium.
//!
//! ```text
//! a connector's file ──import──▶ record.debezium ──▶ Mapping ──▶ Encoder: a row to the outbox router's bytes
//! ```

mod encoder;
#[cfg(feature = "import")]
pub mod import;
mod mapping;

pub use encoder::{Encoded, Encoder};
pub use mapping::{ColumnType, Kind, Mapping};
