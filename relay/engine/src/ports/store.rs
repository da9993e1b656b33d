//! An SQL session with the primary, for one pipeline. Calls may overlap, and each ends within seconds.

use outbox_crds::{
    Problem, TableName,
    status::Fork,
    task::{Phase, Replay},
};
use outbox_model::{
    CheckpointCandidate, DeadLetter, DeadLetterBody, DeadLetterUsage, DeliveredRows, Kinship,
    Lease, ListedTable, Lsn, OpenWriters, Parking, PipelineState, Progress, ReplayProgress,
    Replication, Report, Slot, Table, Task, WalSender, Writer,
};
use outbox_wire::{Error, Result};

use super::{ReplicationConnection, TableReader, VerifyStore};

/// Dropping it ends the session, and with it the lease.
pub trait Store:
    LeaseStore + Catalog + TaskStore + VerifyStore + DeadLetterStore + ProofStore
{
    type Connection: ReplicationConnection;
    type Reader: TableReader;

    /// A replication connection to the very server that this session talks to.
    async fn replicate(&self) -> Result<Self::Connection>;

    /// An ordinary connection to that server.
    async fn reader(&self) -> Result<Self::Reader>;

    /// Waits until the session is gone, or must go so that the server can shut down.
    async fn closed(&self) -> Error;
}

/// The pipeline's row.
pub trait LeaseStore {
    /// With no fingerprint and no scan.
    async fn read_state(&self) -> Result<Option<PipelineState>>;

    /// Takes the lease if it is free, raises the epoch, and ends the connections of the last leader.
    async fn acquire_lease(&self, holder: &str) -> Result<Option<(Lease, PipelineState)>>;

    /// Ends every other connection that holds the lease or is marked as a leader's.
    async fn end_leaders_connections(&self) -> Result<()>;

    /// Fails unless the row still has the lease's epoch.
    async fn write_heartbeat(
        &self,
        lease: &Lease,
        progress: &Progress,
        report: &Report,
    ) -> Result<()>;

    async fn record_fork(&self, fork: &Fork) -> Result<()>;
}

/// What the server says of itself, and the dropping of the slot.
pub trait Catalog {
    /// The tables that match `outbox.tables`, in order of OID.
    async fn list_tables(&self) -> Result<Vec<ListedTable>>;

    /// Of whatever has the name in `outbox.table`, or else of those of `oids` that exist and match.
    /// Takes no lock that an application could hold.
    async fn read_candidate(&self, oids: &[u32]) -> Result<CheckpointCandidate>;

    /// Looks into what differs from the `stored` fingerprint. It may have to wait for a partition's lock.
    async fn examine(&self, candidate: &mut CheckpointCandidate, stored: &Progress) -> Result<()>;

    /// Differs from one call to the next if the columns, triggers or partitions of a table have changed, or
    /// which tables there are.
    async fn table_definition(&self, candidate: &CheckpointCandidate) -> Result<String>;

    /// The table that has the name in `outbox.table`, or else those of `oids` that exist, in order of OID.
    async fn read_tables(&self, oids: &[u32]) -> Result<Vec<Table>>;

    async fn has_rows(&self, table: &TableName) -> Result<bool>;

    async fn open_writers(&self, relations: &[u32]) -> Result<OpenWriters>;

    /// What `relation` is to the pipeline, given that the committed transaction `xid` wrote to it.
    async fn kinship(&self, relation: u32, xid: u32) -> Result<Kinship>;

    async fn read_slot(&self) -> Result<Option<Slot>>;

    /// Does nothing if there is no slot, and fails if it is in use.
    async fn drop_slot(&self) -> Result<()>;

    /// The server's end of the connection that is marked as the leader's.
    async fn wal_sender(&self) -> Result<WalSender>;

    /// The oldest open transaction that has written, unless it has just begun.
    async fn oldest_writer(&self) -> Result<Option<Writer>>;

    /// Fails if commits would wait for the relay, and so for Kafka.
    async fn refuse_synchronous(&self) -> Result<()>;

    async fn read_replication(&self) -> Result<Replication>;

    /// The slots in `synchronized_standby_slots` that no standby is using, or that have not reached `end`.
    async fn awaited_standbys(&self, end: Lsn) -> Result<Vec<String>>;

    /// How far the WAL is on disk, which includes every commit of this session.
    async fn flushed_lsn(&self) -> Result<Lsn>;

    /// That, and how far every standby has it that could copy the slot, be it connected or not.
    async fn flushed_here_and_on_standbys(&self) -> Result<(Lsn, Lsn)>;

    /// The time by the clock that stamps commits.
    async fn unix_micros(&self) -> Result<i64>;
}

/// None of these changes the phase of a task that has ended.
pub trait TaskStore {
    /// The tasks that have not ended, oldest first within each kind.
    async fn open_tasks(&self) -> Result<Vec<Task>>;

    /// With no `events`, the count stays as it is.
    async fn update_task(
        &self,
        id: i64,
        phase: Phase,
        events: Option<u64>,
        message: &str,
    ) -> Result<()>;

    async fn store_replay(
        &self,
        id: i64,
        sent: u64,
        progress: &ReplayProgress,
        message: &str,
    ) -> Result<()>;

    /// Why `request` can never be served, if it cannot.
    fn refuse_replay(&self, table: &Table, request: &Replay) -> Option<Problem>;
}

pub struct StoredDeadLetter {
    pub seq: i64,
    /// Or why the event cannot be had, if it was parked as a reference to its row.
    pub body: std::result::Result<DeadLetterBody, String>,
    /// That of a row, as it is now.
    pub table: Option<Table>,
}

pub trait DeadLetterStore {
    /// Whether the rows of a committed transaction cannot be seen yet. The stream does not wait for that.
    async fn is_commit_hidden(&self, xid: u32) -> Result<bool>;

    async fn dead_letter_usage(&self) -> Result<DeadLetterUsage>;

    /// Adds no dead letter unless it `has_room`.
    async fn park(&self, letter: DeadLetter, has_room: bool) -> Result<Parking>;

    /// One of `ids` that no dead letter has.
    async fn unknown_dead_letter(&self, ids: &[String]) -> Result<Option<String>>;

    /// The first after `seq` that is older than `task`, and has one of `ids` if any are given.
    async fn next_dead_letter(
        &self,
        task: i64,
        ids: &[String],
        seq: i64,
    ) -> Result<Option<StoredDeadLetter>>;

    /// Removes a dead letter that Kafka has acknowledged, and counts it for `task`.
    async fn dead_letter_sent(&self, seq: i64, task: i64) -> Result<()>;

    async fn dead_letter_refused(&self, seq: i64, why: &str) -> Result<()>;

    /// Removes those with one of `ids` that are older than `task`, and notes that they are withheld on purpose.
    async fn discard_dead_letters(&self, task: i64, ids: &[String]) -> Result<()>;

    /// A task that asks for the event of this [name](DeadLetter::name) to be parked, and has not failed.
    async fn task_to_park(&self, name: &str) -> Result<Option<i64>>;
}

/// What a detached pipeline keeps for each of its tables.
pub trait ProofStore {
    /// The place in commit order of the last commit in the table's journal, or 0.
    async fn journal_position(&self, table: &TableName) -> Result<i64>;

    async fn store_proof(&self, table: &TableName, proof: &DeliveredRows) -> Result<()>;

    async fn read_proof(&self, table: &TableName) -> Result<Option<DeliveredRows>>;

    async fn remove_proofs(&self) -> Result<()>;

    /// Resets what rests on transaction ids, OIDs or LSNs, outside the pipeline's row.
    async fn forget_positions(&self) -> Result<()>;
}
