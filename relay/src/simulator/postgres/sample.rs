//! Snapshots and the catalog, as the relay's queries show them.

use outbox_postgres::{
    Snapshot,
    catalog::{self, Replication, Sample, Synchronous},
};
use serde_json::json;

use super::{Open, Postgres};
use crate::simulator::setup::{PREFIX, Setup};

pub const TABLE: u32 = 7;

/// A sample after so many changes to the publication, with no snapshot or position yet.
pub fn catalog(setup: &Setup, alterations: usize) -> Sample {
    let has_table = alterations.is_multiple_of(2);
    let entries = Vec::from_iter(has_table.then_some(alterations));
    let table = json!({"schema": "s", "name": "t", "oid": TABLE, "entries": entries, "partitions": [], "unlogged": false});
    serde_json::from_value(json!({
        "snapshot": "1:1:", "lsn": "0/0", "in_flux": false, "partitioned": false,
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

impl Postgres<'_> {
    pub(super) fn snapshot(&self, hides: impl Fn(&Open) -> bool) -> Snapshot {
        let hidden =
            Vec::from_iter(self.running.iter().filter(|open| hides(open)).map(|open| open.xid));
        let (oldest, next) = (hidden.first().unwrap_or(&self.next_xid), self.next_xid);
        let hidden = Vec::from_iter(hidden.iter().map(u64::to_string)).join(",");
        format!("{oldest}:{next}:{hidden}").parse().unwrap()
    }

    pub fn sample(&mut self) -> Sample {
        let is_hidden =
            self.running.iter().any(|open| open.alters_publication && open.has_committed);
        if is_hidden {
            self.run.see("a change to the publication is in flux");
        }
        let visible = self.alterations - usize::from(is_hidden);
        if self.catalog.0 != visible {
            self.catalog = (visible, catalog(&self.setup, visible));
        }
        let mut sample = self.catalog.1.clone();
        (sample.snapshot, sample.lsn) = (self.snapshot(|_| true), self.head());
        sample.in_flux = self.is_in_flux();
        sample
    }

    pub fn slot_as_listed(&self) -> Option<catalog::Slot> {
        let (slot, mut listed) = (self.slot?, catalog::Slot::default());
        (listed.fits, listed.synced) = (true, slot.synced);
        (listed.confirmed, listed.active_pid) = (Some(slot.confirmed), self.backends.sender);
        listed.invalidated = slot.is_invalid.then(|| "wal_removed".into());
        Some(listed)
    }

    /// The absent ones that hold up the sender.
    pub fn awaited_standbys(&self) -> Vec<String> {
        let absent = self.standbys.iter().filter(|standby| standby.away_until > self.run.now());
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
                listed.connected.push(catalog::Standby {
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
