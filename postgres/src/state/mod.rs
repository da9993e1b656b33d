//! What pipelines keep in the database, where it fails over and is restored with the data.
//!
//! Every write to a pipeline's row stores the writer's transaction id. Where that is not the row's `xmin`,
//! the row came from a dump, in which transaction ids and WAL positions mean nothing.

pub mod dead_letters;
pub mod lease;
mod mended_row;
mod notes;
mod pipelines;
pub mod proofs;
mod schema;
pub mod tasks;
mod text;
pub mod verify;

pub(crate) use dead_letters::RowKey;
pub(crate) use notes::{Notes, SweepCursor, Trimming};
pub(crate) use pipelines::{STORED_TABLES, claim, note_publication, release};
pub use pipelines::{read, read_summary, record_fork};
pub(crate) use schema::{FORMAT_VERSION, Presence, ddl};
