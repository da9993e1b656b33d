//! Moves the replication stream through the decoder, and answers the server, until something fails or the
//! relay is told to stop.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason};
use outbox_model::{
    CheckpointCandidate, DeadLetter, History, Kinship, Lsn, ObservedState, SentLsn, WalSender,
};
use outbox_wire::{Error, Frame};

use super::{
    Leader, dead_letters, standby_watch,
    wal_frames::{self, SILENCE, STATUS_INTERVAL},
};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    standbys::Quorum,
    stream::{DecodeOutcome, Decoder, StallDetector},
};

/// How long a relay that is told to stop streams on, so that its last checkpoint covers all that it has sent.
const LAST_CHECKPOINT: Duration = Duration::from_secs(1);
/// How long a transaction that the stream has given may take to become visible.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);
const VISIBILITY_POLL: Duration = Duration::from_millis(10);
const READ_TURN: Duration = Duration::from_millis(10);

/// What one stream leaves for the next.
#[derive(Default)]
pub(super) struct StreamMemory {
    /// Where the last dead letter was written.
    last_dead_letter: Option<SentLsn>,
}

pub(super) struct Start<'a> {
    pub from: Lsn,
    pub observed: &'a ObservedState,
    pub history: &'a History,
}

struct Stream<'s, 'a, E: Environment> {
    leader: &'s Leader<'a, E>,
    sink: &'s mut KafkaSink<'a, E>,
    quorum: &'s mut Quorum,
    memory: &'s mut StreamMemory,
    connection: ConnectionOf<E>,
    decoder: Decoder,
    /// The message that waits for Kafka or the standbys. Nothing is read past it.
    held: Option<Frame>,
    stall_detector: StallDetector,
    /// How many records Kafka had acknowledged at the last look.
    acknowledged: u64,
    /// Nothing is read before this.
    reads_at: Option<Instant>,
    heard_at: Instant,
    /// Once told to stop: what is to be the last checkpoint, and until when it is waited for.
    last_checkpoint: Option<(CheckpointCandidate, Instant)>,
}

#[derive(Default)]
struct Decoded {
    /// The server asked for a status.
    was_pinged: bool,
    /// What decoding stopped at because it takes a query. More may be buffered.
    interruption: Option<DecodeOutcome>,
}

pub(super) async fn run<'a, E: Environment>(
    leader: &Leader<'a, E>,
    mut connection: ConnectionOf<E>,
    Start { from, observed, history }: Start<'_>,
    sink: &mut KafkaSink<'a, E>,
    quorum: &mut Quorum,
    memory: &mut StreamMemory,
) -> Result<(), Error> {
    let (progress, fingerprint) = (leader.progress.get(), &observed.candidate.fingerprint);
    connection.start_streaming(from).await?;
    // Another client may have advanced the slot until now, and PostgreSQL would silently start there.
    if let Some(cause) = leader.observe(observed.timeline).await?.gap(&progress) {
        return Ok(leader.progress.open_gap(cause, None).await?);
    }
    leader.progress.update(|checkpoints| checkpoints.enter_timeline(observed.timeline));

    let mut decoder = Decoder::of(leader.pipeline, fingerprint);
    if fingerprint.table().is_some() && !observed.candidate.partitioned {
        decoder.expect_children(
            progress.fingerprint.as_ref().map_or(&[], |stored| stored.partitions()),
        );
    }
    let reconnect_at = progress.fingerprint.as_ref().and_then(|stored| stored.reconnect_at);
    decoder.end_at(reconnect_at.filter(|position| from < *position));
    decoder.begin(from, memory.last_dead_letter, history, sink.parts().0);
    let (end, now) = (leader.store.flushed_lsn().await?, leader.clock.now());
    let mut stream = Stream {
        stall_detector: StallDetector::new(end, sink.dispatcher(), now),
        acknowledged: sink.dispatcher().count,
        held: None,
        reads_at: None,
        heard_at: now,
        last_checkpoint: None,
        leader,
        sink,
        quorum,
        memory,
        connection,
        decoder,
    };
    let outcome = stream.run().await;
    stream.finish(outcome.as_ref().err().map(|error| &error.problem)).await;
    outcome
}

