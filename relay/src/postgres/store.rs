//! The ports of an SQL session with the primary.

use std::{cell::RefCell, rc::Rc};

use outbox_crds::{
    Pipeline, Problem, TableName,
    status::Fork,
    task::{Phase, Replay},
};
use outbox_engine::ports::{
    Catalog, DeadLetterStore, LeaseStore, ProofStore, Store, StoredDeadLetter, TaskStore,
};
use outbox_model::{
    CheckpointCandidate, DeadLetter, DeadLetterUsage, DeliveredRows, Fingerprint, Kinship, Lease,
    ListedTable, Lsn, OpenWriters, Parking, PipelineState, Progress, ReplayProgress, Replication,
    Report, Selection, Slot, Table, Task, WalSender, Writer,
};
use outbox_postgres::{
    catalog::{self, ReplicationReader},
    journal,
    scan::{self, ScanQuery},
    slot,
    state::{
        self,
        dead_letters::{self, DeadLetterRow},
        lease, proofs, tasks,
    },
};
use outbox_wire::{Charset, ConnectOptions, Error, Result, Session};
use tokio::sync::Mutex;

use super::replication::Connection;

pub struct Primary {
    pub(super) pipeline: Rc<Pipeline>,
    options: ConnectOptions,
    pub(super) session: Session,
    replication: Mutex<ReplicationReader>,
    /// As this session last wrote it. With many tables it is too large to send with every heartbeat.
    written: RefCell<Option<Fingerprint>>,
}

impl Primary {
    pub async fn connect(pipeline: &Pipeline, options: ConnectOptions) -> Result<Self> {
        let session = options.connect().await?;
        Ok(Self {
            pipeline: pipeline.clone().into(),
            options,
            session,
            replication: Mutex::default(),
            written: RefCell::default(),
        })
    }
}

impl Store for Primary {
    type Connection = Connection;
    type Reader = Connection;

    async fn replicate(&self) -> Result<Connection> {
        let raw = self.options.replicate(&self.session).await?;
        Ok(Connection::new(raw, self.pipeline.clone(), self.session.version()))
    }

    async fn reader(&self) -> Result<Connection> {
        let raw = self.options.raw_connection(&self.session).await?;
        Ok(Connection::new(raw, self.pipeline.clone(), self.session.version()))
    }

    async fn closed(&self) -> Error {
        self.options.ended(&self.session).await.during(self.session.server())
    }
}

impl LeaseStore for Primary {
    async fn read_state(&self) -> Result<Option<PipelineState>> {
        state::read_summary(&self.session, &self.pipeline).await
    }

    async fn acquire_lease(&self, holder: &str) -> Result<Option<(Lease, PipelineState)>> {
        lease::acquire(&self.session, &self.pipeline, holder).await
    }

    async fn end_leaders_connections(&self) -> Result<()> {
        lease::evict(&self.session, &self.pipeline).await
    }

    async fn write_heartbeat(
        &self,
        lease: &Lease,
        progress: &Progress,
        report: &Report,
    ) -> Result<()> {
        let (written, mut news) = (self.written.take(), progress.clone());
        news.fingerprint.take_if(|now| Some(&*now) == written.as_ref());
        lease::write_heartbeat(lease, &self.session, &self.pipeline, &news, report).await?;
        self.written.replace(progress.fingerprint.clone());
        Ok(())
    }

    async fn record_fork(&self, fork: &Fork) -> Result<()> {
        state::record_fork(&self.session, &self.pipeline, fork).await
    }
}

impl Catalog for Primary {
    async fn list_tables(&self) -> Result<Vec<ListedTable>> {
        catalog::list_tables(&self.session, &self.pipeline).await
    }

    async fn read_candidate(&self, oids: &[u32]) -> Result<CheckpointCandidate> {
        catalog::read_candidate(&self.session, &self.pipeline, oids).await
    }

    async fn examine(&self, candidate: &mut CheckpointCandidate, stored: &Progress) -> Result<()> {
        catalog::examine(candidate, &self.session, &self.pipeline, stored).await
    }

    async fn table_definition(&self, candidate: &CheckpointCandidate) -> Result<String> {
        catalog::table_definition(candidate, &self.session, &self.pipeline).await
    }

    async fn read_tables(&self, oids: &[u32]) -> Result<Vec<Table>> {
        catalog::read_tables(&self.session, &self.pipeline, oids).await
    }

    async fn has_rows(&self, table: &TableName) -> Result<bool> {
        scan::has_rows(&self.session, table).await
    }

    async fn open_writers(&self, relations: &[u32]) -> Result<OpenWriters> {
        catalog::open_writers(&self.session, relations).await
    }

    async fn kinship(&self, relation: u32, xid: u32) -> Result<Kinship> {
        catalog::kinship(&self.session, &self.pipeline, relation, xid).await
    }

    async fn read_slot(&self) -> Result<Option<Slot>> {
        slot::read(&self.session, &self.pipeline.slot).await
    }

