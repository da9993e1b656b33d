//! The publication and the tables, as far as they decide which events reach the stream.

use std::sync::Arc;

use outbox_crds::Pattern;
use serde::{Deserialize, Serialize};

use crate::{ClosedGap, Closing, Gap, GapCause, Lsn, Snapshot, TablePrint, WaitingTable};

/// Changes whenever rows could have stayed out of the stream, even if the change is undone at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and `xmin`.
    pub publication: Option<(u32, u32)>,
    /// In order of OID. In the pipeline's row these are the streamed tables, which its checkpoint is for.
    pub tables: Arc<Vec<TablePrint>>,
    /// `outbox.tables`. In the pipeline's row, each table that matched it at some time since is streamed or waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub table_list: Vec<String>,
    /// In order of OID, and only in the pipeline's row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting: Arc<Vec<WaitingTable>>,
    /// `outbox.messagePrefix`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// `outbox.messagePrefixes`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prefixes: Vec<String>,
    /// Until the first slot is ready: when the pipeline first saw the database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Snapshot>,
    /// After a gap that left the slot in place: a stream that began before this position may not go past it.
    /// PostgreSQL 14 decides once for each connection whether a table is published, and overlooks a later `ATTACH`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reconnect_at: Option<Lsn>,
    /// After a gap or a recovery that left the slot in place: Kafka may have the events that committed before this,
    /// and the stream brings them again. Only in the pipeline's row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats_until: Option<Lsn>,
    /// The pipeline was detached, and is not wholly attached again. It is kept here since a dump voids the positions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
    /// Until the first slot is ready: the existing rows may have been sent before the pipeline had this row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_repeat: bool,
    /// Oldest first, and only in the pipeline's row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed_gaps: Vec<ClosedGap>,
}

impl Fingerprint {
    pub fn oids(&self) -> Vec<u32> {
        self.tables.iter().filter_map(|table| table.oid).collect()
    }

    pub(crate) fn place(&self, oid: u32) -> Result<usize, usize> {
        self.tables.binary_search_by_key(&oid, TablePrint::id)
    }

    pub fn table(&self, oid: u32) -> Option<&TablePrint> {
        self.tables.get(self.place(oid).ok()?)
    }

    pub fn waiting_table(&self, oid: u32) -> Option<&WaitingTable> {
        self.waiting.get(self.waiting.binary_search_by_key(&oid, WaitingTable::oid).ok()?)
    }

    /// Whether the table is streamed or waits.
    pub fn knows(&self, oid: u32) -> bool {
        self.table(oid).is_some() || self.waiting_table(oid).is_some()
    }

    /// What has become of a table of an earlier fingerprint: whatever has the name in `outbox.table`, or else itself
    /// unless it has left.
    pub fn successor(&self, earlier: &TablePrint) -> Option<&TablePrint> {
        match self.table_list.is_empty() {
            true => self.tables.first(),
            false => self.table(earlier.oid?),
        }
    }

    /// Each table of `earlier` that has not left, as it is now and as it was.
    pub fn pairs<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = [&'a TablePrint; 2]> {
        earlier.tables.iter().filter_map(|then| Some([self.successor(then)?, then]))
    }

    /// How many relations a look at it reads, which its cost is in proportion to.
    pub fn relations(&self) -> usize {
        self.tables.iter().map(|table| 1 + table.partitions.len()).sum()
    }

    pub fn message_prefixes(&self) -> impl Iterator<Item = Pattern> {
        let patterns = self.prefixes.iter().map(|text| Pattern::new(text));
        self.prefix.as_deref().map(Pattern::exactly).into_iter().chain(patterns)
    }

    /// Whether the publication is the one of `earlier`. No slot can be read past the dropping of its own.
    pub fn has_publication_of(&self, earlier: &Self) -> bool {
        let oid = |print: &Self| print.publication.map(|(oid, _)| oid);
        oid(self) == oid(earlier)
    }

    /// Whether `earlier` had a prefix that this has not.
    pub(crate) fn has_lost_prefix_of(&self, earlier: &Self) -> bool {
        earlier.message_prefixes().any(|then| self.message_prefixes().all(|now| now != then))
    }

