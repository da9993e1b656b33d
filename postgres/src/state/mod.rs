//! What pipelines keep in the database, where it fails over and is restored with the data.
//!
//! Every write to a pipeline's row stores the writer's transaction id. Where that is not the row's `xmin`,
//! the row came from a dump, in which transaction ids and WAL positions mean nothing.

mod gap;
mod lease;
mod letters;
mod notes;
mod progress;
mod row;
mod schema;
mod tasks;

pub use gap::{Doubt, Gap, GapCause};
pub use lease::{Lease, Sender};
pub(crate) use letters::RowKey;
pub use letters::{Body, Letter, Parked, Parking, Values};
pub(crate) use notes::{Cursor, Notes, Trimming};
pub use progress::{
    Bookmark, Frontier, NewSlot, Progress, Recovery, Report, Rows, StandbyWait, Timeline,
};
pub use row::{Row, record_fork};
pub(crate) use row::{claim, note_publication, release};
pub(crate) use schema::{FORMAT_VERSION, Presence, ddl};
pub use tasks::{Tally, Task};
