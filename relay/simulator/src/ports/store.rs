//! The ports of an SQL session: the lease and the catalog.

use std::rc::Rc;

use outbox_crds::{Reason, Secrets, TableName, status::Fork};
use outbox_engine::ports::{Catalog, LeaseStore, Store};
use outbox_model::{
    CheckpointCandidate, Kinship, Lease, ListedTable, Lsn, OpenWriters, PipelineState, Progress,
    Replication, Report, Slot, Table, WalSender, Writer,
};
use outbox_wire::{Error, Result};

use super::{Surroundings, replication};
use crate::{
    application::{Event, Fate},
    postgres::{self, Connection, Postgres},
};

pub struct Session {
    pub around: Surroundings,
    pub secrets: Secrets,
    pub connection: Rc<Connection>,
}

impl Session {
    fn state(&self, postgres: &Postgres) -> PipelineState {
        let state = postgres.state();
        PipelineState {
            owner_namespace: "default".into(),
            owner_name: "p".into(),
            found_empty: true,
            holder: Some(String::new()),
            heartbeat_at: state.heartbeat_at.as_micros().to_string(),
            silent_seconds: (self.around.world.run.elapsed() - state.heartbeat_at).as_secs_f64(),
            held: postgres.backends.holder.is_some(),
            report: state.report.clone(),
            was_detached: state.progress.was_detached(),
            progress: state.progress.clone(),
            ..PipelineState::default()
        }
    }

    /// A relay has compared the server's history with what it sent before it asks for the lease.
    fn no_phantom_is_unreported(&self, postgres: &Postgres) {
        let host = &self.around.host;
        if let Some(phantom) = host
            .sent
            .borrow()
            .iter()
            .map(|id| postgres.events[*id])
            .find(|event| event.fate == Fate::Lost)
        {
            panic!("untrue status: relay {} sent {phantom}, and reports no fork", host.name);
        }
    }
}

impl Store for Session {
    type Connection = replication::Replication;
    type Reader = replication::Replication;

    async fn replicate(&self) -> Result<Self::Connection> {
        let connection = self.around.log_in(&self.secrets)?;
        // It must lead to the same server.
        self.connection.call(|_| ()).await?;
        Ok(replication::Replication::new(self.around.clone(), connection))
    }

    async fn reader(&self) -> Result<Self::Reader> {
        self.replicate().await
    }

    async fn closed(&self) -> Error {
        self.connection.closed().await
    }
}

impl LeaseStore for Session {
    async fn read_state(&self) -> Result<Option<PipelineState>> {
        self.connection.call(|postgres| Some(self.state(postgres))).await
    }

    async fn acquire_lease(&self, _: &str) -> Result<Option<(Lease, PipelineState)>> {
        let (pid, now) = (self.connection.pid, self.around.world.run.elapsed());
        self.connection
            .call(|postgres| {
                self.no_phantom_is_unreported(postgres);
                if *postgres.backends.holder.get_or_insert(pid) != pid {
                    return None;
                }
                self.around.log(format_args!("takes the lease"));
                let (undelivered_since, standby_wait) = postgres
                    .state()
                    .report
                    .as_ref()
                    .map_or((None, None), |last| (last.undelivered_since, last.standby_wait));
                postgres.update(|state| {
                    (state.epoch, state.report, state.heartbeat_at) = (state.epoch + 1, None, now)
                });
                postgres.backends.evict(pid);
                Some((
                    Lease { epoch: postgres.state().epoch, undelivered_since, standby_wait },
                    self.state(postgres),
                ))
            })
            .await
    }

    async fn end_leaders_connections(&self) -> Result<()> {
        let pid = self.connection.pid;
        self.connection
            .call(|postgres| {
                if postgres.backends.holder.is_some_and(|holder| holder != pid) {
                    self.around.world.run.cover("a silent leader is evicted");
                }
                postgres.backends.evict(pid);
            })
            .await
    }

