//! Moves the replication stream through the decoder, and answers the server, until something fails or the
//! relay is told to stop.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason};
use outbox_postgres::{
    Error, Frame, Lsn, Wire,
    catalog::{self, Kinship, Sample, Table},
    state::{Letter, Sender},
};
use tokio::time::{MissedTickBehavior, interval, sleep, sleep_until};

use super::{Term, Tools, standbys::look_is_due};
use crate::{
    core::{
        Decoder, Fed, Flow, History,
        course::{self, Facts},
    },
    walsender,
};

/// Well under `wal_sender_timeout`: while Kafka holds us back, we cannot see the server ask for a status.
pub(super) const TICK: Duration = Duration::from_secs(1);
pub(super) const SILENT: Duration = Duration::from_secs(20);
/// How long a relay that is told to stop streams on, so that its last checkpoint covers all that it has sent.
const LAST_CHECKPOINT: Duration = Duration::from_secs(1);
/// How long a transaction that the stream has given may take to become visible, and how often that is looked at.
const VISIBILITY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(10));

struct Stream<'a> {
    term: &'a Term<'a>,
    tools: &'a mut Tools,
    wire: Wire,
    decoder: Decoder,
    /// The message that waits for Kafka or the standbys. Nothing is read past it.
    held: Option<(Frame, Fed)>,
    flow: Flow,
    count: u64,
    /// Nothing is read before this.
    reads_at: Option<Instant>,
    heard_at: Instant,
    /// Once told to stop: the sample that is to be the last checkpoint, and until when it is waited for.
    last: Option<(Sample, Instant)>,
}

#[derive(Default)]
struct Pumped {
    /// The server asked for a status.
    pinged: bool,
    /// What it stopped at that takes more than the core to deal with. More may be buffered.
    interrupted: Option<Fed>,
}

impl Term<'_> {
    pub(super) async fn stream(
        &self,
        mut wire: Wire,
        facts: &Facts,
        history: &History,
        tools: &mut Tools,
    ) -> Result<(), Problem> {
        let (session, fingerprint) = (self.session(), &facts.sample.fingerprint);
        if session.version() >= 17 && facts.slot.as_ref().is_some_and(|slot| !slot.failover) {
            walsender::enable_failover(&mut wire, self.pipeline).await?;
        }
        let from = self.checkpoints.borrow_mut().resume(&tools.outlet.dispatcher);
        let progress = self.progress();
        if let Err(error) = walsender::start_streaming(&mut wire, self.pipeline, from).await {
            return self.stream_failed(error, from, &mut tools.slot_errors).await;
        }
        // Until now the slot was anyone's, and PostgreSQL would start further on without a word.
        if let Some(cause) = course::gap(&progress, &self.facts(facts.timeline).await?) {
            return self.open_gap(cause, None).await;
        }
        self.checkpoints.borrow_mut().progress.timeline = Some(facts.timeline);

        let (mut decoder, dispatcher) =
            (Decoder::of(self.pipeline, fingerprint), &mut tools.outlet.dispatcher);
        if fingerprint.table().is_some() && !facts.sample.partitioned {
            decoder
                .expect_children(progress.fingerprint.as_ref().map_or(&[], |it| it.partitions()));
        }
        decoder.begin(from, tools.letter, history, dispatcher);
        let count = dispatcher.count;
        let mut stream = Stream {
            term: self,
            wire,
            held: None,
            flow: Flow::new(catalog::flushed(session).await?, dispatcher, Instant::now()),
            count,
            reads_at: None,
            heard_at: Instant::now(),
            last: None,
            decoder,
            tools,
        };
        let outcome = stream.run().await;
        stream.account();
        self.replica.metrics.figures().backlog.interrupt();
        let Stream { wire, last, .. } = stream;
        wire.close().await;
        if outcome
            .as_ref()
            .err()
            .is_none_or(|error| error.problem.reason != Reason::KafkaUnreachable)
        {
            // What is acknowledged now need not be sent again. A failure shows at the next try.
            let _ = tools.outlet.drain().await;
            self.checkpoints.borrow_mut().account(&tools.outlet.dispatcher);
        }
        if let Some((sample, _)) = last {
            self.checkpoints.borrow_mut().finish_with(sample);
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => self.stream_failed(error, from, &mut tools.slot_errors).await,
        }
    }
}

