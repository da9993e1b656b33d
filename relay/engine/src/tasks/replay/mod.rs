//! Sends a time range again, beside the stream, with a connection and a producer of its own.
//! Progress is stored after each page that Kafka has acknowledged, so a crash repeats one page at most.

mod summary;

use std::time::Duration;

use jiff::Timestamp;
use outbox_crds::{
    Problem, TableName,
    task::{Action, Phase, Replay},
};
use outbox_model::{ReplayProgress, Selection, Table, Task};
use outbox_wire::{Error, Frame};

use super::Ending;
use crate::{
    ScanSizes,
    backoff::Backoff,
    kafka::KafkaSink,
    leader::{Leader, standby_watch},
    ports::{Catalog, Clock, Environment, Store, TableReader, TaskStore},
    scan::{self, PageSender, Scan},
    status::events,
};

/// Fewer than a recovery has, since a replay shares Kafka and the database with live events.
const PAGE_ROWS: usize = 1000;
const POLL: Duration = Duration::from_millis(250);

struct Replayer<'j, 'a, E: Environment> {
    leader: &'j Leader<'a, E>,
    id: i64,
    request: Replay,
    to: Timestamp,
    sent: u64,
    progress: ReplayProgress,
}

pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    task: Task,
    request: Replay,
) -> Result<Ending, Problem> {
    let mut replayer = Replayer {
        leader,
        id: task.id,
        to: request.to.unwrap_or(task.created_at),
        request,
        sent: task.events.unsigned_abs(),
        progress: task.progress.clone().unwrap_or_default(),
    };
    tracing::info!(task = task.name, sent = replayer.sent, "replaying");
    let ending = tokio::select! {
        biased;
        // A task that has ended keeps its phase and message.
        cancelled = await_cancellation(leader, &task) => cancelled.map(|()| Ending(Phase::Running, String::new())),
        ending = replayer.run() => ending,
    };
    tracing::info!(task = task.name, sent = replayer.sent, "the replay has ended");
    ending
}

/// Until `running` is cancelled, tells the replays behind it what they wait for.
async fn await_cancellation<E: Environment>(
    leader: &Leader<'_, E>,
    running: &Task,
) -> Result<(), Problem> {
    let waits = format!("It waits for the replay {:?}.", running.name);
    loop {
        leader.clock.sleep(POLL).await;
        let open = leader.store.open_tasks().await?;
        if open.iter().all(|task| task.id != running.id) {
            return Ok(());
        }
        for task in open {
            if matches!(task.action, Action::Replay(_))
                && task.id != running.id
                && task.message != waits
            {
                leader.store.update_task(task.id, task.phase, None, &waits).await?;
            }
        }
    }
}

impl<E: Environment> Replayer<'_, '_, E> {
    /// Fails only with the leader's session.
    async fn run(&mut self) -> Result<Ending, Problem> {
        let mut backoff = Backoff::default();
        self.set_message("Looking for the events.").await?;
        loop {
            match self.attempt().await {
                Ok(ending) => return Ok(ending),
                // Each try may read the whole table.
                Err(problem) => {
                    self.back_off(&problem, &mut backoff, Duration::from_secs(300)).await?
                }
            }
        }
    }

