//! A moment in a pipeline's life, before which rows were withheld or may have become other records.

use outbox_crds::{TableName, spec::RecordSpec};
use serde::{Deserialize, Serialize};

use crate::{Snapshot, Table};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// By `outbox.existingRows: Skip`.
    Skipped,
    AcceptedGap,
    /// Someone else had been reading the slot.
    Adopted,
    /// From here on, rows became records by `record`. Nothing was sent before one that `is_first`.
    Mapping {
        record: Box<RecordSpec>,
        is_first: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Milestone {
    pub cause: Cause,
    /// By OID and name, of which either will do. `None` stands for all.
    pub tables: Option<Vec<(u32, TableName)>>,
    /// It is about the rows of the transactions from `since` on that `until` sees.
    pub since: u64,
    pub until: Snapshot,
    /// The same span in Unix milliseconds.
    pub from: Option<i64>,
    pub to: i64,
    /// It came from a dump, so its transaction ids mean nothing.
    #[serde(default, skip_serializing)]
    pub is_from_dump: bool,
}

/// When a row was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowStamp {
    /// Of the last transaction that wrote it. Only the lower 32 bits, until it is [widened](Self::widened).
    pub xmin: u64,
    /// Its column `tx`, which an update or a rewrite of the table leaves as it is.
    pub tx: Option<u64>,
    /// Its `outbox.timeColumn`.
    pub unix_millis: Option<i64>,
}

impl RowStamp {
    /// `recent` was taken shortly before or after the row was read.
    pub fn widened(self, recent: &Snapshot) -> Self {
        let above = recent.xmax + (1 << 28);
        let xmin = above.saturating_sub((above as u32).wrapping_sub(self.xmin as u32).into());
        // One from a dump may lie in the future.
        Self { xmin, tx: self.tx.filter(|tx| *tx <= xmin), ..self }
    }

    /// Whether it had surely committed when `snapshot` was taken. A savepoint's id looks visible too soon.
    pub fn precedes(&self, snapshot: &Snapshot) -> bool {
        self.xmin < snapshot.xmin || self.tx.is_some_and(|tx| snapshot.sees(tx))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cover {
    No,
    Maybe,
    Yes,
}

impl Milestone {
    pub fn is_of(&self, table: &Table) -> bool {
        let is_it = |(oid, name): &(u32, TableName)| {
            *name == table.name || (*oid == table.oid && !self.is_from_dump)
        };
        self.tables.as_ref().is_none_or(|tables| tables.iter().any(is_it))
    }

    /// Whether it is about this row of one of its tables.
    pub fn covers(&self, row: &RowStamp) -> Cover {
        let by_time = row.unix_millis.map(|time| Some(time) >= self.from && time <= self.to);
        let xid = row.tx.unwrap_or(row.xmin);
        match by_time {
            Some(true) if self.is_from_dump => Cover::Yes,
            Some(false) if self.is_from_dump => Cover::No,
            None if self.is_from_dump => Cover::Maybe,
            _ if xid < self.since => Cover::No,
            _ if self.until.sees(xid) => Cover::Yes,
            // It was either updated since, or written with an earlier time.
            Some(true) if row.tx.is_none() => Cover::Maybe,
            _ => Cover::No,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_placed_by_its_transaction_and_after_a_dump_by_its_time() {
        let mut gap = Milestone {
            cause: Cause::AcceptedGap,
            tables: None,
            since: 10,
            until: "20:30:25".parse().unwrap(),
            from: Some(100),
            to: 200,
            is_from_dump: false,
        };
        let rows = [
            (9, None, 150),
            (15, None, 900),
            (25, Some(25), 150),
            (40, Some(15), 150),
            (40, None, 150),
            (40, None, 201),
        ];
        let covers = |gap: &Milestone| {
            rows.map(|(xmin, tx, time)| gap.covers(&RowStamp { xmin, tx, unix_millis: Some(time) }))
        };
        use Cover::*;
        assert_eq!(covers(&gap), [No, Yes, No, Yes, Maybe, No]);
        gap.is_from_dump = true;
        assert_eq!(covers(&gap), [Yes, No, Yes, Yes, Yes, No]);
    }

    #[test]
    fn an_id_is_widened_across_a_wraparound_and_a_future_tx_is_dropped() {
        let recent = Snapshot::before((1 << 32) + 5);
        let widen = |xmin, tx| RowStamp { xmin, tx, unix_millis: None }.widened(&recent);
        assert_eq!(widen(u32::MAX.into(), None).xmin, u64::from(u32::MAX));
        assert_eq!(widen(9, None).xmin, (1 << 32) + 9);
        assert_eq!(widen(9, Some(1 << 40)).tx, None);
    }
}