impl Stream<'_> {
    async fn run(&mut self) -> Result<(), Error> {
        let stop = &self.term.office.stop;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if stop.is_cancelled() && self.last.is_none() {
                self.last = Some((self.term.sample().await?, Instant::now() + LAST_CHECKPOINT));
                // The write gives the stream something to pass.
                self.term.store().await?;
            }
            let Pumped { pinged, interrupted } = self.pump()?;
            self.account();
            let has_more = interrupted.is_some();
            match interrupted {
                Some(Fed::Described) => self.describe().await?,
                Some(Fed::Introduced { relation, xid }) => {
                    self.describe_if_child(relation, xid).await?
                }
                Some(Fed::Bad(letter)) => self.park(*letter).await?,
                Some(_) => {
                    tracing::warn!(
                        "the position in Kafka is of another history, so nothing is skipped"
                    );
                    return Ok(());
                }
                None => {}
            }
            if self.may_stop(Instant::now()) || self.term.checkpoints.borrow().change.is_some() {
                return Ok(());
            }
            self.send_status(pinged, false).await?;
            // The heartbeat shares this thread.
            tokio::task::yield_now().await;
            let next_look = self.tools.quorum.next_look(Instant::now());
            tokio::select! {
                () = async {}, if has_more => self.heard_at = Instant::now(),
                filled = fill_after(&mut self.wire, self.reads_at), if self.held.is_none() && !has_more => {
                    self.heard_at = Instant::now();
                    let pause = self.decoder.pace.after_read(filled?);
                    self.reads_at = pause.map(|pause| self.heard_at + pause);
                }
                heard = self.tools.outlet.listen() => heard?,
                () = look_is_due(next_look) => self.term.observe_standbys(&mut self.tools.quorum).await?,
                _ = ticks.tick() => self.tick().await?,
                () = stop.cancelled(), if self.last.is_none() => {}
            }
        }
    }

    fn may_stop(&self, now: Instant) -> bool {
        let is_over = |(sample, until): &(Sample, Instant)| {
            self.decoder.received >= sample.lsn || now >= *until
        };
        self.last.as_ref().is_some_and(is_over) && !self.decoder.is_mid_transaction()
    }

    async fn describe_if_child(&mut self, relation: u32, xid: u32) -> Result<(), Error> {
        let (session, pipeline) = (self.term.session(), self.term.pipeline);
        let ((longest, pause), began) = (VISIBILITY, Instant::now());
        loop {
            match Kinship::read(session, pipeline, relation, xid).await? {
                Kinship::Child => return self.describe().await,
                // A publication of our own has held nothing but the table and its children.
                Kinship::Dropped if self.term.office.row.made(pipeline) => {
                    let table = Table::read(session, pipeline).await?;
                    if table.as_ref().is_some_and(|table| self.decoder.has_columns_of(table)) {
                        self.decoder.describe(table.as_ref());
                    }
                    return Ok(());
                }
                Kinship::Dropped | Kinship::Unrelated => return Ok(()),
                Kinship::Undecided if began.elapsed() < longest => sleep(pause).await,
                Kinship::Undecided => {
                    let cause = format!(
                        "the transaction {xid} has committed and is not visible yet, as when it waits for a synchronous standby"
                    );
                    return Err(Error::new(Reason::WaitingForStandby, cause));
                }
            }
        }
    }

    async fn describe(&mut self) -> Result<(), Error> {
        let (session, pipeline) = (self.term.session(), self.term.pipeline);
        let sample = self.term.sample().await?;
        self.term.checkpoints.borrow_mut().compare(&sample);
        self.decoder.describe(Table::read(session, pipeline).await?.as_ref());
        Ok(())
    }

    async fn park(&mut self, letter: Letter) -> Result<(), Error> {
        self.term.park(letter, self.decoder.source()).await?;
        let end = catalog::flushed(self.term.session()).await?;
        self.tools.letter = Some(self.decoder.parked(end));
        Ok(())
    }

    /// Feeds the decoder what has arrived.
    fn pump(&mut self) -> Result<Pumped, Error> {
        let (now, mut pumped) = (Instant::now(), Pumped::default());
        while !self.may_stop(now) {
            let frame = match self.held.take() {
                Some((frame, _)) => {
                    self.heard_at = now;
                    self.flow.held(now);
                    frame
                }
                None => match walsender::buffered_data(&mut self.wire)? {
                    Some(frame) => frame,
                    None => break,
                },
            };
            let Tools { outlet, quorum, .. } = &mut self.tools;
            match self.decoder.feed(
                (frame.body(), frame.oversize()),
                quorum,
                outlet.parts(),
                now,
            )? {
                Fed::Taken => {}
                Fed::Ping => pumped.pinged = true,
                fed @ (Fed::Described | Fed::Introduced { .. } | Fed::Bad(_) | Fed::Diverged) => {
                    return Ok(Pumped { interrupted: Some(fed), ..pumped });
                }
                wait @ (Fed::AwaitsKafka | Fed::AwaitsQuorum) => {
                    self.held = Some((frame, wait));
                    break;
                }
            }
        }
        Ok(pumped)
    }

    /// Passes on what Kafka has acknowledged.
    fn account(&mut self) {
        let (term, dispatcher) = (self.term, &self.tools.outlet.dispatcher);
        term.checkpoints.borrow_mut().account(dispatcher);
        let oldest = dispatcher.oldest_commit().or(self.decoder.source().map(|it| it.unix_millis));
        term.replica.metrics.figures().backlog.advance(dispatcher.delivered(), oldest);
        term.replica.frontier.update(|known| self.decoder.frontier(known));
        if std::mem::replace(&mut self.count, dispatcher.count) != dispatcher.count {
            term.busy.set(true);
        }
        if let Some(activity) = self.flow.begins(dispatcher, &self.tools.quorum, Instant::now()) {
            term.post(activity);
            term.replica.survey_wanted.notify_one();
        }
    }

    /// Sends a status if there is a position to confirm, or else only if `due`.
    async fn send_status(&mut self, due: bool, ping: bool) -> Result<(), Error> {
        let received = self.decoder.received;
        let confirm = self.term.checkpoints.borrow_mut().confirmable(received);
        if due || confirm.is_some() {
            walsender::send_status(&mut self.wire, received, confirm, ping).await?;
        }
        Ok(())
    }

    async fn tick(&mut self) -> Result<(), Error> {
        self.send_status(true, self.held.is_none()).await?;
        let now = Instant::now();
        // Before PostgreSQL 16, a sender says nothing while it passes over the rewrite of a large table.
        if now - self.heard_at >= SILENT
            && Sender::read(self.term.session(), self.term.pipeline).await? != Sender::Busy
        {
            return Err(std::io::Error::other("the replication stream was silent for 20 s").into());
        }
        let awaited = match self.flow.is_still(&self.decoder, now) {
            true => catalog::awaited_standbys(self.term.session(), Lsn(0)).await?,
            false => Vec::new(),
        };
        if let Some(activity) = self.flow.activity(&awaited, &self.tools.quorum, now) {
            self.term.post(activity);
        }
        Ok(())
    }
}

async fn fill_after(wire: &mut Wire, time: Option<Instant>) -> Result<usize, Error> {
    if let Some(time) = time {
        sleep_until(time.into()).await;
    }
    wire.fill().await
}
