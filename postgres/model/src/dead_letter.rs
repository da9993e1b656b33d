//! A bad event, which is parked until a task sends it.

use std::{borrow::Cow, collections::BTreeMap};

use outbox_crds::{TableName, manifest::revision, task::is_plain_word};
use serde::{Deserialize, Serialize};

/// By column.
pub type Values = BTreeMap<String, Option<Value>>;

/// In PostgreSQL's text form. What a retry must not take for plain text is stored as an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Value {
    Text(String),
    /// It is no UTF-8.
    Bytes {
        hex: String,
    },
    /// It may be the number of a large object, whatever type its column has since been given.
    Oid {
        oid: String,
    },
}

impl Value {
    /// `type_name` is that of its column.
    pub fn new(bytes: &[u8], type_name: &str) -> Self {
        match str::from_utf8(bytes) {
            Ok(number) if type_name == "oid" => Self::Oid { oid: number.into() },
            Ok(text) => Self::Text(text.into()),
            Err(_) => Self::Bytes { hex: hex::encode(bytes) },
        }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Oid { oid: text } => Some(text),
            Self::Bytes { .. } => None,
        }
    }

    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Text(text) | Self::Oid { oid: text } => text.as_bytes().into(),
            // Digits that someone has spoilt stay no UTF-8.
            Self::Bytes { hex } => hex::decode(hex).unwrap_or(vec![0xFF]).into(),
        }
    }
}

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

impl DeadLetter {
    /// What a task calls it: its id, unless it has none that could stand in a command as it is.
    pub fn name(&self) -> String {
        match self.id.as_deref() {
            Some(id) if is_plain_word(id) => id.into(),
            id => format!("event-{}", revision(id.unwrap_or(&self.reason))),
        }
    }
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
