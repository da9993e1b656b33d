//! A request to the relay, and how far it has come.

use jiff::Timestamp;
use outbox_crds::task::{Action, Phase};
use serde::{Deserialize, Serialize};

use crate::Cursor;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Task {
    pub id: i64,
    pub name: String,
    pub action: Action,
    pub created_at: Timestamp,
    pub phase: Phase,
    pub events: i64,
    /// What it is doing or waits for, and then what came of it.
    pub message: String,
    #[serde(rename = "tally")]
    pub progress: Option<ReplayProgress>,
}

/// How far a replay has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplayProgress {
    /// How many events it has found, sent or not.
    pub found: u64,
    pub oldest: Option<Timestamp>,
    pub bad: u64,
    /// What was wrong with the last bad event.
    pub last_bad: String,
    /// The table that it has come to, in order of OID.
    #[serde(default)]
    pub table: u32,
    /// How many events of the tables before that were found, and gone when their turn came.
    #[serde(default)]
    pub gone: u64,
    /// The most tables that a try has left out because they were not streamed.
    #[serde(default)]
    pub left_out: usize,
    /// In that table, Kafka has acknowledged all that is not bad, up to this row.
    pub cursor: Option<Cursor>,
}
