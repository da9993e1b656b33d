//! Reads a time range of the outbox in order, with no statement whose work grows with the table.
//!
//! ```text
//! outbox ──by an index on the time, or else by block──▶ temporary list of places, indexed in order
//!    └───────────────by place, a page at a time◀───────────────┘
//! ```
//!
//! No snapshot and no lock on the outbox outlasts a statement, and no statement waits for Kafka. The list
//! ends with its connection. Another is then made, of what follows the last mark.

mod cursor;
mod selection;

pub use cursor::{KeysetCursor, Page};
pub use selection::Selection;
