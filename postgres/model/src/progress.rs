//! What the holder of the lease keeps in the pipeline's row.

use outbox_crds::{Pipeline, spec::OnGap, status::Activity};
use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Gap, HaltCause, Lsn, NewSlot, Recovery, RecoveryScan, Snapshot};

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
    pub gap: Option<Gap>,
    /// Present from before a slot is dropped or made until what it lacks has been delivered.
    pub recovery: Option<Recovery>,
    pub timeline: Option<Timeline>,
    /// A copy of the one in Kafka, which expires while no relay runs.
    #[serde(rename = "bookmark")]
    pub source_offset: Option<SourceOffset>,
}

impl Progress {
    /// Whether delivery has begun, and no gap or recovery is open.
    pub fn is_whole(&self) -> bool {
        self.delivered.is_some() && self.gap.is_none() && self.recovery.is_none()
    }

    /// Why reading the table again might not find all that a lost slot held, given the catalog as it is `now`.
    /// With none, the journal's [`Proof`](crate::Proof) has the last word.
    pub fn why_unsafe_to_recover(
        &self,
        pipeline: &Pipeline,
        now: &Fingerprint,
    ) -> Option<HaltCause> {
        let finding = self.gap.as_ref().and_then(|gap| gap.finding);
        if pipeline.message_prefix().is_some() {
            return Some(HaltCause::Messages);
        } else if let Some(finding) = finding.filter(|it| self.halts_for(pipeline, *it)) {
            return Some(finding);
        } else if self.delivered.is_none() {
            return Some(HaltCause::Dump);
        }
        let (Some(checkpoint), Some(then)) = (&self.snapshot, &self.fingerprint) else {
            return Some(HaltCause::NoCheckpoint);
        };
        let unproven = if !then.has_journal() {
            Some(HaltCause::NoJournal)
        } else if !now.has_journal_of(then) {
            Some(HaltCause::JournalInterrupted)
        } else {
            now.has_changed_column_of(then).then_some(HaltCause::ColumnChanged)
        };
        let may_recover = pipeline.spec.outbox.create || then.has_journal();
        (now.loss_since(then))
            .or(now.removals.went_past(checkpoint).then_some(HaltCause::RetentionWentPast))
            .or((pipeline.on_gap(may_recover) == OnGap::Halt).then_some(HaltCause::OnGapHalt))
            .or(unproven.filter(|cause| self.halts_for(pipeline, *cause)))
    }

    /// An explicit `onGap: Recover` waives the journal's proof, except on a table of `outbox.create` that had a journal.
    pub fn halts_for(&self, pipeline: &Pipeline, cause: HaltCause) -> bool {
        let had_journal = self.fingerprint.as_ref().is_some_and(Fingerprint::has_journal);
        let is_vouched_for =
            pipeline.vouches_for_table() && !(pipeline.spec.outbox.create && had_journal);
        !(cause.is_lack_of_proof() && is_vouched_for)
    }

    /// The task that has asked for the recovery in hand.
    pub fn task(&self) -> Option<i64> {
        self.recovery.as_ref()?.task
    }

    pub fn new_slot(&self) -> Option<&NewSlot> {
        self.recovery.as_ref()?.new_slot.as_ref()
    }

    pub fn scan(&self) -> Option<&RecoveryScan> {
        self.recovery.as_ref()?.scan.as_ref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    pub id: u32,
    /// Where it branched off; `None` for the first.
    pub start: Option<Lsn>,
}

/// The last commit whose events were handed to Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SentLsn {
    pub timeline: u32,
    pub commit: Lsn,
}

/// The last event of a committed Kafka transaction. A failover or a restore may reuse `commit`, but not with
/// the same `xid` and time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceOffset {
    pub commit: Lsn,
    pub xid: u32,
    pub unix_millis: i64,
    /// The event's place in its transaction, from 1.
    pub index: u64,
    /// A hash of the prefix whose messages `index` counts, or 0.
    pub prefix: u32,
    /// Where the last dead letter before it was written. If that is lost, nothing may be skipped.
    pub letter: Option<SentLsn>,
}

/// What the holder of the lease last said of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Of the manifest that it runs.
    pub revision: String,
    pub activity: Activity,
    #[serde(rename = "frontier")]
    pub sent_lsn: Option<SentLsn>,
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
