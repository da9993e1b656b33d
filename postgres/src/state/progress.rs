//! What the holder of the lease keeps in the pipeline's row.

use outbox_crds::{
    Pipeline,
    status::{Activity, GapStatus},
};
use serde::{Deserialize, Serialize};

use crate::{Lsn, Snapshot, catalog::Fingerprint};

/// How far delivery has come. Only the holder of the lease changes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The pipeline has had a slot, so a missing one is a gap and not a first start.
    pub started: bool,
    /// Kafka has every event committed before this position.
    pub delivered: Option<Lsn>,
    /// Kafka has every event visible in this snapshot.
    pub snapshot: Option<Snapshot>,
    pub fingerprint: Option<Fingerprint>,
    pub gap: Option<GapStatus>,
    /// Present from before a slot is dropped or made until what it lacks has been delivered.
    pub recovery: Option<Recovery>,
    pub timeline: Option<Timeline>,
    /// A copy of the one in Kafka, which expires while no relay runs.
    pub bookmark: Option<Bookmark>,
}

impl Progress {
    /// Why reading the table again might not find all that a lost slot held, given the table as it is `now`.
    pub fn doubt(&self, pipeline: &Pipeline, now: &Fingerprint) -> Option<&'static str> {
        if pipeline.message_prefix().is_some() {
            pipeline.halts_at_gaps()
        } else if self.delivered.is_none() {
            Some("the database was restored from a dump, so the checkpoint means nothing in it")
        } else if self.snapshot.is_none() {
            Some("the slot's backlog had not been sent yet, so there is no checkpoint")
        } else if let Some(loss) = self.fingerprint.as_ref().and_then(|then| now.loss_since(then)) {
            Some(loss)
        } else if self.snapshot.as_ref().is_some_and(|since| now.removals.went_past(since)) {
            Some("retention has removed rows that were written after the checkpoint")
        } else {
            pipeline.halts_at_gaps()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub rows: Rows,
    /// How often reading the table has failed.
    pub failures: u32,
    /// The task that asked for it.
    pub task: Option<i64>,
}

/// Which rows to send before streaming from a new slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rows {
    All,
    SinceCheckpoint,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    pub id: u32,
    /// Where it branched off; `None` for the first.
    pub start: Option<Lsn>,
}

/// The last commit whose events were handed to Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frontier {
    pub timeline: u32,
    pub commit: Lsn,
}

/// The last event of a committed Kafka transaction. A failover or a restore may reuse `commit`, but not with
/// the same `xid` and time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub commit: Lsn,
    pub xid: u32,
    pub unix_millis: i64,
    /// The event's place in its transaction, from 1.
    pub index: u64,
    /// A hash of the prefix whose messages `index` counts, or 0.
    pub prefix: u32,
    /// Where the last dead letter before it was written. If that is lost, nothing may be skipped.
    pub letter: Option<Frontier>,
}

/// What the holder of the lease last said of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Of the manifest that it runs.
    pub revision: String,
    pub activity: Activity,
    pub frontier: Option<Frontier>,
    /// Kafka has every event committed before this, in Unix milliseconds of the database's clock.
    pub undelivered_since: Option<i64>,
    /// `None` if it knows of no standby.
    pub standby_wait: Option<StandbyWait>,
}

/// Whether `standbys.wait: Auto` holds events for an asynchronous standby. The next holder of the lease goes
/// on from this, since a standby that is away may leave no trace on the primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StandbyWait {
    Waiting,
    GivenUp,
}
