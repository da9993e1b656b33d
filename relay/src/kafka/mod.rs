//! The way out to Kafka.

mod bookmarks;
mod outlet;
mod producer;
mod security;
mod settings;
mod topics;
mod transactions;

pub use outlet::Outlet;
