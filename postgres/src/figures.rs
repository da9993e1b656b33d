//! What a pass measures. These change with every write, so no condition's message holds them.

use jiff::Timestamp;

use crate::catalog::Slot;

/// Empty until the pipeline has claimed its row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub slot: Option<SlotFigures>,
    pub dead_letters: Option<i64>,
    /// Only where partitions are managed.
    pub partitions: Option<PartitionFigures>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotFigures {
    pub active: bool,
    /// WAL past the confirmed position.
    pub lag_bytes: i64,
    /// WAL that the slot keeps, confirmed or not.
    pub retained_bytes: i64,
    /// How much more may be written before the slot can be lost. `None` with no limit, or if it is lost.
    pub headroom_bytes: Option<i64>,
}

impl From<&Slot> for SlotFigures {
    fn from(slot: &Slot) -> Self {
        Self {
            active: slot.active_pid.is_some(),
            lag_bytes: slot.unconfirmed_bytes.max(0),
            retained_bytes: slot.retained_bytes.max(0),
            headroom_bytes: slot.safe_bytes.map(|bytes| bytes.max(0)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionFigures {
    /// The first moment, from now on, that no partition but the default one covers.
    pub horizon: Timestamp,
    /// How far ahead of now the horizon should be at least.
    pub ahead_seconds: i64,
}
