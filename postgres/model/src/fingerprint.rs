//! The catalog, as far as it decides which rows reach the stream and which stay in the table. No I/O.

use serde::{Deserialize, Serialize};

use crate::{GapCause, HaltCause, Lsn, Removals, Snapshot};

/// Changes whenever rows could have stayed out of the stream, even if the change is undone at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and `xmin`.
    pub publication: Option<(u32, u32)>,
    pub tables: Vec<TablePrint>,
    /// `outbox.messagePrefix`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// Until the first slot is ready: when the pipeline first saw the database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Snapshot>,
    /// After a gap that left the slot in place: a stream that began before this position may not go past it.
    /// PostgreSQL 14 decides once for each connection whether a table is published, and overlooks a later `ATTACH`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reconnect_at: Option<Lsn>,
    /// What retention had removed by then. It has a table of its own, so it is not stored with the rest.
    #[serde(skip)]
    pub removals: Removals,
}

/// Format 1 has the fields up to `unlogged`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TablePrint {
    schema: String,
    name: String,
    oid: Option<u32>,
    /// The catalog rows that put it in the publication.
    entries: Vec<u32>,
    /// All tables below it, in order of OID. A re-read must find each, and the stream may name each.
    partitions: Vec<u32>,
    unlogged: bool,
    /// The transaction that made the table. `pg_upgrade` keeps the OID, and changes this.
    created_by: Option<u32>,
    /// Where the publication takes in a whole schema: the transaction that put the table there.
    moved_by: Option<u32>,
    /// The type and the `xmin` of each column. A dropped one has the type 0.
    #[serde(default)]
    columns: Vec<(u32, u32)>,
    /// The version of the journal, if that records every write.
    journal: Option<String>,
    /// In order of OID. In the pipeline's row these are the newest whose rows are known to reach the stream.
    leaves: Option<Vec<Leaf>>,
}

/// A table that holds rows of the outbox: a partition, a child by inheritance, or the outbox itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u32, u64, Storage)", into = "(u32, u64, Storage)")]
pub struct Leaf {
    pub oid: u32,
    /// The sum of the `xmin`s of the catalog rows that tie it to the outbox and to the publication.
    pub link: u64,
    pub storage: Storage,
}

/// Changes when `ALTER TABLE` rewrites a table, as `SET UNLOGGED` and `SET LOGGED` do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    /// The transaction that made its TOAST table, which `VACUUM FULL`, `CLUSTER` and `TRUNCATE` keep.
    Toast(u32),
    /// With no TOAST table there is only the file, which those three replace as well.
    File(u32),
}

impl From<(u32, u64, Storage)> for Leaf {
    fn from((oid, link, storage): (u32, u64, Storage)) -> Self {
        Self { oid, link, storage }
    }
}

impl From<Leaf> for (u32, u64, Storage) {
    fn from(leaf: Leaf) -> Self {
        (leaf.oid, leaf.link, leaf.storage)
    }
}

impl Fingerprint {
    /// The OID under which the table's rows are streamed.
    pub fn table(&self) -> Option<u32> {
        self.tables.first()?.oid
    }

    pub fn partitions(&self) -> &[u32] {
        self.tables.first().map_or(&[], |table| &table.partitions)
    }

    pub fn has_partition(&self, oid: u32) -> bool {
        self.partitions().binary_search(&oid).is_ok()
    }

    /// `None` in a fingerprint of format 1.
    pub fn leaves(&self) -> Option<&[Leaf]> {
        self.tables.first()?.leaves.as_deref()
    }

    pub fn leaf(&self, oid: u32) -> Option<Leaf> {
        let leaves = self.leaves()?;
        leaves.get(leaves.binary_search_by_key(&oid, |leaf| leaf.oid).ok()?).copied()
    }

    /// The transactions that last made or rewrote a leaf. Each is the `xmin` of all rows that it copied.
    pub fn rewriters(&self) -> impl Iterator<Item = u32> {
        self.leaves().unwrap_or_default().iter().filter_map(|leaf| match leaf.storage {
            Storage::Toast(transaction) => Some(transaction),
            Storage::File(_) => None,
        })
    }

    fn journal(&self) -> Option<&str> {
        self.tables.first()?.journal.as_deref()
    }

    pub fn has_journal(&self) -> bool {
        self.journal().is_some()
    }

