//! What we know of a database, as values, and the rules that follow from them. No I/O.
//!
//! [`ObservedState::gap`] says whether the slot can be trusted. [`Progress::why_unsafe_to_recover`] says whether the
//! table can stand in for it.

mod candidate;
mod cursor;
mod dead_letter;
mod delivered_rows;
mod fingerprint;
mod gap;
mod history;
mod lease;
mod lsn;
mod mark;
mod pipeline_state;
mod platform;
mod progress;
mod proof;
mod publication;
mod recovery;
mod removals;
mod renames;
mod row;
mod scan;
mod slot;
mod snapshot;
mod standbys;
mod synchronous;
mod table;
mod table_print;
mod task;
pub mod verify;
mod waiting;
mod writer;

pub use candidate::{CheckpointCandidate, Sighting, Unstreamed};
pub use cursor::{Cursor, Layout, ListedRow, Listing, OrderValue, Place, Rank, Stretch};
pub use dead_letter::{DeadLetter, DeadLetterBody, DeadLetterUsage, Parking, Value, Values};
pub use delivered_rows::{Comparison, DeliveredRows, Unproven};
pub use fingerprint::Fingerprint;
pub use gap::{ClosedGap, Closing, Gap, GapCause, HaltCause, ObservedState};
pub use history::History;
pub use lease::{Lease, WalSender};
pub use lsn::Lsn;
pub use mark::{Mark, MarkColumns, MarkRanges};
pub use pipeline_state::PipelineState;
pub use platform::Platform;
pub use progress::{Progress, Report, SentLsn, SourceOffset, StandbyWait, Timeline};
pub use proof::{Proof, TableCheckpoint};
pub use publication::{Child, Publication};
pub use recovery::{NewSlot, Recovery, RecoveryScan, Restart, Rows, TableScan};
pub use removals::Removals;
pub use row::{MAX_EVENT_BYTES, Row, StreamColumn, is_in_seconds};
pub use scan::{RecoveryScope, ScanColumns, Selection};
pub use slot::Slot;
pub use snapshot::Snapshot;
pub use standbys::{Replication, Standby};
pub use synchronous::Synchronous;
pub use table::{Column, Declared, Domain, Kinship, Table};
pub use table_print::{Joined, Leaf, Storage, TablePrint};
pub use task::{ReplayProgress, Task};
pub use waiting::{ListedTable, Owed, WaitingTable};
pub use writer::{OpenWriters, Writer};
