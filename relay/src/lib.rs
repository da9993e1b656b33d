//! Streams a PostgreSQL outbox table to Kafka.
//!
//! ```text
//! replica ──lease──▶ leader ──┬─ stream:  walsender ──▶ Decoder ─┐
//!                             ├─ recover: the table ──▶ Mapper ──┴▶ Dispatcher ──▶ kafka
//!                             └─ heartbeat ◀── Checkpoints ◀── what Kafka has acknowledged
//! ```
//!
//! `core` decides, with no I/O and no clock of its own. The other modules move bytes and time into it.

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
mod telemetry;
mod walsender;

pub use commands::main;
