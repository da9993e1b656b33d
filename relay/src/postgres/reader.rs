//! The port that reads the table.

use outbox_engine::ports::TableReader;
use outbox_model::{Layout, Listing, Place, Selection, Stretch, Table, verify::RowStamp};
use outbox_postgres::scan::{Reader, ScanQuery, Statements};
use outbox_wire::{Error, Frame, Result};

use super::replication::Connection;

impl Connection {
    fn scan(&mut self) -> Result<(&mut Reader, Statements<'_>)> {
        let reader = self.reader.as_mut().ok_or_else(|| Error::protocol("no scan is open"))?;
        Ok((reader, Statements::new(&mut self.raw, self.holds_snapshot)))
    }
}

impl TableReader for Connection {
    async fn open_scan(&mut self, table: &Table, selection: Selection<'_>) -> Result<Layout> {
        let query = ScanQuery::new(&self.pipeline, table, selection, &self.raw.charset().await?)?;
        let mut statements = Statements::new(&mut self.raw, self.holds_snapshot);
        let (reader, layout) = Reader::open(&mut statements, query).await?;
        self.reader = Some(reader);
        Ok(layout)
    }

    async fn locate(&mut self) -> Result<Option<Vec<Stretch>>> {
        let (reader, mut statements) = self.scan()?;
        reader.locate(&mut statements).await
    }

    async fn list(&mut self, stretches: &[Stretch], enough: usize) -> Result<Listing> {
        let (reader, mut statements) = self.scan()?;
        reader.list(&mut statements, stretches, enough).await
    }

    async fn fetch(&mut self, places: &[Place], each: impl FnMut(Place, u32, Frame)) -> Result<()> {
        let (reader, mut statements) = self.scan()?;
        reader.fetch(&mut statements, places, each).await
    }

    async fn read(&mut self, stretch: &Stretch, each: impl FnMut(RowStamp, Frame)) -> Result<()> {
        let (reader, mut statements) = self.scan()?;
        reader.read(&mut statements, stretch, each).await
    }
}
