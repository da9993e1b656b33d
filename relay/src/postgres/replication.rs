//! The port of a replication connection.

use std::{rc::Rc, time::Duration};

use outbox_crds::{Pipeline, SlotName};
use outbox_engine::ports::ReplicationConnection;
use outbox_model::{HaltCause, History, Lsn, Proof, Snapshot, Table, TablePrint};
use outbox_postgres::{
    journal,
    scan::{self, Reader, Statements},
    state::lease,
};
use outbox_wire::{FixedBuffer, Frame, RawConnection, Result, replication};

pub struct Connection {
    pub(super) raw: RawConnection,
    pub(super) pipeline: Rc<Pipeline>,
    /// The server's major version.
    version: u32,
    /// A transaction is open for its snapshot.
    pub(super) holds_snapshot: bool,
    pub(super) reader: Option<Reader>,
}

impl Connection {
    pub(super) fn new(raw: RawConnection, pipeline: Rc<Pipeline>, version: u32) -> Self {
        Self { raw, pipeline, version, holds_snapshot: false, reader: None }
    }
}

impl ReplicationConnection for Connection {
    async fn mark_as_leaders(&mut self) -> Result<()> {
        lease::mark(&mut self.raw, &self.pipeline).await
    }

    async fn history(&mut self) -> Result<History> {
        replication::history(&mut self.raw).await
    }

    async fn create_slot(
        &mut self,
        temporary: Option<&SlotName>,
        lock_timeout: Duration,
    ) -> Result<(Lsn, Snapshot)> {
        self.holds_snapshot = true;
        let name = temporary.unwrap_or(&self.pipeline.slot);
        replication::create_slot(
            &mut self.raw,
            name,
            temporary.is_some(),
            self.version,
            lock_timeout,
        )
        .await
    }

    async fn hold_snapshot(&mut self) -> Result<(Lsn, Snapshot)> {
        self.holds_snapshot = true;
        replication::hold_snapshot(&mut self.raw).await
    }

    async fn commit(&mut self) -> Result<()> {
        self.holds_snapshot = false;
        self.raw.run("COMMIT").await.map(drop)
    }

    async fn drop_temporary_slot(&mut self, name: &SlotName) -> Result<()> {
        replication::drop_slot(&mut self.raw, name).await
    }

    async fn enable_failover(&mut self) -> Result<()> {
        match self.version {
            17.. => replication::enable_failover(&mut self.raw, &self.pipeline.slot).await,
            _ => Ok(()),
        }
    }

    async fn prove(&mut self, table: &Table, proof: &Proof) -> Result<Option<HaltCause>> {
        journal::prove(Statements::new(&mut self.raw, self.holds_snapshot), table, proof).await
    }

    async fn was_rewritten(&mut self, table: &TablePrint) -> Result<bool> {
        scan::was_rewritten(&mut self.raw, table).await
    }

    async fn fixed_buffer(&mut self) -> Result<Option<FixedBuffer>> {
        self.raw.fixed_buffer().await
    }

    async fn start_streaming(&mut self, from: Lsn) -> Result<()> {
        self.reader = None;
        let (Pipeline { slot, publication, .. }, messages) =
            (&*self.pipeline, self.pipeline.has_messages());
        replication::start_streaming(&mut self.raw, slot, publication, messages, from).await
    }

    fn buffered(&mut self) -> Result<Option<Frame>> {
        self.raw.buffered()
    }

    async fn fill(&mut self) -> Result<usize> {
        self.raw.fill().await
    }

    async fn send_status(&mut self, received: Lsn, flushed: Lsn, ping: bool) -> Result<()> {
        replication::send_status(&mut self.raw, received, flushed, ping).await
    }

    async fn close(self) {
        self.raw.close().await;
    }
}