impl<E: Environment> Stream<'_, '_, E> {
    async fn run(&mut self) -> Result<(), Error> {
        let Leader { session, clock, progress, .. } = self.leader;
        let (mut ticks_at, mut looked_at) = (clock.now(), clock.now());
        loop {
            if session.stop.is_cancelled() && self.last_checkpoint.is_none() {
                let candidate = self.leader.read_candidate_unless_locked().await?;
                self.last_checkpoint = Some((candidate, clock.now() + LAST_CHECKPOINT));
                // The write adds WAL, so that the stream reaches the candidate's position.
                progress.store().await?;
            }
            let Decoded { was_pinged, interruption } = self.decode_buffered()?;
            self.account();
            let has_more = interruption.is_some();
            match interruption {
                Some(DecodeOutcome::Described) => self.describe().await?,
                Some(DecodeOutcome::Introduced { relation, xid }) => {
                    self.describe_if_child(relation, xid).await?
                }
                Some(DecodeOutcome::Bad(letter)) => self.park(*letter).await?,
                Some(DecodeOutcome::Ended) => return Ok(()),
                Some(_) => {
                    tracing::warn!(
                        "the position in Kafka is of another history, so nothing is skipped"
                    );
                    return Ok(());
                }
                None => {}
            }
            if self.may_stop(clock.now())
                || progress.update(|checkpoints| checkpoints.has_seen_change())
            {
                return Ok(());
            }
            self.send_status(was_pinged, false).await?;
            clock.yield_now().await;
            // Reading gets a turn between two looks, however long those take.
            let soonest = looked_at + if self.held.is_none() { READ_TURN } else { Duration::ZERO };
            let looks_at = self.quorum.next_look(clock.now()).map(|due| due.max(soonest));
            // What can be ready all the time comes last.
            tokio::select! {
                biased;
                () = session.stop.cancelled(), if self.last_checkpoint.is_none() => {}
                () = clock.wake_at(Some(ticks_at)) => {
                    self.tick().await?;
                    ticks_at = clock.now() + STATUS_INTERVAL;
                }
                polled = self.sink.poll() => polled?,
                () = clock.wake_at(looks_at) => {
                    standby_watch::observe(self.leader, self.quorum).await?;
                    looked_at = clock.now();
                }
                () = async {}, if has_more => self.heard_at = clock.now(),
                filled = fill_after(&mut self.connection, *clock, self.reads_at), if self.held.is_none() => {
                    self.heard_at = clock.now();
                    let pause = self.decoder.reads.after_read(filled?);
                    self.reads_at = pause.map(|pause| self.heard_at + pause);
                }
            }
        }
    }

    /// Lets go of the slot, and then takes what Kafka still acknowledges, which need not be sent again.
    async fn finish(mut self, failure: Option<&Problem>) {
        self.account();
        let Self { leader, sink, connection, last_checkpoint, .. } = self;
        leader.relay.stats.lock().backlog.interrupt();
        connection.close().await;
        if failure.is_none_or(|problem| problem.reason != Reason::KafkaUnreachable) {
            // A failure shows at the next try.
            let _ = sink.drain().await;
            leader.progress.update(|checkpoints| checkpoints.account(sink.dispatcher()));
        }
        if let Some((candidate, _)) = last_checkpoint {
            leader.progress.update(|checkpoints| checkpoints.finish_with(candidate));
        }
    }

    fn may_stop(&self, now: Instant) -> bool {
        let is_over = |(candidate, until): &(CheckpointCandidate, Instant)| {
            self.decoder.received >= candidate.lsn || now >= *until
        };
        self.last_checkpoint.as_ref().is_some_and(is_over) && !self.decoder.is_mid_transaction()
    }

    fn decode_buffered(&mut self) -> Result<Decoded, Error> {
        let (now, mut decoded) = (self.leader.clock.now(), Decoded::default());
        while !self.may_stop(now) {
            let frame = match self.held.take() {
                Some(frame) => {
                    self.heard_at = now;
                    self.stall_detector.held(now);
                    frame
                }
                None => match wal_frames::next_data(&mut self.connection)? {
                    Some(frame) => frame,
                    None => break,
                },
            };
            match self.decoder.feed(
                (frame.body(), frame.oversize()),
                self.quorum,
                self.sink.parts(),
                now,
            )? {
                DecodeOutcome::Taken => {}
                DecodeOutcome::Ping => decoded.was_pinged = true,
                DecodeOutcome::AwaitsKafka | DecodeOutcome::AwaitsQuorum => {
                    self.held = Some(frame);
                    break;
                }
                interruption => return Ok(Decoded { interruption: Some(interruption), ..decoded }),
            }
        }
        Ok(decoded)
    }