    /// Takes over the leaves of `later`, whose rows are known to reach the stream.
    pub fn admit_leaves_of(&mut self, later: &Self) {
        for index in 0..self.tables.len() {
            let table = &self.tables[index];
            if let Some(later) = later.successor(table).filter(|it| it.leaves != table.leaves) {
                Arc::make_mut(&mut self.tables)[index].admit_leaves_of(later);
            }
        }
    }

    /// What has happened since `earlier` that may have kept events of any table out of the stream.
    /// A prefix that has left a list is none of that while another stays: its messages up to then are still sent.
    pub(crate) fn change_since(&self, earlier: &Self) -> Option<GapCause> {
        if self.pairs(earlier).any(|[now, then]| now.oid != then.oid) {
            Some(GapCause::TableReplaced { moved_to: None })
        } else if self.prefixes.is_empty()
            && (self.prefix.is_none() || earlier.prefixes.is_empty())
            && self.has_lost_prefix_of(earlier)
        {
            Some(GapCause::PrefixChanged)
        } else {
            (self.publication != earlier.publication).then_some(GapCause::PublicationChanged)
        }
    }

    /// This, as the successor of the one in the pipeline's row.
    pub fn succeeding(self, stored: Option<&Self>) -> Self {
        let Some(Self { table_list, waiting, closed_gaps, .. }) = stored.cloned() else {
            return self;
        };
        Self { table_list, waiting, closed_gaps, ..self }
    }

    /// What a detached pipeline keeps of it. The OIDs only tell the tables apart, until they are found by name.
    pub fn detached(self) -> Self {
        let named = |table: &TablePrint| TablePrint::named(table.id(), table.name.clone());
        let waiting = |table: &WaitingTable| WaitingTable {
            print: named(&table.print),
            owed: table.owed.on_another_server(),
            ..table.clone()
        };
        Self {
            publication: None,
            tables: Arc::new(self.tables.iter().map(named).collect()),
            waiting: Arc::new(self.waiting.iter().map(waiting).collect()),
            reconnect_at: None,
            repeats_until: None,
            detached: true,
            ..self
        }
    }

    /// Tables that got a gap together share its id, and it is noted once.
    pub fn note_closed(&mut self, gap: Gap, closing: Closing) {
        if self.closed_gaps.iter().all(|closed| closed.gap.id != gap.id) {
            self.closed_gaps
                .drain(..self.closed_gaps.len().saturating_sub(ClosedGap::MAX_KEPT - 1));
            self.closed_gaps.push(ClosedGap { gap: Gap { finding: None, ..gap }, closing });
        }
    }

    /// Adds or replaces a streamed table.
    pub fn insert(&mut self, table: TablePrint) {
        let (place, tables) = (self.place(table.id()), Arc::make_mut(&mut self.tables));
        match place {
            Ok(index) => tables[index] = table,
            Err(index) => tables.insert(index, table),
        }
    }

    pub fn remove(&mut self, oid: u32) -> Option<TablePrint> {
        let index = self.place(oid).ok()?;
        Some(Arc::make_mut(&mut self.tables).remove(index))
    }

    /// Adds a table that is neither streamed nor waits.
    pub fn add_waiting(&mut self, table: WaitingTable) {
        if !self.knows(table.oid()) {
            let index = self.waiting.partition_point(|other| other.oid() < table.oid());
            Arc::make_mut(&mut self.waiting).insert(index, table);
        }
    }

    pub fn waiting_table_mut(&mut self, oid: u32) -> Option<&mut WaitingTable> {
        let index = self.waiting.binary_search_by_key(&oid, WaitingTable::oid).ok()?;
        Arc::make_mut(&mut self.waiting).get_mut(index)
    }

    pub fn remove_waiting(&mut self, oid: u32) {
        if let Ok(index) = self.waiting.binary_search_by_key(&oid, WaitingTable::oid) {
            Arc::make_mut(&mut self.waiting).remove(index);
        }
    }
}
