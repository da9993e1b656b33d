//! How tables come to be streamed, and cease to be.
//!
//! The checkpoint is for the streamed tables alone. One is added once Kafka has its rows of a later snapshot, and one
//! that is set aside takes a copy of the checkpoint with it.

use std::{ops::RangeInclusive, sync::Arc};

use outbox_crds::TableName;
use outbox_model::{
    CheckpointCandidate, Closing, Fingerprint, Gap, ListedTable, Lsn, Owed, Recovery, RecoveryScan,
    Rows, TablePrint, TableScan, WaitingTable,
};

use super::Checkpoints;

/// For tables that are gone, whose own OIDs another server may give to others.
const STAND_IN_OIDS: RangeInclusive<u32> = u32::MAX - 0xFFFF..=u32::MAX;

impl Checkpoints {
    /// Changes whenever a table begins or ceases to be streamed. A candidate that was read across that is of no use.
    pub fn membership(&self) -> u64 {
        self.membership
    }

    /// The stored fingerprint, and that of the candidate which is to follow it.
    fn fingerprints(&mut self) -> impl Iterator<Item = &mut Fingerprint> {
        let next = self.candidate.as_mut().map(|candidate| &mut candidate.fingerprint);
        self.progress.fingerprint.iter_mut().chain(next)
    }

    /// Whether `candidate` would bring back a table that is no longer streamed.
    pub(super) fn has_table_that_left(&self, candidate: &CheckpointCandidate) -> bool {
        let (now, Some(stored)) = (&candidate.fingerprint, &self.progress.fingerprint) else {
            return false;
        };
        !now.table_list.is_empty()
            && now.tables.iter().any(|table| stored.table(table.id()).is_none())
    }

    /// Stores the fingerprint of a new checkpoint. The tables that it lacks have left, with all their events sent.
    pub(super) fn take_fingerprint(&mut self, fingerprint: Fingerprint, delivered: Lsn) {
        let stored = self.progress.fingerprint.take();
        let mut new = fingerprint.succeeding(stored.as_ref());
        new.repeats_until =
            stored.as_ref().and_then(|stored| stored.repeats_until).filter(|end| delivered < *end);
        for table in stored.iter().flat_map(|stored| stored.tables.iter()) {
            match new.table(table.id()) {
                Some(now) if table.joined.is_some_and(|it| !it.is_behind(delivered)) => {
                    new.insert(now.with_joined(table.joined))
                }
                Some(_) => {}
                None => {
                    tracing::info!(table = %table.name, "a table has left");
                    self.membership += 1;
                }
            }
        }
        self.progress.fingerprint = Some(new);
    }

    /// Notes the tables that `list` has brought.
    pub fn enlist(&mut self, list: &[String], tables: Vec<WaitingTable>) {
        if let Some(stored) = &mut self.progress.fingerprint {
            stored.table_list = list.to_vec();
            tables.into_iter().for_each(|table| stored.add_waiting(table));
        }
    }

    /// After a restore from a dump, only its name tells which table is which. One that has left while the pipeline was
    /// detached may have taken events with it, so it waits with a `new_gap`.
    pub fn find_by_name(&mut self, listed: &[ListedTable], new_gap: &Gap) {
        let Some(stored) = &mut self.progress.fingerprint else { return };
        let find = |name: &TableName| {
            listed
                .iter()
                .find(|table| table.name == *name)
                .map(|table| TablePrint::named(table.oid, name.clone()))
        };
        let is_settled = |print: &TablePrint| match find(&print.name) {
            Some(found) => found.oid == print.oid,
            None => STAND_IN_OIDS.contains(&print.id()),
        };
        if stored.tables.iter().chain(stored.waiting.iter().map(|it| &it.print)).all(is_settled) {
            return;
        }
        let (tables, mut waiting) = (
            std::mem::take(&mut stored.tables),
            Arc::unwrap_or_clone(std::mem::take(&mut stored.waiting)),
        );
        for table in tables.iter() {
            match find(&table.name) {
                Some(found) => stored.insert(found),
                None => waiting.push(WaitingTable {
                    gap: Some(new_gap.clone()),
                    ..WaitingTable::new(table.clone(), Owed::Since(None))
                }),
            }
        }
        let mut stand_ins = STAND_IN_OIDS.filter(|oid| listed.iter().all(|it| it.oid != *oid));
        for table in waiting {
            let (owed, name) = (table.owed.on_another_server(), &table.print.name);
            let keeps_gap = stored.detached && table.gap.is_some();
            let stand_in =
                || Some(TablePrint::named(stand_ins.next().filter(|_| keeps_gap)?, name.clone()));
            if let Some(print) = find(name).or_else(stand_in) {
                stored.add_waiting(WaitingTable { print, owed, ..table });
            }
        }
        self.membership += 1;
    }