    async fn write_heartbeat(
        &self,
        lease: &Lease,
        progress: &Progress,
        report: &Report,
    ) -> Result<()> {
        let world = &self.around.world;
        self.connection
            .call(|postgres| {
                if postgres.state().epoch != lease.epoch {
                    world.run.cover("a write of the last epoch is refused");
                    return Err(Error::new(
                        Reason::LeaseLost,
                        "the pipeline's row was changed by someone else",
                    ));
                }
                let Progress { delivered, snapshot, gap, recovery, .. } = progress;
                let at = postgres.head();
                let recovery = recovery.as_ref().map(|it| {
                    let scan =
                        it.scan.as_ref().map(|scan| (scan.done(), scan.total(), scan.lacks_rows));
                    (it.rows, it.failures, it.task, &it.new_slot, scan)
                });
                self.around.log(format_args!(
                    "stores at {at}: {delivered:?}, {snapshot:?}, {gap:?}, {recovery:?}"
                ));
                if world.setup.has_tenants {
                    let waiting = progress
                        .waiting()
                        .iter()
                        .map(|it| (it.oid(), &it.owed, &it.gap, it.task, it.passed));
                    let streamed = progress.tables().iter().map(|it| (it.id(), it.joined));
                    self.around.log(format_args!(
                        "  streamed {:?}, waiting {:?}",
                        Vec::from_iter(streamed),
                        Vec::from_iter(waiting)
                    ));
                }
                world.audit.borrow_mut().row_is_written(postgres, progress);
                postgres.update(|state| {
                    (state.progress, state.report, state.heartbeat_at) =
                        (progress.clone(), Some(report.clone()), world.run.elapsed())
                });
                Ok(())
            })
            .await?
    }

    async fn record_fork(&self, _: &Fork) -> Result<()> {
        self.connection
            .call(|postgres| {
                self.around.world.run.cover("a phantom is reported");
                self.around.host.sent.take();
                postgres.update(|_| ());
            })
            .await
    }
}

impl Catalog for Session {
    async fn list_tables(&self) -> Result<Vec<ListedTable>> {
        self.connection.call(|postgres| postgres.listed_tables()).await
    }

    async fn read_candidate(&self, oids: &[u32]) -> Result<CheckpointCandidate> {
        self.connection.call(|postgres| postgres.candidate(oids)).await
    }

    async fn examine(&self, candidate: &mut CheckpointCandidate, stored: &Progress) -> Result<()> {
        self.connection.call(|postgres| postgres.examine(candidate, stored)).await
    }

    async fn table_definition(&self, _: &CheckpointCandidate) -> Result<String> {
        self.connection.call(|postgres| postgres.definition()).await
    }

    async fn read_tables(&self, oids: &[u32]) -> Result<Vec<Table>> {
        self.connection.call(|postgres| postgres.described_tables(oids)).await
    }

    async fn has_rows(&self, table: &TableName) -> Result<bool> {
        let is_its = |row: &Event| {
            !row.is_message() && !row.is_deleted && postgres::name(row.table()) == *table
        };
        self.connection
            .call(|postgres| postgres.events.iter().any(|row| is_its(row) && postgres.sees(row)))
            .await
    }

    async fn open_writers(&self, relations: &[u32]) -> Result<OpenWriters> {
        self.connection.call(|postgres| postgres.open_writers(relations)).await
    }

    async fn kinship(&self, relation: u32, xid: u32) -> Result<Kinship> {
        let kinship = |postgres: &mut Postgres| match postgres.tenant(relation).exists {
            true => Kinship::Of(relation),
            false if postgres.running.iter().any(|open| open.xid == u64::from(xid)) => {
                Kinship::Undecided
            }
            false => Kinship::Dropped,
        };
        self.connection.call(kinship).await
    }

    async fn read_slot(&self) -> Result<Option<Slot>> {
        self.connection.call(|postgres| postgres.slot_as_listed()).await
    }

    async fn drop_slot(&self) -> Result<()> {
        self.connection.call(|postgres| postgres.remove_slot()).await?
    }

    async fn wal_sender(&self) -> Result<WalSender> {
        self.connection
            .call(|postgres| {
                if postgres.backends.marked.is_empty() {
                    WalSender::Gone
                } else {
                    WalSender::Waiting
                }
            })
            .await
    }

    async fn oldest_writer(&self) -> Result<Option<Writer>> {
        self.connection.call(|_| None).await
    }

    async fn refuse_synchronous(&self) -> Result<()> {
        self.connection.call(|_| ()).await
    }

    async fn read_replication(&self) -> Result<Replication> {
        self.connection.call(|postgres| postgres.replication()).await
    }

    async fn awaited_standbys(&self, end: Lsn) -> Result<Vec<String>> {
        self.connection.call(|postgres| postgres.awaited_standbys(end)).await
    }

    async fn flushed_lsn(&self) -> Result<Lsn> {
        self.connection.call(|postgres| postgres.flushed()).await
    }

    async fn flushed_here_and_on_standbys(&self) -> Result<(Lsn, Lsn)> {
        self.connection.call(|postgres| (postgres.flushed(), postgres.flushed_on_standbys())).await
    }

    async fn unix_micros(&self) -> Result<i64> {
        self.connection.call(|_| self.around.world.run.elapsed().as_micros() as i64).await
    }
}