    /// Whether the journal has recorded every write since `earlier`.
    pub fn has_journal_of(&self, earlier: &Self) -> bool {
        self.has_journal() && self.journal() == earlier.journal()
    }

    /// Whether the publication is the one of `earlier`. No slot can be read past the dropping of its own.
    pub fn has_publication_of(&self, earlier: &Self) -> bool {
        let oid = |print: &Self| print.publication.map(|(oid, _)| oid);
        oid(self) == oid(earlier)
    }

    /// Whether all catalog rows were written anew since `earlier`, so that their versions say nothing.
    pub fn is_rebuilt_since(&self, earlier: &Self) -> bool {
        self.differs(earlier, |table| table.created_by)
    }

    /// Whether both have a value, and not the same.
    fn differs(&self, earlier: &Self, value: impl Fn(&TablePrint) -> Option<u32>) -> bool {
        let [now, then] = [self, earlier].map(|print| print.tables.first().and_then(&value));
        now.zip(then).is_some_and(|(now, then)| now != then)
    }

    fn has_lost_prefix_of(&self, earlier: &Self) -> bool {
        earlier.prefix.is_some() && self.prefix != earlier.prefix
    }

    pub fn is_unlogged(&self) -> bool {
        self.tables.iter().any(|table| table.unlogged)
    }

    fn columns(&self) -> &[(u32, u32)] {
        self.tables.first().map_or(&[], |table| &table.columns)
    }

    /// Whether `transaction` added or altered a column.
    pub fn has_column_from(&self, transaction: u32) -> bool {
        self.columns().iter().any(|(_, version)| *version == transaction)
    }

    /// Whether a column of `earlier` was dropped, or given new values by `ALTER TABLE`. No trigger sees that.
    pub fn has_changed_column_of(&self, earlier: &Self) -> bool {
        let is_changed =
            |((kind, version), (old_kind, old_version)): (&(u32, u32), &(u32, u32))| {
                kind != old_kind
                    || (version != old_version && self.rewriters().any(|it| it == *version))
            };
        self.columns().iter().zip(earlier.columns()).any(is_changed)
    }

    /// Takes over the leaves of `later`, whose rows are known to reach the stream.
    pub fn admit_leaves_of(&mut self, later: &Self) {
        for (table, later) in self.tables.iter_mut().zip(&later.tables) {
            if table.leaves != later.leaves {
                table.leaves.clone_from(&later.leaves);
                table.partitions.extend(&later.partitions);
                table.partitions.sort_unstable();
                table.partitions.dedup();
            }
        }
    }

    /// What has happened to the publication or the table since `earlier` that may have kept rows out of the stream.
    pub fn change_since(&self, earlier: &Self) -> Option<GapCause> {
        let entries = |print: &Self| print.tables.first().map(|table| table.entries.clone());
        if self.table() != earlier.table() {
            Some(GapCause::TableReplaced { moved_to: None })
        } else if self.has_lost_prefix_of(earlier) {
            Some(GapCause::PrefixChanged)
        } else if self.publication != earlier.publication {
            Some(GapCause::PublicationChanged)
        } else if entries(self) != entries(earlier) || self.differs(earlier, |it| it.moved_by) {
            Some(GapCause::TableUnpublished)
        } else if self.is_unlogged() != earlier.is_unlogged() {
            Some(GapCause::TableUnlogged)
        } else {
            None
        }
    }

    /// What the catalog shows to have happened since `earlier` that may have taken events out of the table.
    pub fn loss_since(&self, earlier: &Self) -> Option<HaltCause> {
        let is_gone =
            |oid: &u32| !self.has_partition(*oid) && !self.removals.partitions.contains(oid);
        if self.table() != earlier.table() {
            Some(HaltCause::OtherTable)
        } else if self.has_lost_prefix_of(earlier) {
            Some(HaltCause::EarlierPrefix)
        } else if self.removals.elsewhere && self.change_since(earlier).is_some() {
            // A publication holds back the retention of other state schemas only while it has the table.
            Some(HaltCause::OtherRetention)
        } else if earlier.partitions().iter().any(is_gone) {
            // Not even a journal can vouch for it, since nothing shows any more whether its trigger was disabled.
            Some(HaltCause::PartitionRemoved)
        } else {
            None
        }
    }
}
