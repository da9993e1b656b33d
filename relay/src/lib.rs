//! The relay as a program: commands, HTTP, telemetry, and the engine's ports for real PostgreSQL and Kafka.
//!
//! Nothing here decides anything about delivery. That is for `outbox-engine`, where the simulator runs it.

mod commands;
mod config;
mod environment;
mod http;
mod identity;
mod kafka;
mod maintenance;
mod postgres;
mod registry;
mod telemetry;

pub use commands::main;
