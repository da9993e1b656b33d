//! What may become the next checkpoint: a snapshot, a position and the catalog, read together.

use crate::{Fingerprint, GapCause, Lsn, Publication, Snapshot};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct CheckpointCandidate {
    pub snapshot: Snapshot,
    /// Read after the snapshot, so every commit visible in that lies before it.
    pub lsn: Lsn,
    pub fingerprint: Fingerprint,
    /// A change to the fingerprint's catalog rows may be in force for decoding, and not yet visible.
    pub in_flux: bool,
    pub publication: Option<Publication>,
    pub partitioned: bool,
    /// Its leaves have not been compared with those in the pipeline's row.
    #[serde(skip)]
    pub unexamined: bool,
    /// The leaves that may have rows which the stream lacks.
    #[serde(skip)]
    pub unstreamed: Vec<Unstreamed>,
    /// What the table in the pipeline's row is called now, if that is not the pipeline's name for it.
    #[serde(skip)]
    pub moved_to: Option<String>,
}

impl CheckpointCandidate {
    /// What has happened since `earlier` that may have kept rows out of the stream.
    pub fn change_since(&self, earlier: &Fingerprint) -> Option<GapCause> {
        match self.fingerprint.change_since(earlier) {
            Some(GapCause::TableReplaced { .. }) => {
                Some(GapCause::TableReplaced { moved_to: self.moved_to.clone() })
            }
            None => self.unstreamed.first().map(|leaf| leaf.cause.clone()),
            change => change,
        }
    }

    /// The leaves that brought rows with them. No snapshot tells which of their rows were delivered.
    pub fn joined_with_rows(&self) -> Vec<u32> {
        self.unstreamed.iter().filter(|leaf| leaf.has_joined()).map(|leaf| leaf.oid).collect()
    }

    /// Whether the publication exists, and each insert into the table, if one is named, reaches the stream.
    pub fn is_published(&self) -> bool {
        if self.fingerprint.tables.is_empty() {
            return self.publication.is_some();
        }
        self.fingerprint.table().is_some()
            && !self.fingerprint.is_unlogged()
            && self.publication.as_ref().is_some_and(|found| found.carries(self.partitioned))
    }

    /// Whether it can be a checkpoint, if it shows no change.
    pub fn is_settled(&self) -> bool {
        self.is_published() && !self.in_flux && !self.unexamined
    }
}

/// A leaf with rows that the stream may lack.
#[derive(Clone, Debug)]
pub struct Unstreamed {
    pub oid: u32,
    pub cause: GapCause,
}

impl Unstreamed {
    pub fn has_joined(&self) -> bool {
        matches!(self.cause, GapCause::PartitionAttached(_) | GapCause::ChildUnpublished(_))
    }
}