    async fn describe(&mut self) -> Result<(), Error> {
        let candidate = self.leader.read_candidate_unless_locked().await?;
        self.leader.progress.update(|checkpoints| checkpoints.compare(&candidate));
        self.decoder.describe(self.leader.store.read_table().await?.as_ref());
        Ok(())
    }

    async fn describe_if_child(&mut self, relation: u32, xid: u32) -> Result<(), Error> {
        let Leader { session, pipeline, clock, store, .. } = *self.leader;
        let deadline = clock.now() + VISIBILITY_TIMEOUT;
        loop {
            match store.kinship(relation, xid).await? {
                Kinship::Child => return self.describe().await,
                // A publication of our own has held nothing but the table and its children.
                Kinship::Dropped if session.state.made_publication_of(pipeline) => {
                    let table = store.read_table().await?;
                    if table.as_ref().is_some_and(|table| self.decoder.has_columns_of(table)) {
                        self.decoder.describe(table.as_ref());
                    }
                    return Ok(());
                }
                Kinship::Dropped | Kinship::Unrelated => return Ok(()),
                Kinship::Undecided if clock.now() < deadline => clock.sleep(VISIBILITY_POLL).await,
                Kinship::Undecided => {
                    let cause = format!(
                        "the transaction {xid} has committed and is not visible yet, as when it waits for a synchronous standby"
                    );
                    return Err(Error::new(Reason::WaitingForStandby, cause));
                }
            }
        }
    }

    async fn park(&mut self, letter: DeadLetter) -> Result<(), Error> {
        dead_letters::park(self.leader, letter, self.decoder.source()).await?;
        let end = self.leader.store.flushed_lsn().await?;
        self.memory.last_dead_letter = Some(self.decoder.parked(end));
        Ok(())
    }

    /// Passes on what Kafka has acknowledged.
    fn account(&mut self) {
        let (Leader { relay, clock, progress, .. }, dispatcher) =
            (self.leader, self.sink.dispatcher());
        progress.update(|checkpoints| checkpoints.account(dispatcher));
        let oldest = dispatcher.oldest_commit().or(self.decoder.source().map(|it| it.unix_millis));
        relay.stats.lock().backlog.advance(dispatcher.delivered(), oldest);
        relay.sent_lsn.update(|known| self.decoder.sent_lsn(known));
        if std::mem::replace(&mut self.acknowledged, dispatcher.count) != dispatcher.count {
            progress.set_busy(true);
        }
        if let Some(activity) = self.stall_detector.begins(dispatcher, self.quorum, clock.now()) {
            self.leader.set_activity(activity);
            relay.environment.request_maintenance();
        }
    }

    /// Sends a status if there is a position to confirm, or else only if it `is_due`.
    async fn send_status(&mut self, is_due: bool, ping: bool) -> Result<(), Error> {
        let received = self.decoder.received;
        let confirm = self.leader.progress.update(|checkpoints| checkpoints.confirmable(received));
        if is_due || confirm.is_some() {
            wal_frames::send_status(&mut self.connection, received, confirm, ping).await?;
        }
        Ok(())
    }

    async fn tick(&mut self) -> Result<(), Error> {
        self.send_status(true, self.held.is_none()).await?;
        let (store, now) = (self.leader.store, self.leader.clock.now());
        // Before PostgreSQL 16, a sender says nothing while it passes over the rewrite of a large table.
        if now - self.heard_at >= SILENCE && store.wal_sender().await? != WalSender::Busy {
            return Err(std::io::Error::other("the replication stream was silent for 20 s").into());
        }
        let awaited = match self.stall_detector.is_still(&self.decoder, now) {
            true => store.awaited_standbys(Lsn(0)).await?,
            false => Vec::new(),
        };
        if let Some(activity) = self.stall_detector.activity(&awaited, self.quorum, now) {
            self.leader.set_activity(activity);
        }
        Ok(())
    }
}

async fn fill_after(
    connection: &mut impl ReplicationConnection,
    clock: &impl Clock,
    time: Option<Instant>,
) -> Result<usize, Error> {
    if let Some(time) = time {
        clock.sleep_until(time).await;
    }
    connection.fill().await
}