    async fn drop_slot(&self) -> Result<()> {
        slot::remove(&self.session, &self.pipeline.slot).await
    }

    async fn wal_sender(&self) -> Result<WalSender> {
        lease::wal_sender(&self.session, &self.pipeline).await
    }

    async fn oldest_writer(&self) -> Result<Option<Writer>> {
        catalog::oldest_writer(&self.session).await
    }

    async fn refuse_synchronous(&self) -> Result<()> {
        catalog::refuse_synchronous(&self.session).await
    }

    async fn read_replication(&self) -> Result<Replication> {
        self.replication.lock().await.read(&self.session).await
    }

    async fn awaited_standbys(&self, end: Lsn) -> Result<Vec<String>> {
        catalog::awaited_standbys(&self.session, end).await
    }

    async fn flushed_lsn(&self) -> Result<Lsn> {
        catalog::flushed(&self.session).await
    }

    async fn flushed_here_and_on_standbys(&self) -> Result<(Lsn, Lsn)> {
        catalog::flushed_here_and_on_standbys(&self.session).await
    }

    async fn unix_micros(&self) -> Result<i64> {
        catalog::unix_micros(&self.session).await
    }
}

impl TaskStore for Primary {
    async fn open_tasks(&self) -> Result<Vec<Task>> {
        tasks::open(&self.session, &self.pipeline).await
    }

    async fn update_task(
        &self,
        id: i64,
        phase: Phase,
        events: Option<u64>,
        message: &str,
    ) -> Result<()> {
        tasks::update(&self.session, &self.pipeline, id, phase, events, message).await
    }

    async fn store_replay(
        &self,
        id: i64,
        events: u64,
        progress: &ReplayProgress,
        message: &str,
    ) -> Result<()> {
        tasks::store_replay(&self.session, &self.pipeline, id, events, progress, message).await
    }

    fn refuse_replay(&self, table: &Table, request: &Replay) -> Option<Problem> {
        ScanQuery::new(
            &self.pipeline,
            table,
            Selection::Replay(request, request.from),
            &Charset::default(),
        )
        .err()
    }
}

impl DeadLetterStore for Primary {
    async fn is_commit_hidden(&self, xid: u32) -> Result<bool> {
        dead_letters::is_commit_hidden(&self.session, xid).await
    }

    async fn dead_letter_usage(&self) -> Result<DeadLetterUsage> {
        dead_letters::usage(&self.session, &self.pipeline).await
    }

    async fn park(&self, letter: DeadLetter, has_room: bool) -> Result<Parking> {
        dead_letters::park(letter, has_room, &self.session, &self.pipeline).await
    }

    async fn unknown_dead_letter(&self, ids: &[String]) -> Result<Option<String>> {
        dead_letters::unknown(&self.session, &self.pipeline, ids).await
    }

    async fn next_dead_letter(
        &self,
        task: i64,
        ids: &[String],
        seq: i64,
    ) -> Result<Option<StoredDeadLetter>> {
        let Some(row) =
            DeadLetterRow::next(&self.session, &self.pipeline, (task, ids), seq).await?
        else {
            return Ok(None);
        };
        let (seq, name) = (row.seq, self.pipeline.table.clone().or(row.table.clone()));
        let found = match &name {
            Some(name) => catalog::read_table(&self.session, name).await?,
            None => None,
        };
        let body = row.open(&self.session, &self.pipeline, found.as_ref()).await?;
        Ok(Some(StoredDeadLetter {
            seq,
            body,
            table: found.or(name.map(|name| Table::named(0, name))),
        }))
    }

    async fn dead_letter_sent(&self, seq: i64, task: i64) -> Result<()> {
        dead_letters::sent(&self.session, &self.pipeline, seq, task).await
    }

    async fn dead_letter_refused(&self, seq: i64, why: &str) -> Result<()> {
        dead_letters::refused(&self.session, &self.pipeline, seq, why).await
    }

    async fn discard_dead_letters(&self, task: i64, ids: &[String]) -> Result<()> {
        dead_letters::discard(&self.session, &self.pipeline, task, ids).await
    }

    async fn task_to_park(&self, name: &str) -> Result<Option<i64>> {
        tasks::asking_to_park(&self.session, &self.pipeline, name).await
    }
}

impl ProofStore for Primary {
    async fn journal_position(&self, table: &TableName) -> Result<i64> {
        journal::last_position(&self.session, table).await
    }

    async fn store_proof(&self, table: &TableName, proof: &DeliveredRows) -> Result<()> {
        proofs::store(&self.session, &self.pipeline, table, proof).await
    }

    async fn read_proof(&self, table: &TableName) -> Result<Option<DeliveredRows>> {
        proofs::read(&self.session, &self.pipeline, table).await
    }

    async fn remove_proofs(&self) -> Result<()> {
        proofs::remove(&self.session, &self.pipeline).await
    }

    async fn forget_positions(&self) -> Result<()> {
        proofs::forget_positions(&self.session, &self.pipeline).await
    }
}
