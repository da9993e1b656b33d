//! What is found of one event or record, and the counts of all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    #[serde(rename = "matched")]
    Matched,
    #[serde(rename = "missing")]
    Missing,
    #[serde(rename = "altered")]
    Altered,
    /// A record of a transaction that a failover or restore undid.
    #[serde(rename = "phantom")]
    Phantom,
    /// Each record of an event after its first.
    #[serde(rename = "repeated")]
    Repeated,
    #[serde(rename = "parked")]
    Parked,
    #[serde(rename = "not due")]
    NotDue,
    #[serde(rename = "withheld")]
    Withheld,
    /// A record whose id no row has, for no known cause.
    #[serde(rename = "no row")]
    NoRow,
    #[serde(rename = "unknowable")]
    Unknowable,
}

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::Matched,
        Self::Missing,
        Self::Altered,
        Self::Phantom,
        Self::Repeated,
        Self::Parked,
        Self::NotDue,
        Self::Withheld,
        Self::NoRow,
        Self::Unknowable,
    ];

    /// Whether it shows that a promise is broken.
    pub fn stands(self) -> bool {
        matches!(self, Self::Missing | Self::Altered | Self::Phantom)
    }
}

/// As the table of findings spells it.
impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A row of the table `findings`. It holds nothing of a payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub event_id: Option<String>,
    pub outbox_table: Option<String>,
    pub topic: Option<String>,
    pub kafka_partition: Option<usize>,
    pub kafka_offset: Option<i64>,
    pub detail: Option<String>,
    /// Tells the event from others. Its upper half is the share of its id.
    pub digest: i64,
    /// `false` if the task is to send the event again, and `true` once it has.
    pub repaired: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    counts: BTreeMap<Kind, u64>,
    first: BTreeMap<Kind, Finding>,
    /// How many findings the table has, and how many it had no room for.
    pub kept: u64,
    pub dropped: u64,
    /// How many of the kept ones are to be repaired, and how many are.
    pub to_repair: u64,
    pub repaired: u64,
}

impl Tally {
    pub fn count(&self, kind: Kind) -> u64 {
        self.counts.get(&kind).copied().unwrap_or(0)
    }

    pub fn first(&self, kind: Kind) -> Option<&Finding> {
        self.first.get(&kind)
    }

    pub fn add(&mut self, kind: Kind, count: u64) {
        *self.counts.entry(kind).or_default() += count;
    }

    pub fn note(&mut self, finding: &Finding) {
        self.add(finding.kind, 1);
        self.first.entry(finding.kind).or_insert_with(|| finding.clone());
    }

    pub fn is_empty(&self) -> bool {
        self.counts.values().all(|count| *count == 0)
    }

    /// The missing events that were not sent again.
    pub fn lacking(&self) -> u64 {
        self.count(Kind::Missing).saturating_sub(self.repaired)
    }

    pub fn standing(&self) -> u64 {
        self.lacking() + self.count(Kind::Altered) + self.count(Kind::Phantom)
    }

    /// The events and records that may be right or wrong.
    pub fn unjudged(&self) -> u64 {
        self.count(Kind::NoRow) + self.count(Kind::Unknowable)
    }
}
