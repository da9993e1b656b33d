//! Sends a time range again, beside the stream, with a connection and a producer of its own.
//! Progress is stored after each page that Kafka has acknowledged, so a crash repeats one page at most.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use outbox_crds::{
    Problem, Reason,
    task::{Action, Phase, Replay},
};
use outbox_postgres::{
    Error, Frame, Lsn,
    catalog::Table,
    replay::{List, Selection},
    state::{Tally, Task},
};
use tokio::time::sleep;

use super::Term;
use crate::{
    backoff::Backoff,
    core::{
        Column, Event, Offer, Origin, Position, Quorum, Shape, pgoutput::Encoding, replay,
        words::events,
    },
    kafka::Outlet,
};

const POLL: Duration = Duration::from_millis(250);

impl Term<'_> {
    /// One at a time, oldest first.
    pub(super) async fn run_replays(&self) -> Result<Infallible, Problem> {
        loop {
            let Some((task, request)) = self.open_replays().await?.into_iter().next() else {
                self.replays.notified().await;
                continue;
            };
            let mut job = Job {
                term: self,
                id: task.id,
                to: request.to.unwrap_or(task.created_at),
                request,
                sent: task.events.unsigned_abs(),
                tally: task.tally.clone().unwrap_or_default(),
            };
            tracing::info!(task = task.name, sent = job.sent, "replaying");
            tokio::select! {
                ended = job.run() => ended?,
                cancelled = self.watch_replay(&task) => cancelled?,
            }
            tracing::info!(task = task.name, sent = job.sent, "the replay has ended");
        }
    }

    async fn open_replays(&self) -> Result<Vec<(Task, Replay)>, Problem> {
        let replay = |task: Task| match task.action.clone() {
            Action::Replay(request) => Some((task, request)),
            _ => None,
        };
        Ok(Task::open(self.session(), self.pipeline)
            .await?
            .into_iter()
            .filter_map(replay)
            .collect())
    }

    /// Returns once `running` is cancelled. Until then, tells those behind it what they wait for.
    async fn watch_replay(&self, running: &Task) -> Result<(), Problem> {
        let waits = format!("It waits for the replay {:?}.", running.name);
        loop {
            sleep(POLL).await;
            let open = self.open_replays().await?;
            if open.iter().all(|(task, _)| task.id != running.id) {
                return Ok(());
            }
            for (task, _) in open {
                if task.id != running.id && task.message != waits {
                    Task::tell(self.session(), self.pipeline, task.id, task.phase, &waits).await?;
                }
            }
        }
    }
}

struct Job<'a> {
    term: &'a Term<'a>,
    id: i64,
    request: Replay,
    to: Timestamp,
    sent: u64,
    tally: Tally,
}

/// What turns the rows of one list into acknowledged records.
struct Courier {
    shape: Shape,
    outlet: Outlet,
    /// How many rows came before this page.
    passed: u64,
    /// The bad events of this page.
    bad: BTreeMap<Position, String>,
}

