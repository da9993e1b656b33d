//! A replication connection to the primary.

use std::time::Duration;

use outbox_crds::SlotName;
use outbox_model::{HaltCause, History, Lsn, Proof, Snapshot, Table, TablePrint};
use outbox_wire::{FixedBuffer, Frame, Result};

use super::TableReader;

/// After an error, other than those that a [`TableReader`] allows, it is of no further use.
pub trait ReplicationConnection: TableReader {
    /// Marks the connection as the leader's, so that the next leader can end it.
    async fn mark_as_leaders(&mut self) -> Result<()>;

    async fn history(&mut self) -> Result<History>;

    /// Makes the pipeline's slot, or a `temporary` one, and leaves a transaction open that sees exactly what
    /// precedes it. PostgreSQL first waits for each transaction that is writing, for at most `lock_timeout`.
    async fn create_slot(
        &mut self,
        temporary: Option<&SlotName>,
        lock_timeout: Duration,
    ) -> Result<(Lsn, Snapshot)>;

    /// Opens such a transaction with an ordinary snapshot, and gives a position past every commit that it sees.
    async fn hold_snapshot(&mut self) -> Result<(Lsn, Snapshot)>;

    /// Ends the transaction that either has left open.
    async fn commit(&mut self) -> Result<()>;

    async fn drop_temporary_slot(&mut self, name: &SlotName) -> Result<()>;

    /// Has the standbys synchronize the pipeline's slot, if the server can.
    async fn enable_failover(&mut self) -> Result<()>;

    /// Compares the journal with the table, and gives why the proof fails if it does. It may take any time.
    async fn prove(&mut self, table: &Table, proof: &Proof) -> Result<Option<HaltCause>>;

    /// Whether a part of the table was rewritten after the open transaction's snapshot, and so looks empty in it.
    async fn was_rewritten(&mut self, table: &TablePrint) -> Result<bool>;

    /// The buffer that takes the server's packets, unless the kernel sizes it or it is a proxy's.
    async fn fixed_buffer(&mut self) -> Result<Option<FixedBuffer>>;

    /// Starts the stream, which comes as frames. If the slot is past `from`, it starts there with no warning.
    async fn start_streaming(&mut self, from: Lsn) -> Result<()>;

    /// The next frame, if all of it has arrived.
    fn buffered(&mut self) -> Result<Option<Frame>>;

    /// Waits for more bytes, and gives their number. Cancelling it loses none.
    async fn fill(&mut self) -> Result<usize>;

    /// Sends a standby status update. `ping` asks for a keepalive in return.
    async fn send_status(&mut self, received: Lsn, flushed: Lsn, ping: bool) -> Result<()>;

    async fn close(self);
}
