//! The port of a replay's cursor.

use jiff::Timestamp;
use outbox_engine::ports::{ReplayCursor, ReplayPage};
use outbox_model::Lsn;
use outbox_postgres::replay::{KeysetCursor, Page};
use outbox_wire::Result;

pub struct Cursor(pub(super) KeysetCursor);

impl ReplayCursor for Cursor {
    async fn extend(&mut self) -> Result<bool> {
        self.0.extend().await
    }

    fn found(&self) -> (u64, Option<Timestamp>) {
        (self.0.found, self.0.oldest)
    }

    async fn horizon(&mut self) -> Result<Lsn> {
        self.0.horizon().await
    }

    async fn next_page(&mut self) -> Result<Option<ReplayPage>> {
        Ok(self.0.page().await?.map(|Page { rows, end }| ReplayPage { rows, end }))
    }
}
