//! A row's columns and values, as the stream and a scan both give them.

use crate::Table;
use std::ops::Range;

/// A larger event is never read into memory, and so is a bad event.
pub const MAX_EVENT_BYTES: usize = 8 << 20;

/// A column as the stream and the catalog both describe it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamColumn {
    pub name: String,
    /// The `typname` of its type, or of the type beneath a domain: `int4`, `timestamptz`, `_text`.
    pub type_name: String,
    /// `atttypmod`, which holds a precision or a scale.
    pub modifier: i32,
}

impl StreamColumn {
    /// Those that the stream carries, in its order.
    pub fn all(table: &Table) -> Vec<Self> {
        let column = |column: &crate::Column| Self {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            modifier: column.modifier,
        };
        table.streamed().map(column).collect()
    }
}

/// The values of one row in PostgreSQL's text form, in the order of the mapper's columns.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub bytes: &'a [u8],
    pub cells: &'a [Option<Range<usize>>],
}

impl<'a> Row<'a> {
    /// `None` for NULL.
    pub fn text(self, column: usize) -> Option<&'a [u8]> {
        self.bytes.get(self.cells.get(column)?.clone()?)
    }
}

/// Whether a number is a time from 1973 on in seconds. As milliseconds it would be before 1974, so the topic's
/// retention would delete the record at once.
pub fn is_in_seconds(number: i64) -> bool {
    (100_000_000..100_000_000_000).contains(&number)
}
