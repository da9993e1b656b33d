//! Where a row stands in the order of a scan, and how far a scan has come.

use std::{collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Where a row is stored: its `tableoid` and `ctid`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub leaf: u32,
    pub block: u32,
    /// From 1.
    pub item: u16,
}

/// A run of blocks in one leaf, short enough for one quick statement. No two overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub leaf: u32,
    pub blocks: Range<u32>,
}

/// A value of `outbox.orderColumn`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum OrderValue {
    Integer(i64),
    /// Compared byte by byte.
    Text(Box<str>),
    #[default]
    Null,
}

/// What rows are sorted by. Those of equal rank go by their place.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank {
    /// The transaction's position in the journal, or 0.
    pub commit: u64,
    /// In Unix microseconds, or 0.
    pub committed_at: u64,
    pub value: OrderValue,
}

/// A row without its values. These sort in the order of the scan.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedRow {
    pub rank: Rank,
    pub place: Place,
    /// Its `xmin`, which tells it from a later row in the same place.
    pub writer: u32,
}

/// The rows of some stretches, in no order.
#[derive(Default)]
pub struct Listing {
    /// How many stretches it covers, from the first that was asked for.
    pub stretches: usize,
    pub rows: Vec<ListedRow>,
    /// For a replay, the earliest time among them.
    pub oldest: Option<Timestamp>,
}

/// What ranks and places mean in one scan.
#[derive(Default)]
pub struct Layout {
    /// What the ranks are made of.
    pub order: String,
    /// The file of each leaf.
    pub files: BTreeMap<u32, u32>,
}

/// The last row that a scan has given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// That of its [`Layout`]. Ranks compare only where this is the same.
    pub order: String,
    pub rank: Rank,
    pub place: Place,
    /// The file of the row's leaf. `VACUUM FULL` changes it, and with it every place.
    pub file: Option<u32>,
    /// How many rows the scan has given.
    pub rows: u64,
    /// How many of those have this rank and leaf.
    pub ties: u64,
}
