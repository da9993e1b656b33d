//! What tells a row from all others on any server, whatever has become of its transaction id and its place.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Column, ScanColumns, Table};

/// The value of a column that rises with time, followed by [`Mark::HASH_BITS`] of a hash of the row's identity.
/// So rows that are written later mostly have higher marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mark(pub u128);

impl Mark {
    pub const HASH_BITS: u32 = 60;
}

impl FromStr for Mark {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<String> for Mark {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        text.parse()
    }
}

impl From<Mark> for String {
    fn from(mark: Mark) -> Self {
        mark.to_string()
    }
}

/// What the marks of one table are made of. They go by name, so the order of the table's columns plays no part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarkColumns {
    /// An integer or a time.
    pub rising: Option<String>,
    pub identity: Vec<String>,
}

impl MarkColumns {
    /// `id` are the columns of the event's id. The time goes with them, since a sequence may begin again.
    pub fn new(id: &[&Column], ScanColumns { time, order }: &ScanColumns) -> Self {
        let counts = |column: &&Column| column.is_integer() || column.is_time();
        let rising = order.iter().chain(time).chain(id.iter().copied()).find(counts);
        let identity = id.iter().copied().chain(rising).chain(time.iter().filter(counts));
        let mut identity = Vec::from_iter(identity.map(|column| column.name.clone()));
        identity.sort_unstable();
        identity.dedup();
        Self { rising: rising.map(|column| column.name.clone()), identity }
    }

    pub fn are_in(&self, table: &Table) -> bool {
        let counts = |column: &Column| column.is_integer() || column.is_time();
        self.identity.iter().all(|name| table.column(name).is_some())
            && self.rising.iter().all(|name| table.column(name).is_some_and(counts))
    }
}

/// Some rows of a table, by their marks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarkRanges {
    pub columns: MarkColumns,
    /// In order: the first mark of a range, the first after it, and so on. The last range may have no end.
    pub bounds: Vec<Mark>,
}

impl MarkRanges {
    pub fn contains(&self, mark: Mark) -> bool {
        self.bounds.partition_point(|bound| *bound <= mark) % 2 == 1
    }
}
