//! The relay's whole protocol, from asking for the lease to confirming the slot.
//!
//! ```text
//! follower ──lease──▶ leader ──┬─ delivery ──┬─ stream:   pgoutput ──▶ Decoder ─┐
//!                              │             └─ recovery: the table ──▶ Scan ───┼─▶ KafkaSink
//!                              ├─ tasks:     replays, repairs, dead letters ────┘
//!                              └─ heartbeat ◀── Checkpoints ◀── what Kafka has acknowledged
//! ```
//!
//! It reaches PostgreSQL, Kafka, time and chance only through [`ports`]. The program and the simulator implement
//! those, so both run this very code. For a seed to replay, every `select!` here must be `biased`.

mod backoff;
mod follower;
pub mod kafka;
mod leader;
pub mod ports;
mod relay;
mod rotation;
mod scan;
pub mod standbys;
pub mod stats;
mod status;
pub mod stream;
mod tasks;

pub use leader::next_action::{self, NextAction};
pub use relay::{Identity, Relay};
pub use scan::ScanSizes;
pub use status::{SharedStatus, events};
