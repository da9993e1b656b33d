//! Why the slot may lack events, and why the table may lack them too. The values are stored, and their words are not.

use std::fmt;

use outbox_crds::{Pipeline, status::GapStatus};
use serde::{Deserialize, Serialize};

use crate::Lsn;

/// The slot may lack events that Kafka lacks too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// What a task names to close it.
    pub id: String,
    pub cause: GapCause,
    /// What a recovery found when it looked at the table's rows, which is too costly to repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding: Option<HaltCause>,
}

impl Gap {
    pub fn status(&self) -> GapStatus {
        let awaits_confirmation =
            (self.finding == Some(HaltCause::MessagesUnconfirmed)).then_some(true);
        GapStatus { id: self.id.clone(), cause: self.cause.to_string(), awaits_confirmation }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GapCause {
    RowFromDump,
    Detached,
    SlotMissing,
    /// With PostgreSQL's reason.
    SlotInvalidated(String),
    SlotLeftOver,
    SlotBeingMade,
    SlotAhead {
        slot: Lsn,
        delivered: Lsn,
    },
    /// The slot looks whole, and every try to read it ends with this error.
    SlotUnreadable(String),
    FirstSlotLost,
    ExistingRowsUnsent,
    RowsPrecedeFirstSlot,
    RowsPrecedeJoining,
    /// With what is wrong with the table.
    PassedOver(String),
    PrefixChanged,
    PublicationChanged,
    TableUnpublished,
    TableReplaced {
        moved_to: Option<String>,
    },
    TableUnlogged,
    /// These four name the leaf.
    LeafUnlogged(String),
    LeafRewritten(String),
    PartitionAttached(String),
    ChildUnpublished(String),
    /// Format 1 stored a sentence.
    #[serde(untagged)]
    Described(String),
}

impl fmt::Display for GapCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RowFromDump => {
                f.write_str("the pipeline's row comes from a dump, or was changed by hand")
            }
            Self::Detached => f.write_str("the pipeline was detached"),
            Self::SlotMissing => f.write_str("the slot is gone"),
            Self::SlotInvalidated(why) => write!(f, "PostgreSQL invalidated the slot ({why})"),
            Self::SlotLeftOver => {
                f.write_str("the slot is a leftover from when this server was last the primary")
            }
            Self::SlotBeingMade => f.write_str("someone else is making the slot again"),
            Self::SlotAhead { slot, delivered } => write!(
                f,
                "the slot is at {slot} and Kafka only at {delivered}, so someone moved the slot or made it again"
            ),
            Self::SlotUnreadable(error) => write!(f, "the slot cannot be read ({error})"),
            Self::FirstSlotLost => {
                f.write_str("the first slot was lost or moved before its events were sent")
            }
            Self::ExistingRowsUnsent => f.write_str("the table's existing rows have not been sent"),
            Self::RowsPrecedeFirstSlot => {
                f.write_str("rows were written before the pipeline had a slot")
            }
            Self::RowsPrecedeJoining => f.write_str("rows were written before it was streamed"),
            Self::PassedOver(why) => write!(f, "its events were passed over ({why})"),
            Self::PrefixChanged => f.write_str("outbox.messagePrefix was changed or removed"),
            Self::PublicationChanged => f.write_str("the publication was altered or dropped"),
            Self::TableUnpublished => f.write_str(
                "the table was taken out of the publication, or its entry there was changed",
            ),
            Self::TableReplaced { moved_to: None } => {
                f.write_str("the outbox table was dropped, renamed or replaced")
            }
            Self::TableReplaced { moved_to: Some(name) } => {
                write!(f, "the outbox table became {name}, and another table took its name")
            }
            Self::TableUnlogged => {
                f.write_str("the table or one of its partitions was unlogged or a foreign table")
            }
            Self::LeafUnlogged(name) => write!(f, "{name} was written to while it was unlogged"),
            Self::LeafRewritten(name) => write!(
                f,
                "{name} was rewritten, which loses nothing unless it was unlogged for a time"
            ),
            Self::PartitionAttached(name) => {
                write!(f, "the partition {name} may have held rows when it was attached")
            }
            Self::ChildUnpublished(name) => {
                write!(
                    f,
                    "the child table {name} may have held rows before it was in the publication"
                )
            }
            Self::Described(sentence) => f.write_str(sentence),
        }
    }
}

