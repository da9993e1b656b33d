//! What a pass measures. These change with every write, so no condition's message holds them.

use jiff::Timestamp;
use outbox_model::Slot;
use serde::{Deserialize, Serialize};

/// Empty until the pipeline has claimed its row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub slot: Option<SlotStats>,
    pub dead_letters: Option<i64>,
    /// Only where partitions are managed. Of several tables, the one whose partitions end first.
    pub partitions: Option<PartitionStats>,
    /// Of `outbox.tables`: how many are streamed, and how many wait.
    pub tables: Option<(i64, i64)>,
    /// Once a round of `delivery.verifyEvery` has ended.
    pub verify: Option<VerifyStats>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerifyStats {
    /// The end of the last round's range.
    pub until: Timestamp,
    pub standing: i64,
    pub unjudged: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotStats {
    pub active: bool,
    /// WAL past the confirmed position.
    pub lag_bytes: i64,
    /// WAL that the slot keeps, confirmed or not.
    pub retained_bytes: i64,
    /// How much more may be written before the slot can be lost. `None` with no limit, or if it is lost.
    pub headroom_bytes: Option<i64>,
}

impl From<&Slot> for SlotStats {
    fn from(slot: &Slot) -> Self {
        Self {
            active: slot.active_pid.is_some(),
            lag_bytes: slot.unconfirmed_bytes.max(0),
            retained_bytes: slot.retained_bytes.max(0),
            headroom_bytes: slot.safe_bytes.map(|bytes| bytes.max(0)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionStats {
    /// The first moment, from now on, that no partition but the default one covers.
    pub horizon: Timestamp,
    /// How far ahead of now the horizon should be at least.
    pub ahead_seconds: i64,
}
