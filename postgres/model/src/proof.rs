//! What a journal is asked to prove before a recovery is trusted.

use crate::{Fingerprint, PipelineState, Progress, Rows, Snapshot};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    /// That the table has, unchanged, every row that the checkpoint with this snapshot does not cover.
    SinceCheckpoint(Snapshot),
    /// That a table which was empty at this snapshot has lost no row while there was no slot yet.
    BeforeFirstSlot(Snapshot),
}

impl Proof {
    /// `None` if no journal has recorded all the time since the checkpoint.
    pub fn since_checkpoint(progress: &Progress, now: &Fingerprint) -> Option<Self> {
        progress.fingerprint.as_ref().filter(|then| now.has_journal_of(then))?;
        progress.snapshot.clone().map(Self::SinceCheckpoint)
    }

    /// The proof for a recovery that sends `rows`, if one can be had.
    pub fn of_recovery(
        rows: Rows,
        state: &PipelineState,
        progress: &Progress,
        now: &Fingerprint,
    ) -> Option<Self> {
        match rows {
            Rows::SinceCheckpoint => Self::since_checkpoint(progress, now),
            Rows::All if state.found_empty && !progress.started && now.has_journal() => {
                progress.fingerprint.as_ref()?.first_seen.clone().map(Self::BeforeFirstSlot)
            }
            Rows::All | Rows::None => None,
        }
    }
}
