//! The catalog, as far as it decides which rows of one table reach the stream and which stay in the table.

use outbox_crds::TableName;
use serde::{Deserialize, Serialize};

use crate::{GapCause, HaltCause, Lsn, Removals};

/// Format 1 has the fields up to `unlogged`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TablePrint {
    #[serde(flatten)]
    pub name: TableName,
    /// Its rows are streamed under this. `None` while there is no table of the name in `outbox.table`.
    pub oid: Option<u32>,
    /// The catalog rows that put it in the publication.
    entries: Vec<u32>,
    /// All tables below it, in order of OID. A re-read must find each, and the stream may name each.
    pub partitions: Vec<u32>,
    pub unlogged: bool,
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
    /// `None` in format 1.
    pub leaves: Option<Vec<Leaf>>,
    /// Kept until the checkpoint is past both of its positions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined: Option<Joined>,
    /// What retention had removed by then. It has a table of its own, so it is not stored with the rest.
    #[serde(skip)]
    pub removals: Removals,
}

/// Where a table has just joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    /// Only a stream that begins here or later is sure to have all of its events. A WAL sender that meets a writer
    /// from before `ADD TABLE` may take the table for unpublished from then on.
    pub at: Lsn,
    /// Its rows that committed before this may have been read from the table and sent.
    pub rows_until: Option<Lsn>,
}

impl Joined {
    pub fn is_behind(&self, delivered: Lsn) -> bool {
        self.at <= delivered && self.rows_until <= Some(delivered)
    }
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

impl TablePrint {
    /// Of a table that nothing else is known of.
    pub fn named(oid: u32, name: TableName) -> Self {
        Self {
            name,
            oid: Some(oid),
            entries: Vec::new(),
            partitions: Vec::new(),
            unlogged: false,
            created_by: None,
            moved_by: None,
            columns: Vec::new(),
            journal: None,
            leaves: None,
            joined: None,
            removals: Removals::default(),
        }
    }

    pub fn with_joined(&self, joined: Option<Joined>) -> Self {
        Self { joined, ..self.clone() }
    }

    /// Its OID, or one that no table has.
    pub fn id(&self) -> u32 {
        self.oid.unwrap_or_default()
    }

    /// The OIDs of itself and all below it.
    pub fn family(&self) -> impl Iterator<Item = u32> {
        self.oid.iter().chain(&self.partitions).copied()
    }

    pub fn has_partition(&self, oid: u32) -> bool {
        self.partitions.binary_search(&oid).is_ok()
    }

    pub fn leaf(&self, oid: u32) -> Option<Leaf> {
        let leaves = self.leaves.as_ref()?;
        leaves.get(leaves.binary_search_by_key(&oid, |leaf| leaf.oid).ok()?).copied()
    }

    /// The transactions that last made or rewrote a leaf. Each is the `xmin` of all rows that it copied.
    pub fn rewriters(&self) -> impl Iterator<Item = u32> {
        self.leaves.iter().flatten().filter_map(|leaf| match leaf.storage {
            Storage::Toast(transaction) => Some(transaction),
            Storage::File(_) => None,
        })
    }

    pub fn has_journal(&self) -> bool {
        self.journal.is_some()
    }

    /// Whether the journal has recorded every write since `earlier`.
    pub fn has_journal_of(&self, earlier: &Self) -> bool {
        self.has_journal() && self.journal == earlier.journal
    }

    /// Whether all catalog rows were written anew since `earlier`, so that their versions say nothing.
    pub fn is_rebuilt_since(&self, earlier: &Self) -> bool {
        differ(self.created_by, earlier.created_by)
    }

    /// Whether `transaction` added or altered a column.
    pub fn has_column_from(&self, transaction: u32) -> bool {
        self.columns.iter().any(|(_, version)| *version == transaction)
    }

    /// Whether a column of `earlier` was dropped, or given new values by `ALTER TABLE`. No trigger sees that.
    pub fn has_changed_column_of(&self, earlier: &Self) -> bool {
        let is_changed =
            |((kind, version), (old_kind, old_version)): (&(u32, u32), &(u32, u32))| {
                kind != old_kind
                    || (version != old_version && self.rewriters().any(|it| it == *version))
            };
        self.columns.iter().zip(&earlier.columns).any(is_changed)
    }

    /// Takes over the leaves of `later`, whose rows are known to reach the stream.
    pub(crate) fn admit_leaves_of(&mut self, later: &Self) {
        self.leaves.clone_from(&later.leaves);
        self.partitions.extend(&later.partitions);
        self.partitions.sort_unstable();
        self.partitions.dedup();
    }

    /// What has happened to the same table since `earlier` that may have kept rows out of the stream.
    pub fn change_since(&self, earlier: &Self) -> Option<GapCause> {
        if self.entries != earlier.entries || differ(self.moved_by, earlier.moved_by) {
            Some(GapCause::TableUnpublished)
        } else {
            (self.unlogged != earlier.unlogged).then_some(GapCause::TableUnlogged)
        }
    }

    /// What the catalog shows to have happened since `earlier` that may have taken events out of the table.
    /// `is_same_publication` unless that may have been altered meanwhile.
    pub(crate) fn loss_since(
        &self,
        earlier: &Self,
        is_same_publication: bool,
    ) -> Option<HaltCause> {
        let is_gone =
            |oid: &u32| !self.has_partition(*oid) && !self.removals.partitions.contains(oid);
        let was_published = is_same_publication && self.change_since(earlier).is_none();
        if self.oid != earlier.oid {
            Some(HaltCause::OtherTable)
        } else if self.removals.elsewhere && !was_published {
            // A publication holds back the retention of other state schemas only while it has the table.
            Some(HaltCause::OtherRetention)
        } else if earlier.partitions.iter().any(is_gone) {
            // Not even a journal can vouch for it, since nothing shows any more whether its trigger was disabled.
            Some(HaltCause::PartitionRemoved)
        } else {
            None
        }
    }
}

/// Whether both have a value, and not the same.
fn differ(now: Option<u32>, then: Option<u32>) -> bool {
    now.zip(then).is_some_and(|(now, then)| now != then)
}
