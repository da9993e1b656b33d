//! The port of a replication connection.

use std::{collections::VecDeque, time::Duration};

use outbox_crds::SlotName;
use outbox_engine::ports::ReplicationConnection;
use outbox_model::{HaltCause, History, Lsn, Proof, Snapshot, Table, TablePrint};
use outbox_wire::{Error, FixedBuffer, Frame, Result, SqlState};

use super::{Surroundings, proofs, reader::OpenScan};
use crate::{
    application::Event,
    kafka::Source,
    postgres::{Connection, Postgres, Sender, is_visible, name},
};

pub struct Replication {
    pub around: Surroundings,
    pub connection: Connection,
    /// The committed rows as the open transaction sees them, deleted ones too.
    pub snapshot: Option<Vec<Event>>,
    pub scan: Option<OpenScan>,
    sender: Option<Sender>,
    /// What has been read from the socket.
    input: VecDeque<Frame>,
    /// The last flush position, and how many statuses in a row have had it.
    confirmed: (Lsn, u32),
}

impl Replication {
    pub fn new(around: Surroundings, connection: Connection) -> Self {
        Self {
            around,
            connection,
            snapshot: None,
            scan: None,
            sender: None,
            input: VecDeque::new(),
            confirmed: (Lsn(0), 0),
        }
    }

    fn note_reading(&self) {
        if self.sender.is_some() {
            self.around.host.unread_since.set(Some(self.around.world.run.now()));
        }
    }

    /// A new slot waits for the transactions that are writing.
    async fn await_writers(&self, lock_timeout: Duration) -> Result<()> {
        let run = &self.around.world.run;
        let newest =
            self.connection.call(|postgres| postgres.running.last().map(|open| open.xid)).await?;
        let is_blocked = |postgres: &mut Postgres| {
            postgres.running.iter().any(|open| !open.has_committed && Some(open.xid) <= newest)
        };
        let deadline = run.now() + lock_timeout;
        while self.connection.call(is_blocked).await? {
            if run.now() >= deadline {
                return Err(Error::server(SqlState::LOCK_NOT_AVAILABLE, "lock timeout"));
            }
            run.pause().await;
        }
        Ok(())
    }
}

fn committed_rows(postgres: &Postgres) -> Vec<Event> {
    let mut rows = postgres.events.clone();
    rows.retain(|event| event.commit().is_some() && !event.is_message());
    rows
}

impl Drop for Replication {
    fn drop(&mut self) {
        if self.sender.is_some() {
            self.around.host.unread_since.set(None);
        }
    }
}

impl ReplicationConnection for Replication {
    async fn mark_as_leaders(&mut self) -> Result<()> {
        self.connection.call(|postgres| postgres.backends.marked.push(self.connection.pid)).await
    }

    async fn history(&mut self) -> Result<History> {
        self.connection.call(|postgres| postgres.history()).await
    }

    async fn create_slot(
        &mut self,
        temporary: Option<&SlotName>,
        lock_timeout: Duration,
    ) -> Result<(Lsn, Snapshot)> {
        let world = &self.around.world;
        let definition = self.connection.call(|postgres| {
            postgres.is_making_slot = true;
            postgres.definition()
        });
        let definition = definition.await?;
        self.await_writers(lock_timeout).await?;
        let made = self.connection.call(|postgres| {
            postgres.is_making_slot = false;
            let made = postgres.make_slot(temporary.is_some())?;
            self.around.log(format_args!(
                "makes a slot at {}, temporary: {}",
                made.0,
                temporary.is_some()
            ));
            world.audit.borrow_mut().era += 1;
            if temporary.is_none() && postgres.definition() != definition {
                world.run.cover("a slot misses a new partition");
                postgres.slot.iter_mut().for_each(|slot| slot.is_blind = true);
            }
            self.snapshot = Some(committed_rows(postgres));
            Ok(made)
        });
        made.await?
    }

    async fn hold_snapshot(&mut self) -> Result<(Lsn, Snapshot)> {
        let hold = |postgres: &mut Postgres| {
            self.snapshot = Some(
                committed_rows(postgres).into_iter().filter(|row| postgres.sees(row)).collect(),
            );
            (postgres.head(), postgres.snapshot(|_| true))
        };
        self.connection.call(hold).await
    }