impl Job<'_> {
    /// Fails only with the lease's session.
    async fn run(&mut self) -> Result<(), Problem> {
        let mut backoff = Backoff::default();
        self.tell("Looking for the events.").await?;
        loop {
            match self.attempt().await {
                Ok((phase, message)) => {
                    let Term { office, pipeline, .. } = self.term;
                    return Ok(
                        Task::tell(&office.session, pipeline, self.id, phase, &message).await?
                    );
                }
                // Each try may read the whole table.
                Err(problem) => {
                    self.endure(&problem, backoff.next(Duration::from_secs(300))).await?
                }
            }
        }
    }

    async fn attempt(&mut self) -> Result<(Phase, String), Problem> {
        let (office, pipeline) = (&self.term.office, self.term.pipeline);
        let Some(table) = Table::require(&office.session, pipeline).await? else {
            let why = "The pipeline has no table, and logical messages cannot be replayed.";
            return Ok((Phase::Failed, why.into()));
        };
        table.layout(pipeline)?;
        let selection = match Selection::new(pipeline, &table, &self.request, self.to) {
            Ok(selection) => selection,
            Err(problem) => return Ok((Phase::Failed, problem.message())),
        };
        let columns = Column::all(&table);
        let mut shape =
            Shape::new(&pipeline.spec.record, (&columns, Encoding::DataRow), Some(&table))?;
        shape.topic = self.request.topic.clone();

        let beside = (&office.target, &office.session);
        let mut list = List::open(beside, selection, self.tally.mark.as_ref()).await?;
        self.fill(&mut list).await?;
        let outlet =
            Outlet::new(pipeline, &office.secrets)?.observed_by(&self.term.replica.metrics);
        self.await_stream(list.horizon().await?).await?;
        self.send(&mut list, Courier { shape, outlet, passed: 0, bad: BTreeMap::new() }).await?;
        let range = (self.request.from, self.to);
        Ok(replay::outcome(pipeline, range, self.sent, &self.tally, Timestamp::now()))
    }

    async fn fill(&mut self, list: &mut List) -> Result<(), Problem> {
        let mut told_at = Instant::now();
        loop {
            let began = Instant::now();
            match list.extend().await {
                Ok(false) => break,
                // The database is left to the application for half of the time.
                Ok(true) => sleep(began.elapsed()).await,
                Err(error) => self.give_way(error).await?,
            }
            if told_at.elapsed() >= Duration::from_secs(1) {
                self.tell(&format!("Looking for the events, and has found {}.", list.found))
                    .await?;
                told_at = Instant::now();
            }
        }
        // What an earlier list had and this one lacks stays in the count, and so is missed at the end.
        self.tally.found = self.tally.found.max(self.sent + self.tally.bad + list.found);
        self.tally.oldest = self.tally.oldest.into_iter().chain(list.oldest).min();
        self.store().await
    }

    /// Waits until the stream has delivered, and the standbys have, all that precedes `horizon`. So a replay
    /// overtakes no first delivery, and sends nothing that a failover could undo.
    async fn await_stream(&self, horizon: Lsn) -> Result<(), Problem> {
        let term = self.term;
        let mut quorum = Quorum::of(term.pipeline, term.replica.standby_wait.get());
        // A heartbeat gives the stream something to pass.
        term.news.notify_one();
        let mut polls = 0_u64;
        // The stream alone would not do: it passes over the rows of a gap that is accepted.
        while !quorum.admits(horizon.before(), Instant::now())
            || term.progress().delivered < Some(horizon)
        {
            sleep(POLL).await;
            if quorum.next_look(Instant::now()).is_some() {
                term.look_at_standbys(&mut quorum).await?;
            }
            polls += 1;
            if polls == 4 {
                self.tell("It waits until the pipeline has delivered what came before. See the pipeline's status.").await?;
            }
        }
        Ok(())
    }

    async fn send(&mut self, list: &mut List, mut courier: Courier) -> Result<(), Problem> {
        loop {
            let page = match list.page().await {
                Ok(Some(page)) => page,
                Ok(None) => return Ok(()),
                Err(error) => {
                    self.give_way(error).await?;
                    continue;
                }
            };
            let mut backoff = Backoff::default();
            while let Err(problem) = courier.deliver(&page.rows).await {
                self.endure(&problem, backoff.next(Duration::from_secs(5))).await?;
            }
            let mut bad = std::mem::take(&mut courier.bad);
            for reason in bad.values() {
                tracing::warn!("a replay passes over a bad event: {reason}");
            }
            courier.passed += page.rows.len() as u64;
            self.sent += (page.rows.len() - bad.len()) as u64;
            self.tally.bad += bad.len() as u64;
            if let Some((_, reason)) = bad.pop_last() {
                self.tally.last_bad = reason;
            }
            self.tally.mark = Some(page.end);
            self.store().await?;
        }
    }

    /// Waits out another session's lock, which leaves the list as it was.
    async fn give_way(&self, error: Error) -> Result<(), Problem> {
        match error.problem.reason {
            Reason::DatabaseBusy => self.endure(&error.problem, Duration::from_secs(2)).await,
            _ => Err(error.problem),
        }
    }

    async fn endure(&self, problem: &Problem, pause: Duration) -> Result<(), Problem> {
        self.tell(&problem.to_string()).await?;
        sleep(pause).await;
        Ok(())
    }

    async fn tell(&self, message: &str) -> Result<(), Problem> {
        let term = self.term;
        Ok(Task::tell(term.session(), term.pipeline, self.id, Phase::Running, message).await?)
    }

    async fn store(&self) -> Result<(), Problem> {
        let message = format!("{} of {} sent.", self.sent, events(self.tally.found));
        let progress = (self.sent, &self.tally, message.as_str());
        Ok(Task::count(self.term.session(), self.term.pipeline, self.id, progress).await?)
    }
}

impl Courier {
    /// Returns once each row is acknowledged or bad. After a failure it goes on from the first that is neither.
    async fn deliver(&mut self, rows: &[Frame]) -> Result<(), Problem> {
        self.outlet.prepare().await?;
        self.outlet.dispatcher.begin();
        let acknowledged = self.outlet.dispatcher.acknowledged();
        for (row, index) in rows.iter().zip(self.passed + 1..) {
            let position = Position { commit: Lsn(0), index };
            let origin = Origin::Table { resend: Some("replay") };
            let event = Event { bytes: row.body(), oversize: row.oversize(), origin, position };
            while position > acknowledged && !self.bad.contains_key(&position) {
                match self.shape.offer(event, self.outlet.parts(), Instant::now())? {
                    Offer::Taken => break,
                    Offer::Bad(letter) => drop(self.bad.insert(position, letter.reason)),
                    Offer::Later | Offer::OnTrial => self.outlet.listen().await?,
                }
            }
        }
        self.outlet.drain().await
    }
}
