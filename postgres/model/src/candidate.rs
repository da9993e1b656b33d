//! What may become the next checkpoint: a snapshot, a position and the catalog, read together.

use serde::Deserialize;

use crate::{Fingerprint, GapCause, Lsn, Snapshot, TablePrint};

#[derive(Clone, Debug, Deserialize)]
pub struct CheckpointCandidate {
    pub snapshot: Snapshot,
    /// Read after the snapshot, so every commit visible in that lies before it.
    pub lsn: Lsn,
    pub fingerprint: Fingerprint,
    /// A change to the publication's own row may be in force for decoding, and not yet visible.
    pub in_flux: bool,
    /// One for each table of the fingerprint.
    pub sightings: Vec<Sighting>,
    /// Its leaves have not been compared with those in the pipeline's row.
    #[serde(skip)]
    pub unexamined: bool,
    /// The leaves that may have rows which the stream lacks.
    #[serde(skip)]
    pub unstreamed: Vec<Unstreamed>,
    /// What the table in the pipeline's row is called now, if that is not the name in `outbox.table`.
    #[serde(skip)]
    pub moved_to: Option<String>,
}

/// What a candidate shows of a table, and no checkpoint keeps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sighting {
    /// A change to its catalog rows may be in force for decoding, and not yet visible.
    pub in_flux: bool,
    pub partitioned: bool,
    /// The publication has it, if not in a way that serves.
    pub is_listed: bool,
    /// Every insert reaches the stream, whole and under the name of the table or a child.
    pub is_published: bool,
    /// The transaction that made it put it in the publication by name.
    pub is_born_published: bool,
    /// PostgreSQL publishes the children that a table has when it is added, and no later one.
    pub missing_children: Vec<u32>,
}

impl CheckpointCandidate {
    pub fn tables(&self) -> impl Iterator<Item = (&TablePrint, &Sighting)> {
        self.fingerprint.tables.iter().zip(&self.sightings)
    }

    pub fn sighting(&self, oid: u32) -> Option<&Sighting> {
        self.sightings.get(self.fingerprint.place(oid).ok()?)
    }

    /// The same of one table alone.
    pub fn of_table(&self, oid: u32) -> Option<Self> {
        let tables = vec![self.fingerprint.table(oid)?.clone()].into();
        let fingerprint = Fingerprint { tables, ..self.fingerprint.clone() };
        let sightings = vec![self.sighting(oid)?.clone()];
        Some(Self { fingerprint, sightings, unstreamed: Vec::new(), ..self.clone() })
    }

    /// What has happened since `earlier` that may have kept events out of the stream.
    pub fn change_since(&self, earlier: &Fingerprint) -> Option<GapCause> {
        match self.fingerprint.change_since(earlier) {
            Some(GapCause::TableReplaced { .. }) => {
                Some(GapCause::TableReplaced { moved_to: self.moved_to.clone() })
            }
            None => self.changed_tables(earlier).next().map(|(_, cause)| cause),
            change => change,
        }
    }

    /// The same for each table by itself.
    pub(crate) fn changed_tables<'a>(
        &'a self,
        earlier: &'a Fingerprint,
    ) -> impl Iterator<Item = (u32, GapCause)> {
        self.fingerprint.pairs(earlier).filter_map(|[now, then]| {
            let of_leaf = || Some(self.unstreamed_of(now).next()?.cause.clone());
            Some((now.id(), now.change_since(then).or_else(of_leaf)?))
        })
    }

    fn unstreamed_of(&self, table: &TablePrint) -> impl Iterator<Item = &Unstreamed> {
        self.unstreamed.iter().filter(|leaf| leaf.table == table.id())
    }

    /// The leaves that brought rows with them. No snapshot tells which of their rows were delivered.
    pub fn joined_with_rows(&self, table: &TablePrint) -> Vec<u32> {
        self.unstreamed_of(table).filter(|leaf| leaf.has_joined()).map(|leaf| leaf.oid).collect()
    }

    /// Whether the publication exists, and carries one of the tables if there are any.
    pub fn is_published(&self) -> bool {
        self.fingerprint.publication.is_some()
            && (self.sightings.is_empty() || self.sightings.iter().any(|table| table.is_published))
    }

    /// Whether it can be a checkpoint, if it shows no change.
    pub fn is_settled(&self) -> bool {
        self.fingerprint.publication.is_some()
            && self.sightings.iter().all(|table| table.is_published && !table.in_flux)
            && !self.in_flux
            && !self.unexamined
    }
}

/// A leaf with rows that the stream may lack.
#[derive(Clone, Debug)]
pub struct Unstreamed {
    pub table: u32,
    pub oid: u32,
    pub cause: GapCause,
}

impl Unstreamed {
    fn has_joined(&self) -> bool {
        matches!(self.cause, GapCause::PartitionAttached(_) | GapCause::ChildUnpublished(_))
    }
}