    async fn commit(&mut self) -> Result<()> {
        self.connection.call(|_| self.snapshot = None).await
    }

    async fn drop_temporary_slot(&mut self, _: &SlotName) -> Result<()> {
        self.connection.call(|_| ()).await
    }

    async fn enable_failover(&mut self) -> Result<()> {
        self.connection.call(|_| ()).await
    }

    async fn prove(&mut self, table: &Table, proof: &Proof) -> Result<Option<HaltCause>> {
        let rows = self
            .connection
            .call(|postgres| self.snapshot.clone().unwrap_or_else(|| committed_rows(postgres)))
            .await?;
        let is_missed = |row: &Event| match proof {
            Proof::SinceCheckpoint(since) | Proof::BeforeFirstSlot(since) => {
                row.is_deleted && !is_visible(since, true)(row.xid)
            }
            Proof::SinceDetaching { position, rows } => {
                row.commit().is_some_and(|commit| commit.0.cast_signed() > *position)
                    && (row.is_deleted || !rows.contains(proofs::mark(row)))
            }
        };
        let fails = rows.iter().any(|row| name(row.table()) == table.name && is_missed(row));
        if fails {
            self.around.world.run.cover("a proof fails");
        }
        Ok(fails.then_some(HaltCause::RowsRemoved))
    }

    async fn was_rewritten(&mut self, _: &TablePrint) -> Result<bool> {
        self.connection.call(|_| self.around.world.run.one_in(50)).await
    }

    async fn fixed_buffer(&mut self) -> Result<Option<FixedBuffer>> {
        Ok(Some(FixedBuffer { bytes: 200_000, round_trip: Duration::from_millis(1) }))
    }

    async fn start_streaming(&mut self, from: Lsn) -> Result<()> {
        let Surroundings { world, host, .. } = &self.around;
        let started = self.connection.call(|postgres| {
            self.around.log(format_args!("streams from {from}"));
            host.source.set(Source::Stream(world.audit.borrow().era));
            if world
                .kafka
                .borrow()
                .source_offset()
                .is_some_and(|last| !postgres.has_commit(last.commit, last.xid))
            {
                world.run.cover("the source offset is of another history");
            }
            Sender::start(postgres, self.connection.pid, from)
        });
        self.sender = Some(started.await??);
        Ok(())
    }

    fn buffered(&mut self) -> Result<Option<Frame>> {
        self.note_reading();
        Ok(self.input.pop_front())
    }

    async fn fill(&mut self) -> Result<usize> {
        let run = self.around.world.run.clone();
        loop {
            self.note_reading();
            let sender = self.sender.as_mut().expect("a stream has begun");
            if sender.arrived.is_empty() {
                self.connection.send(|postgres| sender.send(postgres))?;
            }
            let count = sender.arrived.len().min(run.pick(&[2, 10, 100]));
            self.input.extend(sender.arrived.drain(..count).map(|data| Frame::new(b'd', &data)));
            if !self.input.is_empty() {
                return Ok(self.input.iter().map(|frame| frame.body().len()).sum());
            }
            run.pause().await;
        }
    }

    async fn send_status(&mut self, _: Lsn, flushed: Lsn, ping: bool) -> Result<()> {
        self.confirmed =
            (flushed, if self.confirmed.0 == flushed { self.confirmed.1 + 1 } else { 1 });
        if flushed != Lsn(0) {
            self.around.log(format_args!("confirms {flushed}"));
            // The server would wait for that position to catch up before it shuts down.
            assert!(
                self.confirmed.1 < 10,
                "database held up: {flushed} is confirmed again and again"
            );
        }
        self.connection.send(|postgres| {
            if self
                .sender
                .as_ref()
                .is_some_and(|sender| sender.is_short_of_write(postgres, flushed))
            {
                self.around
                    .world
                    .run
                    .cover("the slot is confirmed before the stream has passed the write");
            }
            postgres.confirm(flushed);
            if let Some(sender) = self.sender.as_mut().filter(|_| ping) {
                sender.answer_ping(postgres);
            }
        })
    }

    async fn close(self) {}
}
