//! Reads the rows of a table as they are stored, a stretch at a time, and gives the event that each is.

use std::{collections::VecDeque, ops::Range, time::Duration};

use jiff::Timestamp;
use outbox_crds::{Problem, spec::RecordSpec, task::Replay};
use outbox_model::{Row, Selection, Snapshot, StreamColumn, Stretch, Table, verify::RowStamp};
use outbox_records::{Mapper, Origin};
use outbox_wire::{
    Error, Frame,
    pgoutput::{self, Encoding},
};

use super::{POLL, digest::Digest};
use crate::{
    leader::Leader,
    ports::{Catalog, Clock, Environment, TableReader},
    scan,
};

pub struct RowEvent<'r> {
    pub id: Option<&'r [u8]>,
    pub digest: Digest,
    /// `None` if it is a bad event.
    pub topic: Option<&'r str>,
    pub has_key: bool,
    /// That of its record, if a column gives it.
    pub timestamp: Option<i64>,
    pub stamp: RowStamp,
}

impl RowEvent<'_> {
    /// Its record should have no earlier timestamp, whoever has set that.
    pub fn earliest_time(&self) -> Option<i64> {
        self.stamp.unix_millis.map(|time| time.min(self.timestamp.unwrap_or(time)))
    }
}

/// `None` stands for all rows.
pub fn selection(range: Option<&Replay>) -> Selection<'_> {
    range.map_or(Selection::Whole, |range| {
        Selection::Replay(range, range.to.unwrap_or(Timestamp::MAX))
    })
}

pub struct EventMapper {
    mapper: Mapper,
    cells: Vec<Option<Range<usize>>>,
}

impl EventMapper {
    pub fn new(spec: &RecordSpec, table: &Table) -> Result<Self, Problem> {
        Ok(Self {
            mapper: Mapper::new(spec, &StreamColumn::all(table), Some(table))?,
            cells: Vec::new(),
        })
    }

    /// The reader has found `frame` to be well formed.
    pub fn map<T>(
        &mut self,
        frame: &Frame,
        stamp: RowStamp,
        take: impl FnOnce(&RowEvent<'_>) -> T,
    ) -> T {
        pgoutput::split(Encoding::DataRow, frame.body(), &mut self.cells);
        let row = Row { bytes: frame.body(), cells: &self.cells };
        if frame.oversize().is_none()
            && let Ok(record) = self.mapper.map(row, Origin::Table { resend: None })
        {
            return take(&RowEvent {
                id: Some(record.id),
                digest: Digest::of_row(&record),
                topic: Some(record.topic),
                has_key: record.key.is_some(),
                timestamp: record.timestamp,
                stamp,
            });
        }
        let id = self.mapper.id(row);
        let (id, digest) = (id.as_deref(), Digest::of_bad_row(id.as_deref(), frame.body()));
        take(&RowEvent { id, digest, topic: None, has_key: false, timestamp: None, stamp })
    }
}

/// One reading of one table. After a lock or a rewrite it gives some rows again.
pub struct TableRows<'t> {
    table: &'t Table,
    selection: Selection<'t>,
    recent: &'t Snapshot,
    mapper: EventMapper,
    is_open: bool,
    stretches: VecDeque<Stretch>,
}

impl<'t> TableRows<'t> {
    pub fn new(
        spec: &RecordSpec,
        table: &'t Table,
        range: Option<&'t Replay>,
        recent: &'t Snapshot,
    ) -> Result<Self, Problem> {
        let mapper = EventMapper::new(spec, table)?;
        Ok(Self {
            table,
            selection: selection(range),
            recent,
            mapper,
            is_open: false,
            stretches: VecDeque::new(),
        })
    }

    /// Takes one short step, and gives whether another is due.
    pub async fn step<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        reader: &mut impl TableReader,
        each: impl FnMut(&RowEvent<'_>),
    ) -> Result<bool, Problem> {
        leader.clock.yield_now().await;
        match self.read(reader, each).await {
            Ok(has_more) => return Ok(has_more),
            Err(error) if scan::is_table_changed(&error) => {
                (self.is_open, self.stretches) = (false, VecDeque::new());
                require_name(leader, self.table).await?;
            }
            Err(error) if scan::met_lock(&error) => {
                leader.clock.sleep(Duration::from_secs(2)).await
            }
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }

    async fn read(
        &mut self,
        reader: &mut impl TableReader,
        mut each: impl FnMut(&RowEvent<'_>),
    ) -> Result<bool, Error> {
        if !self.is_open {
            reader.open_scan(self.table, self.selection).await?;
            self.is_open = true;
        }
        let Some(stretch) = self.stretches.front() else {
            return Ok(reader.locate().await?.map(|found| self.stretches.extend(found)).is_some());
        };
        let (mapper, recent) = (&mut self.mapper, self.recent);
        reader
            .read(stretch, |stamp, frame| mapper.map(&frame, stamp.widened(recent), &mut each))
            .await?;
        self.stretches.pop_front();
        Ok(true)
    }
}

/// For a table that changed while it was read. It can be read again unless it is gone.
pub async fn require_name<E: Environment>(
    leader: &Leader<'_, E>,
    table: &Table,
) -> Result<(), Problem> {
    let now = leader.store.read_tables(&[table.oid]).await?;
    if now.first().is_none_or(|now| now.name != table.name) {
        return Err(Table::missing(&table.name));
    }
    leader.clock.sleep(POLL).await;
    Ok(())
}
