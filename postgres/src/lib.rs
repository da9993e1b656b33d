//! What the operator and the relay do in PostgreSQL.
//!
//! ```text
//! Pipeline + Secrets ──▶ Target ──▶ Session (SQL)    ──▶ catalog, state ──▶ plan ──▶ apply
//!                               └─▶ Wire (replication)                 └──▶ health, upkeep
//! ```
//!
//! [`survey`] is one whole pass. Every call is bounded in time, and every failure is a `Problem`.

mod calendar;
pub mod catalog;
mod connect;
mod error;
pub mod figures;
mod health;
mod journal;
mod lsn;
mod provision;
mod removals;
pub mod replay;
mod reread;
mod script;
mod snapshot;
pub mod state;
pub mod survey;
pub mod teardown;
mod upkeep;

pub use connect::{Access, Frame, Session, Target, Wire};
pub use error::{Error, Result};
pub use journal::Proof;
pub use lsn::Lsn;
pub use reread::{Reread, Scope};
pub use snapshot::Snapshot;
pub use tokio_postgres::error::SqlState;

/// Whether a log line of this target may be written at any level. The driver's own hold statements, the values
/// bound to them and the server's notices, and so the payload of a dead letter.
pub fn may_log(target: &str) -> bool {
    !target.starts_with("tokio_postgres")
}
