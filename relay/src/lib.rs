//! Streams a PostgreSQL outbox table to Kafka.
//!
//! ```text
//! standby ──lease──▶ leader ──┬─ stream:  walsender ──▶ Decoder ─┐
//!                             ├─ recover: the table ──▶ Mapper ──┴▶ Dispatcher ──▶ kafka
//!                             └─ heartbeat ◀── Checkpoints ◀── what Kafka has acknowledged
//! ```
//!
//! `core` decides, with no I/O and no clock of its own. The other modules move bytes and time into it.

mod backoff;
mod board;
mod commands;
mod config;
mod core;
mod http;
mod kafka;
mod leader;
mod maintenance;
mod replica;
mod rotation;
#[cfg(test)]
mod simulator;
mod standby;
mod telemetry;
mod walsender;

pub use commands::main;
