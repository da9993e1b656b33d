//! A recovery in hand, as the pipeline's row has it. Any leader can go on from this.

use serde::{Deserialize, Serialize};

use crate::{
    CheckpointCandidate, Cursor, Fingerprint, HaltCause, Lsn, RecoveryScope, Snapshot, TablePrint,
    Timeline,
};

/// After this many tries in a row that got no further, none is made unasked, since each burdens the database.
const MAX_FAILURES: u32 = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub rows: Rows,
    /// How many tries in a row have failed to read the table, and got no further.
    pub failures: u32,
    /// The task that asked for it.
    pub task: Option<i64>,
    /// Present once a try has dropped the slot that there was before.
    pub new_slot: Option<NewSlot>,
    /// Present once the rows are counted. From then on they are sent, whatever becomes of the slot.
    pub scan: Option<RecoveryScan>,
    /// An earlier scan was given up, so the new slot may have collected events for long.
    #[serde(default)]
    pub has_started_over: bool,
}

impl Recovery {
    pub fn new(rows: Rows) -> Self {
        Self { rows, failures: 0, task: None, new_slot: None, scan: None, has_started_over: false }
    }

    /// Why it does not go on.
    pub fn halt_cause(&self) -> Option<HaltCause> {
        match &self.scan {
            Some(scan) if scan.lacks_rows => Some(HaltCause::RowsVanished),
            _ => (self.failures >= MAX_FAILURES).then_some(HaltCause::RereadFails),
        }
    }
}

/// The slot that a recovery makes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum NewSlot {
    /// It may exist. It is fit for use only if the table still has this definition.
    Begun(String),
    /// It holds everything from this position on.
    Made(Lsn),
}

/// Which rows to send before streaming from a new slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rows {
    All,
    SinceCheckpoint,
    None,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryScan {
    /// The tables that have rows yet to send. The last is read first.
    pub tables: Vec<TableScan>,
    /// Every row's commit precedes this.
    pub end: Lsn,
    /// How many rows were sent of the tables that are done.
    pub earlier_rows: u64,
    /// In the table that is being read, Kafka has acknowledged all that is not parked, up to here.
    pub cursor: Option<Cursor>,
    /// A row was removed or changed before its turn.
    pub lacks_rows: bool,
    /// What follows the last row. `None` if the slot is whole, and these are waiting tables that join.
    pub restart: Option<Restart>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableScan {
    /// As it was when the recovery began.
    pub table: TablePrint,
    pub scope: RecoveryScope,
    /// How many rows the recovery's snapshot had.
    pub total: u64,
}

impl RecoveryScan {
    /// It leaves out the tables that have no rows to send.
    pub fn new(mut tables: Vec<TableScan>, end: Lsn, restart: Option<Restart>) -> Self {
        tables.retain(|table| table.total > 0);
        Self { tables, end, earlier_rows: 0, cursor: None, lacks_rows: false, restart }
    }

    /// How many rows are sent or parked.
    pub fn done(&self) -> u64 {
        self.earlier_rows + self.cursor.as_ref().map_or(0, |cursor| cursor.rows)
    }

    pub fn total(&self) -> u64 {
        self.earlier_rows + self.tables.iter().map(|table| table.total).sum::<u64>()
    }

    /// Goes on to the next table, and gives the one that was being read.
    pub fn end_table(&mut self) -> Option<TableScan> {
        (self.earlier_rows, self.cursor) = (self.done(), None);
        self.tables.pop()
    }
}

/// Where streaming begins anew, and with which checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    /// The slot holds everything from here on.
    pub delivered: Lsn,
    pub snapshot: Option<Snapshot>,
    pub fingerprint: Fingerprint,
    pub timeline: Timeline,
}

impl Restart {
    /// `candidate` gives the fingerprint.
    pub fn new(
        delivered: Lsn,
        snapshot: Option<Snapshot>,
        candidate: &CheckpointCandidate,
        timeline: Timeline,
    ) -> Self {
        let reconnect_at = (delivered < candidate.lsn).then_some(candidate.lsn);
        let fingerprint = Fingerprint { reconnect_at, ..candidate.fingerprint.clone() };
        Self { delivered, snapshot, fingerprint, timeline }
    }
}
