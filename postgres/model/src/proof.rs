//! Whether a table can stand in for the slot, and what its journal is asked to prove before that is trusted.

use outbox_crds::{Pipeline, spec::OnGap};

use crate::{HaltCause, MarkRanges, Snapshot, TablePrint};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    /// That the table has, unchanged, every row that the checkpoint with this snapshot does not cover.
    SinceCheckpoint(Snapshot),
    /// That a table which was empty at this snapshot has lost no row while it was not streamed yet.
    BeforeFirstSlot(Snapshot),
    /// That every row which the journal has after this `position` is unchanged, and among `rows`.
    SinceDetaching { position: i64, rows: MarkRanges },
}

/// One table at a checkpoint.
#[derive(Clone, Copy)]
pub struct TableCheckpoint<'a> {
    /// Kafka has every event visible in this.
    pub snapshot: Option<&'a Snapshot>,
    pub table: &'a TablePrint,
}

impl TableCheckpoint<'_> {
    /// Why reading the table again might not find all that Kafka lacks, given how it is `now`. With none, the journal's
    /// [`Proof`] has the last word.
    pub(crate) fn why_unsafe_to_recover(
        self,
        pipeline: &Pipeline,
        now: Option<&TablePrint>,
        is_same_publication: bool,
    ) -> Option<HaltCause> {
        let Some(checkpoint) = self.snapshot else { return Some(HaltCause::NoCheckpoint) };
        let (Some(now), then) = (now, self.table) else { return Some(HaltCause::TableLeft) };
        let unproven = if !then.has_journal() {
            Some(HaltCause::NoJournal)
        } else if !now.has_journal_of(then) {
            Some(HaltCause::JournalInterrupted)
        } else {
            now.has_changed_column_of(then).then_some(HaltCause::ColumnChanged)
        };
        let on_gap = pipeline.on_gap_of_table(pipeline.spec.outbox.create || then.has_journal());
        (now.loss_since(then, is_same_publication))
            .or(now.removals.went_past(checkpoint).then_some(HaltCause::RetentionWentPast))
            .or((on_gap == OnGap::Halt).then_some(HaltCause::OnGapHalt))
            .or(unproven.filter(|cause| cause.halts(pipeline, then.has_journal())))
    }

    /// `None` if no journal has recorded all the time since.
    pub fn proof(self, now: &TablePrint) -> Option<Proof> {
        let snapshot = self.snapshot.filter(|_| now.has_journal_of(self.table));
        snapshot.cloned().map(Proof::SinceCheckpoint)
    }
}