    /// Changes a waiting table, if it still is one.
    pub fn update_waiting(&mut self, oid: u32, change: impl FnOnce(&mut WaitingTable)) {
        if let Some(table) =
            self.progress.fingerprint.as_mut().and_then(|it| it.waiting_table_mut(oid))
        {
            change(table);
        }
    }

    pub fn forget_waiting(&mut self, oid: u32) {
        if let Some(WaitingTable { gap, task, .. }) = self.progress.waiting_table(oid).cloned() {
            self.note_closed(gap, Closing::after_sending(task.map_or(Rows::All, |(_, rows)| rows)));
        }
        self.progress.fingerprint.iter_mut().for_each(|stored| stored.remove_waiting(oid));
    }

    /// Ceases to stream a table. `unknown` stands for it if it was not streamed under the checkpoint.
    pub fn set_aside(&mut self, unknown: TablePrint, gap: Gap) {
        let (oid, snapshot) = (unknown.id(), self.progress.snapshot.clone());
        let stored =
            self.progress.fingerprint.as_ref().and_then(|stored| stored.table(oid)).cloned();
        let table = match stored {
            Some(print) => WaitingTable::new(print.with_joined(None), Owed::Since(snapshot)),
            None => WaitingTable::new(unknown, Owed::everything()),
        };
        self.fingerprints().for_each(|fingerprint| drop(fingerprint.remove(oid)));
        if let Some(stored) = &mut self.progress.fingerprint {
            stored.add_waiting(WaitingTable { gap: Some(gap), ..table });
        }
        self.drop_from_scan(oid);
        self.membership += 1;
    }

    fn scan_mut(&mut self) -> Option<&mut RecoveryScan> {
        self.progress.recovery.as_mut()?.scan.as_mut()
    }

    pub fn drop_from_scan(&mut self, oid: u32) {
        let Some(scan) = self.scan_mut() else { return };
        if scan.tables.last().is_some_and(|last| last.table.id() == oid) {
            scan.end_table();
        }
        scan.tables.retain(|scan| scan.table.id() != oid);
    }

    pub fn begin_joining(&mut self, scan: RecoveryScan) {
        self.progress.recovery = Some(Recovery { scan: Some(scan), ..Recovery::new(Rows::All) });
    }

    /// Notes that the table which was being read is sent.
    pub fn end_table(&mut self) {
        let is_joining = self.progress.is_joining();
        if let Some(TableScan { table, .. }) =
            self.scan_mut().and_then(RecoveryScan::end_table).filter(|_| is_joining)
        {
            self.admit(table);
        }
    }

    /// Streams a waiting table from now on. Kafka has its rows of a snapshot that is later than any candidate's.
    pub fn admit(&mut self, table: TablePrint) {
        tracing::info!(table = %table.name, "a table has joined");
        self.forget_waiting(table.id());
        if let Some(stored) = &mut self.progress.fingerprint {
            stored.insert(table.clone());
        }
        if let Some(next) = &mut self.candidate {
            next.fingerprint.insert(table.with_joined(None));
        }
        self.membership += 1;
    }

    /// The tables that are not sent yet go on waiting.
    pub fn end_joining(&mut self) {
        self.progress.recovery = None;
    }
}
