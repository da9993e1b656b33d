//! A bad event, which is parked until a task sends it.

use std::collections::BTreeMap;

use outbox_crds::TableName;
use serde::Deserialize;

/// Values in PostgreSQL's text form, by column.
pub type Values = BTreeMap<String, Option<String>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    /// The event's id, if it has one.
    pub id: Option<String>,
    /// What is wrong with it, as a sentence that names it.
    pub reason: String,
    pub body: DeadLetterBody,
    /// That of a row, if it is known.
    pub table: Option<TableName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeadLetterBody {
    Row(Values),
    /// The content of a logical message.
    Message(Vec<u8>),
    /// The short values of a row past the size limit, and the columns of its id. A message has neither.
    Oversize(Values, Vec<String>),
}

/// What came of parking an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parking {
    /// With the bytes that it takes up.
    Parked(u64),
    AlreadyParked,
    /// It is past the size limit, and has no row to refer to.
    NoRow,
    /// It is new, and there is no room for it.
    Full,
}

/// What one pipeline's dead letters take up.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct DeadLetterUsage {
    pub count: u64,
    /// As stored, which may be compressed.
    pub bytes: u64,
}

impl DeadLetterUsage {
    pub fn is_below_cap(self) -> bool {
        self.count < 10_000 && self.bytes < 1 << 30
    }
}