/// Why the pipeline halts at a gap, where it would otherwise read the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HaltCause {
    OnGapHalt,
    Messages,
    EarlierPrefix,
    Dump,
    NoCheckpoint,
    OtherTable,
    TableLeft,
    PartitionRemoved,
    OtherRetention,
    RetentionWentPast,
    RereadFails,
    RowsVanished,
    RowsRemoved,
    RowsChanged,
    RowsTooFew,
    RowsJoined,
    RowsUnrecorded,
    ColumnChanged,
    NoJournal,
    JournalInterrupted,
    JournalTrimmed,
    JournalTooLong,
    /// These three come of attaching.
    MessagesUnconfirmed,
    RowsWrittenMeanwhile,
    RowsUnproven,
}

impl HaltCause {
    /// Whether only the proof is lacking, and nothing is known to be gone.
    pub fn is_lack_of_proof(self) -> bool {
        use HaltCause::*;
        matches!(
            self,
            RowsJoined
                | RowsUnrecorded
                | ColumnChanged
                | NoJournal
                | JournalInterrupted
                | JournalTrimmed
        )
    }

    /// An explicit `onGap: Recover` waives the journal's proof, except on a table of `outbox.create` that had a journal.
    pub(crate) fn halts(self, pipeline: &Pipeline, had_journal: bool) -> bool {
        let is_vouched_for =
            pipeline.vouches_for_table() && !(pipeline.spec.outbox.create && had_journal);
        !(self.is_lack_of_proof() && is_vouched_for)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::OnGapHalt => "delivery.onGap is Halt",
            Self::Messages => "no table holds the messages of outbox.messagePrefix",
            Self::EarlierPrefix => "only the slot can hold messages of the earlier prefix",
            Self::Dump => {
                "the database was restored from a dump, so the checkpoint means nothing in it"
            }
            Self::NoCheckpoint => {
                "the slot's backlog had not been sent yet, so there is no checkpoint"
            }
            Self::OtherTable => "the table is not the one that the checkpoint was taken on",
            Self::TableLeft => "the table was dropped, or no longer matches",
            Self::RowsTooFew => "the table has fewer rows than the stream has passed over",
            Self::PartitionRemoved => "a partition was removed since the checkpoint",
            Self::OtherRetention => {
                "the retention of a pipeline with another stateSchema may have removed rows since the checkpoint"
            }
            Self::RetentionWentPast => {
                "retention has removed rows that were written after the checkpoint"
            }
            Self::RereadFails => {
                "reading the table failed again and again, as the relay's log shows"
            }
            Self::RowsVanished => {
                "rows were removed or changed while the table was being read, before they were sent"
            }
            Self::RowsRemoved => {
                "the journal shows rows that may be undelivered and are not found: they were deleted, truncated, \
                 removed with their partition, or written with a tx that is not their own"
            }
            Self::RowsChanged => {
                "the journal shows that rows which may be undelivered were updated"
            }
            Self::RowsJoined => {
                "only you can say whether to send the rows that came with an attached or child table"
            }
            Self::RowsUnrecorded => {
                "the journal has no record of some rows that may be undelivered"
            }
            Self::ColumnChanged => "a column was dropped or given new values since the checkpoint",
            Self::NoJournal => {
                "the table had no journal at the checkpoint, so nothing proves that it still has every row"
            }
            Self::JournalInterrupted => {
                "the journal or its trigger was disabled, dropped or changed since the checkpoint"
            }
            Self::MessagesUnconfirmed => {
                "only you can confirm that no event was written meanwhile that left no row, such as a logical message, as either command does"
            }
            Self::RowsWrittenMeanwhile => {
                "rows were written meanwhile, and delivery.onGap is Halt, as it is for a table with no journal"
            }
            Self::RowsUnproven => {
                "the table has changed so that its proof cannot tell some new rows from delivered ones"
            }
            Self::JournalTooLong => "the table could not be compared with its journal in time",
            Self::JournalTrimmed => "the journal no longer reaches back to the checkpoint",
        }
    }
}

impl fmt::Display for HaltCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cause_is_stored_as_a_value_and_a_sentence_of_format_1_still_reads() {
        for (stored, cause) in [
            (json!("slotMissing"), GapCause::SlotMissing),
            (json!({"slotUnreadable": "why"}), GapCause::SlotUnreadable("why".into())),
            (json!("the slot is gone"), GapCause::Described("the slot is gone".into())),
        ] {
            assert_eq!(json!(cause), stored);
            assert_eq!(serde_json::from_value::<GapCause>(stored).unwrap(), cause);
        }
    }
}
