//! What is remembered of a topic that the pipeline has written to.

use jiff::Timestamp;
use outbox_crds::Problem;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct WrittenTopic {
    pub topic: String,
    pub marks: Marks,
    pub loss: Option<Loss>,
    /// Another pipeline of this state schema has written to a topic of that name.
    pub is_shared: bool,
}

/// Facts that stay true for as long as a topic keeps its records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// Each partition reaches this offset.
    pub ends: Vec<i64>,
    /// When those were last seen to rise, in Unix milliseconds.
    pub written_at: i64,
    /// Whether it was last seen to hold no record.
    pub was_empty: bool,
    pub witness: Option<Witness>,
}

/// In each partition, no record below that offset has a timestamp from `unix_millis` on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witness {
    pub unix_millis: i64,
    pub offsets: Vec<i64>,
}

/// The topic was replaced or truncated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub problem: Problem,
    pub noticed_at: Timestamp,
}
