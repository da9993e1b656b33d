//! The engine's ports for PostgreSQL. The SQL is in `outbox-postgres`, and the protocol in `outbox-wire`.

mod reader;
mod replication;
mod store;
mod verify;

pub use store::Primary;