    async fn attempt(&mut self) -> Result<Ending, Problem> {
        let Leader { relay, session, pipeline, clock, store, .. } = *self.leader;
        let (tables, left_out) = match self.tables().await? {
            Ok(tables) => tables,
            Err(refusal) => return Ok(Ending(Phase::Failed, refusal)),
        };
        // A later try goes on past them.
        let left_out = left_out.max(self.progress.left_out);
        self.progress.left_out = left_out;
        let (mut reader, mut sink) = (store.reader().await?, relay.sink(&session.secrets)?);
        if self.request.topic.is_some() {
            sink.leave_unwatched();
        }
        let from = if pipeline.has_table_list() { self.progress.table } else { 0 };
        for table in tables.iter().filter(|table| table.oid >= from) {
            if pipeline.has_table_list() && ![0, table.oid].contains(&self.progress.table) {
                self.progress.gone =
                    self.progress.found.saturating_sub(self.sent + self.progress.bad);
                self.progress.cursor = None;
            }
            self.progress.table = table.oid;
            let mut sender = PageSender::new(pipeline, table, Some("replay"))?;
            sender.mapper.topic.clone_from(&self.request.topic);
            sink.parts().0.rewind();
            while let Err(error) = self.scan(&mut reader, table, &mut sender, &mut sink).await {
                if !scan::is_table_changed(&error) {
                    return Err(error.into());
                }
                let now = store.read_tables(&[table.oid]).await?;
                if now.first().is_none_or(|now| now.name != table.name) {
                    return Err(Table::missing(&table.name));
                }
                clock.sleep(POLL).await;
            }
        }
        let range = self.request.from..self.to;
        Ok(summary::ending(pipeline, range, self.sent, &self.progress, left_out, clock.wall_time()))
    }

    /// The streamed tables that the request is for, and how many that wait it leaves out. Or why it cannot be served.
    async fn tables(&self) -> Result<Result<(Vec<Table>, usize), String>, Problem> {
        let Leader { pipeline, store, progress, .. } = self.leader;
        if pipeline.tables.is_empty() {
            return Ok(Err(
                "The pipeline has no table, and logical messages cannot be replayed.".into()
            ));
        }
        let stored = progress.get();
        let mut tables = store.read_tables(&stored.oids()).await?;
        if let Some(name) = pipeline.table.as_ref().filter(|_| tables.is_empty()) {
            return Err(Table::missing(name));
        }
        let wanted = self.request.table.as_deref().and_then(|name| TableName::parse(name).ok());
        let is_wanted = |name: &TableName| wanted.as_ref().is_none_or(|wanted| wanted == name);
        tables.retain(|table| is_wanted(&table.name));
        if let Some(name) = wanted.as_ref().filter(|_| tables.is_empty()) {
            return Ok(Err(format!(
                "The pipeline does not stream a table {name} at present. See its status."
            )));
        }
        for table in &tables {
            outbox_records::resolve(&pipeline.spec.record, table)?;
            if let Some(problem) = store.refuse_replay(table, &self.request) {
                return Ok(Err(problem.message()));
            }
        }
        let left_out = stored.waiting().iter().filter(|table| is_wanted(&table.print.name)).count();
        Ok(Ok((tables, left_out)))
    }

    /// How many of the events found are done with.
    fn settled(&self) -> u64 {
        self.sent + self.progress.bad + self.progress.gone
    }

    /// Sends the rows that follow the stored cursor.
    async fn scan(
        &mut self,
        reader: &mut impl TableReader,
        table: &Table,
        sender: &mut PageSender,
        sink: &mut KafkaSink<'_, E>,
    ) -> Result<(), Error> {
        let mut scan = self.survey(reader, table).await?;
        if scan.found == 0 {
            return Ok(());
        }
        self.store().await?;
        self.await_stream().await?;
        loop {
            let page = match scan.next_page(reader, self.leader.clock.now()).await {
                Ok(Some(page)) => page,
                Ok(None) => return Ok(()),
                Err(error) => {
                    self.give_way(error).await?;
                    continue;
                }
            };
            if page.may_have_more {
                self.await_stream().await?;
            }
            self.send(&page.rows, sender, sink).await?;
            self.progress.found = self.progress.found.max(self.settled());
            self.progress.cursor = Some(page.end);
            self.store().await?;
        }
    }

