//! What the operator and the relay do in PostgreSQL.
//!
//! ```text
//! Session ──▶ catalog, state ──▶ plan ──▶ apply
//!                           └──▶ health, maintenance
//! ```
//!
//! [`observation`] does all of it once. Every call is bounded in time, and every failure is a `Problem`.

mod calendar;
pub mod catalog;
mod health;
pub mod journal;
mod maintenance;
pub mod observation;
mod pass;
mod privileges;
mod provision;
mod removals;
pub mod scan;
mod script;
pub mod slot;
pub mod state;
pub mod stats;
mod table_list;
pub mod teardown;
mod xid;
