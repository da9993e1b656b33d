//! Snapshots and the catalog, as the relay's queries show them.

use outbox_model::{
    CheckpointCandidate, Column, Fingerprint, GapCause, Lsn, Progress, Replication, Sighting, Slot,
    Snapshot, Standby, Synchronous, Table, TablePrint, Unstreamed,
};
use serde_json::json;

use super::{Alteration, Change, Open, Postgres, name};
use crate::{
    application::{COLUMNS, Detour, Event},
    setup::{PATTERN, PREFIX, Setup},
};

pub const TABLE: u32 = 7;

/// What a snapshot sees of the changes to the catalog.
#[derive(Clone, PartialEq)]
pub struct CatalogVersion {
    /// What put the table in the publication, while it is there.
    entry: Option<u64>,
    leaves: Vec<u32>,
}

/// The partition of a row that came by a detour.
pub fn leaf_of(event: &Event) -> u32 {
    100 + event.id as u32
}

fn print(
    setup: &Setup,
    table: u32,
    CatalogVersion { entry, leaves }: &CatalogVersion,
) -> TablePrint {
    serde_json::from_value(json!({
        "schema": name(table).schema, "name": "t", "oid": table, "entries": Vec::from_iter(*entry),
        "partitions": leaves, "leaves": Vec::from_iter(leaves.iter().map(|oid| json!([oid, 1, {"toast": 1}]))),
        "unlogged": false, "journal": setup.has_journal.then_some("1"),
    }))
    .unwrap()
}

fn fingerprint(setup: &Setup, tables: Vec<TablePrint>) -> Fingerprint {
    Fingerprint {
        publication: Some((1, 1)),
        tables: tables.into(),
        table_list: Vec::from_iter(setup.has_tenants.then(|| PATTERN.into())),
        prefix: setup.has_messages.then(|| PREFIX.into()),
        ..Fingerprint::default()
    }
}

/// As provisioning stores it.
pub fn first_fingerprint(setup: &Setup) -> Fingerprint {
    let table = print(setup, TABLE, &CatalogVersion { entry: Some(0), leaves: Vec::new() });
    Fingerprint { first_seen: "1:1:".parse().ok(), ..fingerprint(setup, vec![table]) }
}

/// Tells whether `snapshot` sees a committed transaction. Unless `exact`, it goes by the lower bound alone.
pub fn is_visible(snapshot: &Snapshot, exact: bool) -> impl Fn(u64) -> bool + use<> {
    let text = snapshot.to_string();
    let numbers: Vec<u64> = text.split([':', ',']).flat_map(str::parse).collect();
    move |xid| xid < numbers[0] || (exact && xid < numbers[1] && !numbers[2..].contains(&xid))
}

impl Postgres {
    pub fn snapshot(&self, hides: impl Fn(&Open) -> bool) -> Snapshot {
        let hidden =
            Vec::from_iter(self.running.iter().filter(|open| hides(open)).map(|open| open.xid));
        let (oldest, next) = (hidden.first().unwrap_or(&self.next_xid), self.next_xid);
        let hidden = Vec::from_iter(hidden.iter().map(u64::to_string)).join(",");
        format!("{oldest}:{next}:{hidden}").parse().unwrap()
    }

    /// With `outbox.table` that one, and otherwise those of `oids` that exist.
    fn chosen(&self, oids: &[u32]) -> Vec<u32> {
        self.tables().filter(|table| !self.setup.has_tenants || oids.contains(table)).collect()
    }

    pub fn described_tables(&self, oids: &[u32]) -> Vec<Table> {
        let column = |name: &str| Column {
            name: name.into(),
            type_name: "text".into(),
            modifier: -1,
            ..Column::default()
        };
        let table = |oid| Table {
            columns: COLUMNS.map(column).into(),
            readable: !self.tenant(oid).is_revoked,
            ..Table::named(oid, name(oid))
        };
        self.chosen(oids).into_iter().map(table).collect()
    }

    /// And whether a change to it is in flux.
    fn catalog_version(&self, table: u32) -> (CatalogVersion, bool) {
        if table != TABLE {
            let in_flux = matches!(
                self.open_alteration(table),
                Some(Alteration::Publish | Alteration::Unpublish | Alteration::Drop)
            );
            return (
                CatalogVersion { entry: self.tenant(table).entry, leaves: Vec::new() },
                in_flux,
            );
        }
        let is_hidden =
            self.running.iter().any(|open| open.alters_publication && open.has_committed);
        if is_hidden {
            self.run.cover("a change to the publication is in flux");
        }
        let detoured =
            self.events.iter().filter(|event| event.detour.is_some() && self.sees(event));
        let alterations = (self.alterations - usize::from(is_hidden)) as u64;
        let entry = alterations.is_multiple_of(2).then_some(alterations);
        (CatalogVersion { entry, leaves: detoured.map(leaf_of).collect() }, self.is_in_flux())
    }

    pub fn candidate(&mut self, oids: &[u32]) -> CheckpointCandidate {
        let (mut prints, mut sightings) = (Vec::new(), Vec::new());
        for table in self.chosen(oids) {
            let (version, in_flux) = self.catalog_version(table);
            let is_published = version.entry.is_some();
            sightings.push(Sighting {
                in_flux,
                partitioned: true,
                is_listed: is_published,
                is_published,
                ..Sighting::default()
            });
            if self.prints.get(&table).is_none_or(|(known, _)| *known != version) {
                self.prints.insert(table, (version.clone(), print(&self.setup, table, &version)));
            }
            prints.push(self.prints[&table].1.clone());
        }
        CheckpointCandidate {
            snapshot: self.snapshot(|_| true),
            lsn: self.head(),
            fingerprint: fingerprint(&self.setup, prints),
            in_flux: false,
            sightings,
            unexamined: true,
            unstreamed: Vec::new(),
            moved_to: None,
        }
    }

    pub fn examine(&self, candidate: &mut CheckpointCandidate, stored: &Progress) {
        let is_new = |event: &&Event| {
            let has =
                |print: Option<&TablePrint>| print.map(|it| it.leaf(leaf_of(event)).is_some());
            let waiting = stored.waiting_table(TABLE).and_then(|it| Some(it.checkpoint()?.table));
            has(candidate.fingerprint.table(TABLE)) == Some(true)
                && has(stored.tables().iter().find(|it| it.id() == TABLE).or(waiting))
                    == Some(false)
        };
        let unstreamed = self.events.iter().filter(is_new).filter_map(|event| {
            let cause = match event.detour? {
                Detour::Attached => GapCause::PartitionAttached("leaf".into()),
                Detour::Unlogged => GapCause::LeafUnlogged("leaf".into()),
            };
            Some(Unstreamed { table: TABLE, oid: leaf_of(event), cause })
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