    async fn survey(
        &mut self,
        reader: &mut impl TableReader,
        table: &Table,
    ) -> Result<Scan, Error> {
        let (clock, selection) = (self.leader.clock, Selection::Replay(&self.request, self.to));
        let sizes =
            ScanSizes { page_rows: PAGE_ROWS.min(E::SCAN_SIZES.page_rows), ..E::SCAN_SIZES };
        let mut scan = loop {
            match Scan::open(reader, table, selection, self.progress.cursor.as_ref(), sizes).await {
                Ok(scan) => break scan,
                Err(error) => self.give_way(error).await?,
            }
        };
        let mut reported_at = clock.now();
        loop {
            let began = clock.now();
            match scan.survey(reader).await {
                Ok(false) => break,
                // The database is left to the application for half of the time.
                Ok(true) => clock.sleep(clock.now() - began).await,
                Err(error) => self.give_way(error).await?,
            }
            if clock.now() - reported_at >= Duration::from_secs(1) {
                self.set_message(&format!("Looking for the events, and has found {}.", scan.found))
                    .await?;
                reported_at = clock.now();
            }
        }
        // Rows that an earlier try listed and this one did not stay in the count, so the summary calls them removed.
        self.progress.found = self.progress.found.max(self.settled() + scan.found);
        self.progress.oldest = self.progress.oldest.into_iter().chain(scan.oldest).min();
        Ok(scan)
    }

    /// Waits until the stream has delivered, and the standbys have, all that has committed by now. So a replay
    /// overtakes no first delivery, and sends nothing that a failover could undo.
    async fn await_stream(&self) -> Result<(), Problem> {
        let (leader, clock) = (self.leader, self.leader.clock);
        let horizon = leader.store.read_candidate(&[]).await?.lsn;
        let mut quorum = standby_watch::quorum(leader);
        // A heartbeat gives the stream something to pass.
        leader.progress.request_heartbeat();
        let mut polls = 0_u64;
        // The stream alone would not do: it passes over the rows of a gap that is accepted.
        while !quorum.admits(horizon.before(), clock.now())
            || leader.progress.read(|progress| progress.delivered) < Some(horizon)
            || leader
                .progress
                .read(|progress| progress.waiting_table(self.progress.table).is_some())
        {
            clock.sleep(POLL).await;
            if quorum.next_look(clock.now()).is_some() {
                standby_watch::look(leader, &mut quorum).await?;
            }
            polls += 1;
            if polls == 4 {
                self.set_message("It waits until the pipeline has delivered what came before. See the pipeline's status.").await?;
            }
        }
        Ok(())
    }

    async fn send(
        &mut self,
        rows: &[Frame],
        sender: &mut PageSender,
        sink: &mut KafkaSink<'_, E>,
    ) -> Result<(), Problem> {
        let (mut backoff, mut bad) = (Backoff::default(), 0);
        loop {
            match sender.send(sink, self.leader.clock, rows).await {
                Ok(None) => break,
                Ok(Some(letter)) => {
                    tracing::warn!("a replay passes over a bad event: {}", letter.reason);
                    (bad, self.progress.last_bad) = (bad + 1, letter.reason);
                    sender.pass();
                }
                Err(problem) => {
                    self.back_off(&problem, &mut backoff, Duration::from_secs(5)).await?
                }
            }
        }
        self.sent += rows.len() as u64 - bad;
        self.progress.bad += bad;
        Ok(())
    }

    /// Waits out another session's lock, which leaves the scan as it was.
    async fn give_way(&self, error: Error) -> Result<(), Error> {
        if !scan::met_lock(&error) {
            return Err(error);
        }
        self.set_message(&error.problem.to_string()).await?;
        self.leader.clock.sleep(Duration::from_secs(2)).await;
        Ok(())
    }

    async fn back_off(
        &self,
        problem: &Problem,
        backoff: &mut Backoff,
        longest: Duration,
    ) -> Result<(), Problem> {
        self.set_message(&problem.to_string()).await?;
        backoff.wait(self.leader.clock, longest).await;
        Ok(())
    }

    async fn set_message(&self, message: &str) -> Result<(), Problem> {
        Ok(self.leader.store.update_task(self.id, Phase::Running, None, message).await?)
    }

    async fn store(&self) -> Result<(), Problem> {
        let message = format!("{} of {} sent.", self.sent, events(self.progress.found));
        Ok(self.leader.store.store_replay(self.id, self.sent, &self.progress, &message).await?)
    }
}
