//! What retention has taken out of a table, so that a recovery can tell whether it would miss anything.

use crate::Snapshot;
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Removals {
    /// The latest transaction that wrote a removed row, be it by the retention of a partition or a parent.
    pub highest: Option<u64>,
    /// The partitions that were dropped, as far as a checkpoint may still list them.
    pub partitions: Vec<u32>,
    /// Retention has run under another state schema, by a role that may delete from this table.
    pub elsewhere: bool,
}

impl Removals {
    pub fn went_past(&self, checkpoint: &Snapshot) -> bool {
        self.highest >= Some(checkpoint.xmin)
    }
}
