//! What a comparison of the tables with Kafka finds, and what it must know of the past to judge that.

mod finding;
mod milestone;
mod topic;

use jiff::Timestamp;
use outbox_crds::Problem;
use serde::{Deserialize, Serialize};

pub use self::{
    finding::{Finding, Kind, Tally},
    milestone::{Cause, Cover, Milestone, RowStamp},
    topic::{Loss, Marks, Witness, WrittenTopic},
};

/// Stands for the task in what `delivery.verifyEvery` stores.
pub const PERIODIC: i64 = 0;
/// Ids are spread evenly over this many shares. One pass compares as many of them as fit in memory.
pub const SHARES: u32 = 1 << 31;

/// How far one verification has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verification {
    pub from: Option<Timestamp>,
    pub to: Timestamp,
    pub began_at: Timestamp,
    /// The shares below this are compared, and `tally` is of those.
    pub compared: u32,
    /// How many shares the next pass takes.
    pub width: u32,
    pub tally: Tally,
    /// The most tables that a pass has left out because they were not streamed.
    pub left_out: usize,
}

impl Verification {
    pub fn new(from: Option<Timestamp>, to: Timestamp, began_at: Timestamp) -> Self {
        let tally = Tally::default();
        Self { from, to, began_at, compared: 0, width: SHARES, tally, left_out: 0 }
    }

    pub fn is_compared(&self) -> bool {
        self.compared >= SHARES
    }
}

/// Where `delivery.verifyEvery` stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The last round that ended.
    pub last: Option<Round>,
    /// Why the round after that has not ended.
    pub trouble: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    pub finding: Problem,
    /// The end of its range.
    pub to: Timestamp,
    /// Where the range of the next round begins.
    pub next_from: Timestamp,
    pub standing: u64,
    pub unjudged: u64,
}

/// The ids of the bad events that were not sent. `None` stands for events with no id.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct BadEvents {
    pub parked: Vec<Option<String>>,
    pub discarded: Vec<Option<String>>,
}
