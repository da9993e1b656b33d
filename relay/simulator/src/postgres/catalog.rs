//! Snapshots and the catalog, as the relay's queries show them.

use outbox_model::{
    CheckpointCandidate, Column, Fingerprint, GapCause, Lsn, Progress, Replication, Slot, Snapshot,
    Standby, Synchronous, Table, Unstreamed,
};
use serde_json::json;

use super::{Change, Open, Postgres};
use crate::{
    application::{COLUMNS, Detour, Event},
    setup::{PREFIX, Setup},
};

pub const TABLE: u32 = 7;

/// What a snapshot sees of the changes to the catalog.
#[derive(Clone, Default, PartialEq)]
pub struct CatalogVersion {
    alterations: usize,
    leaves: Vec<u32>,
}

/// The partition of a row that came by a detour.
pub fn leaf_of(event: &Event) -> u32 {
    100 + event.id as u32
}

pub fn table() -> Table {
    let column = |name: &str| Column {
        name: name.into(),
        type_name: "text".into(),
        modifier: -1,
        ..Column::default()
    };
    Table { path: "s.t".into(), columns: COLUMNS.map(column).into(), ..Table::default() }
}

/// With no snapshot or position yet.
pub fn candidate(
    setup: &Setup,
    CatalogVersion { alterations, leaves }: &CatalogVersion,
) -> CheckpointCandidate {
    let has_table = alterations.is_multiple_of(2);
    let table = json!({
        "schema": "s", "name": "t", "oid": TABLE, "entries": Vec::from_iter(has_table.then_some(alterations)),
        "partitions": leaves, "leaves": Vec::from_iter(leaves.iter().map(|oid| json!([oid, 1, {"toast": 1}]))),
        "unlogged": false, "journal": setup.has_journal.then_some("1"),
    });
    serde_json::from_value(json!({
        "snapshot": "1:1:", "lsn": "0/0", "in_flux": false, "partitioned": true,
        "fingerprint": {"publication": [1, 1], "tables": [table], "prefix": setup.has_messages.then_some(PREFIX)},
        "publication": {"owned": true, "operations": ["insert"], "via_root": true, "has_table": has_table, "filtered": false},
    }))
    .unwrap()
}

/// Tells whether `snapshot` sees a committed transaction. Unless `exact`, it goes by the lower bound alone.
pub fn is_visible(snapshot: &Snapshot, exact: bool) -> impl Fn(u64) -> bool + use<> {
    let text = snapshot.to_string();
    let numbers: Vec<u64> = text.split([':', ',']).flat_map(str::parse).collect();
    move |xid| xid < numbers[0] || (exact && xid < numbers[1] && !numbers[2..].contains(&xid))
}

impl Postgres {
    pub(super) fn snapshot(&self, hides: impl Fn(&Open) -> bool) -> Snapshot {
        let hidden =
            Vec::from_iter(self.running.iter().filter(|open| hides(open)).map(|open| open.xid));
        let (oldest, next) = (hidden.first().unwrap_or(&self.next_xid), self.next_xid);
        let hidden = Vec::from_iter(hidden.iter().map(u64::to_string)).join(",");
        format!("{oldest}:{next}:{hidden}").parse().unwrap()
    }

    pub fn candidate(&mut self) -> CheckpointCandidate {
        let is_hidden =
            self.running.iter().any(|open| open.alters_publication && open.has_committed);
        if is_hidden {
            self.run.cover("a change to the publication is in flux");
        }
        let detoured =
            self.events.iter().filter(|event| event.detour.is_some() && self.sees(event));
        let version = CatalogVersion {
            alterations: self.alterations - usize::from(is_hidden),
            leaves: detoured.map(leaf_of).collect(),
        };
        if self.catalog.0 != version {
            self.catalog = (version.clone(), candidate(&self.setup, &version));
        }
        let mut candidate = self.catalog.1.clone();
        (candidate.snapshot, candidate.lsn) = (self.snapshot(|_| true), self.head());
        candidate.in_flux = self.is_in_flux();
        candidate.unexamined = true;
        candidate
    }

    pub fn examine(&self, candidate: &mut CheckpointCandidate, stored: &Progress) {
        let is_new = |event: &&Event| {
            let has = |print: &Fingerprint| print.leaf(leaf_of(event)).is_some();
            has(&candidate.fingerprint) && !stored.fingerprint.as_ref().is_some_and(has)
        };
        let unstreamed = self.events.iter().filter(is_new).filter_map(|event| {
            let cause = match event.detour? {
                Detour::Attached => GapCause::PartitionAttached("leaf".into()),
                Detour::Unlogged => GapCause::LeafUnlogged("leaf".into()),
            };
            Some(Unstreamed { oid: leaf_of(event), cause })
        });
        (candidate.unstreamed, candidate.unexamined) = (unstreamed.collect(), false);
    }

    /// Changes with each new partition.
    pub fn definition(&self) -> String {
        let partitions =
            self.wal.iter().filter(|commit| matches!(commit.change, Change::Partition));
        partitions.map(|commit| format!("{} ", commit.micros)).collect()
    }

    pub fn slot_as_listed(&self) -> Option<Slot> {
        let (slot, mut listed) = (self.slot?, Slot::default());
        (listed.fits, listed.synced) = (true, slot.synced);
        (listed.confirmed, listed.active_pid) = (Some(slot.confirmed), self.backends.sender);
        listed.invalidated = slot.is_invalid.then(|| "wal_removed".into());
        Some(listed)
    }

    /// Those that hold up the sender, because they are absent or short of `end`.
    pub fn awaited_standbys(&self, end: Lsn) -> Vec<String> {
        let absent = self
            .standbys
            .iter()
            .filter(|standby| standby.away_until > self.run.now() || standby.flushed < end);
        Vec::from_iter(absent.filter(|_| self.setup.holds_stream).map(|_| "s".into()))
    }

    /// Each standby has a slot.
    pub fn replication(&self) -> Replication {
        let synchronous = Synchronous::parse(self.setup.synchronous);
        let mut listed = Replication { end: self.flushed(), synchronous, ..Replication::default() };
        for (name, standby) in ["a", "b"].into_iter().zip(&self.standbys) {
            if standby.away_until > self.run.now() {
                listed.inactive_slots.push(name.into());
            } else {
                listed.connected.push(Standby {
                    name: name.into(),
                    flushed: Some(standby.flushed),
                    is_promotable: true,
                    is_catching_up: false,
                });
            }
        }
        listed
    }
}
