//! The one gap rule: whether the slot still holds every event that Kafka lacks.

mod cause;
mod closed;

use std::collections::BTreeMap;

pub use self::{
    cause::{Gap, GapCause, HaltCause},
    closed::{ClosedGap, Closing},
};
use crate::{CheckpointCandidate, Lsn, NewSlot, Progress, Slot, Timeline};

/// What the database shows now.
pub struct ObservedState {
    pub candidate: CheckpointCandidate,
    pub slot: Option<Slot>,
    pub timeline: Timeline,
}

impl ObservedState {
    /// Why the slot may lack events that Kafka lacks too.
    pub fn gap(&self, progress: &Progress) -> Option<GapCause> {
        if progress.was_detached() {
            return Some(GapCause::Detached);
        }
        let Some(delivered) = progress.delivered else { return Some(GapCause::RowFromDump) };
        match self.slot_position(progress) {
            Err(cause) => Some(cause),
            Ok(slot) if slot > delivered => Some(GapCause::SlotAhead { slot, delivered }),
            Ok(_) => self.candidate.change_since(progress.fingerprint.as_ref()?),
        }
    }

    /// The tables whose events the slot may lack, if it has all of another's.
    pub fn gaps_of_tables(&self, progress: &Progress) -> Option<Vec<(u32, GapCause)>> {
        let (stored, now) = (progress.fingerprint.as_ref()?, &self.candidate.fingerprint);
        let is_slot_whole = self.slot_position(progress).ok()? <= progress.delivered?;
        let unpublished = self.candidate.tables().filter(|(_, seen)| !seen.is_published);
        let unpublished = unpublished.map(|(table, _)| (table.id(), GapCause::TableUnpublished));
        let tables = BTreeMap::from_iter(unpublished.chain(self.candidate.changed_tables(stored)));
        let spares_another = (1..now.pairs(stored).count()).contains(&tables.len());
        (is_slot_whole && now.change_since(stored).is_none() && spares_another)
            .then(|| tables.into_iter().collect())
    }

    /// Whether a recovery would drop a slot that may still hold what a table lacks.
    pub fn has_old_slot(&self, progress: &Progress) -> bool {
        self.slot_position(progress).is_ok() && progress.new_slot().is_none()
    }

    /// The slot's position, or why nothing can be read from it.
    fn slot_position(&self, progress: &Progress) -> Result<Lsn, GapCause> {
        let slot = self.slot.as_ref().ok_or(GapCause::SlotMissing)?;
        let known = progress.timeline.filter(|known| known.id != self.timeline.id);
        match &slot.invalidated {
            Some(why) => Err(GapCause::SlotInvalidated(why.clone())),
            None if slot.is_leftover(known.and_then(|known| known.start)) => {
                Err(GapCause::SlotLeftOver)
            }
            None => slot.confirmed.ok_or(GapCause::SlotBeingMade),
        }
    }

    /// Whether the slot that an earlier try of this recovery made has been lost or moved.
    pub fn lacks_new_slot(&self, progress: &Progress) -> bool {
        let Some(NewSlot::Made(start)) = progress.new_slot() else { return false };
        self.slot_position(progress) != Ok(*start)
    }

    /// Whether the slot is the one that could not be read, and still looks whole.
    pub fn has_unreadable_slot(&self, progress: &Progress) -> bool {
        matches!(progress.gap, Some(Gap { cause: GapCause::SlotUnreadable(_), .. }))
            && progress.new_slot().is_none()
            && self.slot_position(progress).is_ok()
    }

    /// Where a stream can resume if the gap is accepted. `None` if nothing can be read from the slot.
    pub fn resume_lsn(&self, progress: &Progress) -> Option<Lsn> {
        let position = self.slot_position(progress).ok();
        let position = position.filter(|_| !self.has_unreadable_slot(progress))?;
        Some(position.max(progress.delivered.unwrap_or_default()))
    }
}
