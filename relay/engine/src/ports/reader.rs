//! Reads the table for a scan.

use outbox_model::{Layout, Listing, Place, Selection, Stretch, Table, verify::RowStamp};
use outbox_wire::{Frame, Result};

/// Each call is short, and keeps no lock. One that fails as `DatabaseBusy` may be repeated. If a leaf is gone or
/// was rewritten, a call fails with the code of an undefined table, and only `open_scan` is of use after that.
pub trait TableReader {
    /// The other calls are about this scan from now on.
    async fn open_scan(&mut self, table: &Table, selection: Selection<'_>) -> Result<Layout>;

    /// Takes one step of finding the stretches that may hold its rows. `None` at the end.
    async fn locate(&mut self) -> Result<Option<Vec<Stretch>>>;

    /// Lists its rows in one or more of `stretches`, from the first, and stops soon after it has `enough`.
    async fn list(&mut self, stretches: &[Stretch], enough: usize) -> Result<Listing>;

    /// Gives `each` the row at each of the sorted `places`, if there is one, with its `xmin`. It may give others too.
    async fn fetch(&mut self, places: &[Place], each: impl FnMut(Place, u32, Frame)) -> Result<()>;

    /// Gives `each` its rows in one stretch, in no order and with no listing before.
    async fn read(&mut self, stretch: &Stretch, each: impl FnMut(RowStamp, Frame)) -> Result<()>;
}
