//! Moves the replication stream through the decoder, and answers the server, until something fails or the
//! relay is told to stop.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, spec::OnBadEvent, status::Activity};
use outbox_model::{
    CheckpointCandidate, DeadLetter, GapCause, History, Lsn, ObservedState, SentLsn, Table,
    TablePrint, Timeline, WalSender,
};
use outbox_wire::{
    Error, Frame,
    pgoutput::{self, Message},
};

use super::{
    Leader,
    blocked::BlockedEvent,
    dead_letters,
    relations::Relations,
    standby_watch, tables,
    wal_frames::{self, SILENCE, STATUS_INTERVAL},
};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    standbys::Quorum,
    stream::{DecodeOutcome, Decoder, Situation, StallDetector},
};

/// How long a relay that is told to stop streams on, so that its last checkpoint covers all that it has sent.
const LAST_CHECKPOINT: Duration = Duration::from_secs(1);
/// How long a stream that is behind goes on, once a table is ready to join.
const BEFORE_JOINING: Duration = Duration::from_secs(1);
const READ_TURN: Duration = Duration::from_millis(10);
/// Behind a backlog, the position is stored for each so many milliseconds of commits. The server moves the slot's
/// `restart_lsn` only one step for each confirmation.
const BACKLOG_STEP_MILLIS: i64 = 10_000;
/// To pass this much WAL keeps the heartbeat as quick as events do.
const BUSY_WAL_BYTES: u64 = 1 << 20;

/// What one stream leaves for the next.
#[derive(Default)]
pub(super) struct StreamMemory {
    /// Where the last dead letter was written.
    last_dead_letter: Option<SentLsn>,
    pub blocked: Option<BlockedEvent>,
    /// See [`Decoder::unsteady`].
    unsteady: Option<Lsn>,
    /// The waiting table at whose first event the last stream ended.
    pub awaited_table: Option<u32>,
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
    relations: Relations,
    /// Which tables were streamed at the start. It ends once one has left.
    membership: u64,
    /// Once a table is ready to join: the position to end at, and until when that is waited for.
    pause: Option<(Lsn, Instant)>,
    /// The message that waits for Kafka or the standbys. Nothing is read past it.
    held: Option<Frame>,
    stall_detector: StallDetector,
    /// How many records Kafka had acknowledged, and what was delivered, when the stream last counted as busy.
    acknowledged: (u64, Lsn),
    /// The commit time of the backlog's last step.
    stepped_at: Option<i64>,
    /// What this connection has confirmed.
    confirmed: Option<Lsn>,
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
    let (progress, membership) = (leader.progress.get(), leader.membership());
    let fixed_buffer = connection.fixed_buffer().await?;
    connection.start_streaming(from).await?;
    // Another client may have advanced the slot until now, and PostgreSQL would silently start there.
    let observed = leader.observe(observed.timeline).await?;
    // Neither one table's gap nor a rename is a gap of the slot.
    if observed.gaps_of_tables(&progress).is_some() || observed.candidate.moved_to.is_some() {
        return Ok(());
    }
    if let Some(cause) = observed.gap(&progress) {
        return Ok(leader.progress.open_gap(cause, None).await?);
    }
    leader.progress.update(|checkpoints| checkpoints.enter_timeline(observed.timeline));

    let (mut decoder, stored) =
        (Decoder::new(leader.pipeline), progress.fingerprint.unwrap_or_default());
    let relations = Relations::new(leader, &observed.candidate).await?;
    leader.waiting_room.forget_sent(from);
    decoder.keep_prefixes(stored.message_prefixes(), observed.candidate.lsn);
    let ends =
        stored.tables.iter().filter_map(|table| Some(table.joined?.at)).chain(stored.reconnect_at);
    decoder.end_at(ends.filter(|position| from < *position).min());
    decoder.mark_until(stored.repeats_until);
    memory.unsteady.into_iter().for_each(|commit| sink.parts().0.forget_indexes(commit));
    decoder.begin(from, memory.last_dead_letter, history, sink.parts().0);
    decoder.reads.fixed_buffer = fixed_buffer;
    let (end, now) = (leader.store.flushed_lsn().await?, leader.clock.now());
    // A failover must not undo that a table was set aside, once Kafka is past its events.
    if stored.waiting.iter().any(|table| table.checkpoint().is_some()) {
        memory.last_dead_letter = Some(decoder.parked(end));
    }
    let mut stream = Stream {
        stall_detector: StallDetector::new(end, sink.dispatcher(), now),
        acknowledged: (sink.dispatcher().count, from),
        stepped_at: None,
        confirmed: None,
        held: None,
        heard_at: now,
        last_checkpoint: None,
        pause: None,
        membership,
        relations,
        leader,
        sink,
        quorum,
        memory,
        connection,
        decoder,
    };
    let outcome = stream.run().await;
    let unfit = stream.unfit_table();
    stream.finish(outcome.as_ref().err().map(|error| &error.problem), observed.timeline).await;
    let (Some(table), Err(error)) = (unfit, &outcome) else { return outcome };
    memory.blocked = None;
    let cause = GapCause::PassedOver(error.problem.cause.clone());
    Ok(tables::set_aside(leader, vec![(table, cause, None)]).await?)
}

impl<E: Environment> Stream<'_, '_, E> {
    async fn run(&mut self) -> Result<(), Error> {
        let Leader { session, clock, progress, .. } = self.leader;
        let (mut ticks_at, mut looked_at) = (clock.now(), clock.now());
        loop {
            if session.stop.is_cancelled() && self.last_checkpoint.is_none() {
                let candidate = self.leader.read_candidate_unless_locked(None).await?;
                self.last_checkpoint = Some((candidate, clock.now() + LAST_CHECKPOINT));
                // The write adds WAL, so that the stream reaches the candidate's position.
                progress.store().await?;
            }
            if let Some(position) = self.leader.waiting_room.joins_at() {
                self.pause.get_or_insert((position, clock.now() + BEFORE_JOINING));
            } else if self.membership != self.leader.membership() {
                self.pause = Some((Lsn(0), clock.now()));
            }
            let Decoded { was_pinged, interruption } = self.decode_buffered()?;
            self.account();
            let has_more = interruption.is_some();
            match interruption {
                Some(DecodeOutcome::Described) => {
                    self.relations.settle(self.leader, &mut self.decoder).await?
                }
                Some(DecodeOutcome::Waits { relation, table, passed }) => {
                    if !self.may_pass_over(table, passed + 1) {
                        return Ok(());
                    }
                    self.decoder.pass_over(relation);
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
                filled = fill_after(&mut self.connection, *clock, self.decoder.reads.reads_at()), if self.held.is_none() => {
                    self.heard_at = clock.now();
                    filled?;
                }
            }
        }
    }

    /// Lets go of the slot, and then takes what Kafka still acknowledges, which need not be sent again.
    async fn finish(mut self, failure: Option<&Problem>, timeline: Timeline) {
        self.account();
        let Self { leader, sink, connection, last_checkpoint, held, decoder, memory, .. } = self;
        leader.relay.stats.lock().backlog.interrupt();
        memory.unsteady = memory.unsteady.max(decoder.unsteady);
        connection.close().await;
        if failure.is_none_or(|problem| problem.reason != Reason::KafkaUnreachable) {
            // A failure shows at the next try.
            let _ = sink.drain().await;
            leader.progress.update(|checkpoints| checkpoints.account(sink.dispatcher()));
        }
        if let Some((candidate, _)) = last_checkpoint {
            leader.progress.update(|checkpoints| checkpoints.finish_with(candidate));
        }
        let dispatcher = sink.dispatcher();
        if let Some(frame) =
            held.filter(|_| failure.is_some() && dispatcher.awaits_only_last_offer())
        {
            let (source_offset, now) = (dispatcher.source_offset(), leader.clock.now());
            let tables = self.relations.tables().to_vec();
            memory.blocked =
                Some(BlockedEvent::new(decoder, frame, tables, timeline, source_offset, now));
            leader.progress.request_heartbeat();
        }
    }

    fn may_stop(&self, now: Instant) -> bool {
        let is_over =
            |(position, until): (Lsn, Instant)| self.decoder.received >= position || now >= until;
        let last = self.last_checkpoint.as_ref().map(|(candidate, until)| (candidate.lsn, *until));
        last.or(self.pause).is_some_and(is_over) && !self.decoder.is_mid_transaction()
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
            let event = (frame.body(), frame.oversize());
            let outcome = self.decoder.feed(event, self.quorum, self.sink.parts(), now);
            match outcome {
                Ok(DecodeOutcome::Taken) => {}
                Ok(DecodeOutcome::Ping) => decoded.was_pinged = true,
                Ok(DecodeOutcome::AwaitsKafka | DecodeOutcome::AwaitsQuorum) => {
                    self.held = Some(frame);
                    break;
                }
                Ok(DecodeOutcome::Bad(_) | DecodeOutcome::Waits { .. }) | Err(_) => {
                    self.held = is_event(&frame).then_some(frame);
                    return Ok(Decoded { interruption: Some(outcome?), ..decoded });
                }
                Ok(interruption) => {
                    return Ok(Decoded { interruption: Some(interruption), ..decoded });
                }
            }
        }
        Ok(decoded)
    }

    /// Notes that `count` events of a waiting table are passed over, unless the stream is to end at this one.
    fn may_pass_over(&mut self, oid: u32, count: u64) -> bool {
        let Leader { progress, waiting_room, .. } = self.leader;
        let Some(table) = progress.read(|progress| progress.waiting_table(oid).cloned()) else {
            return false;
        };
        if table.gap.is_none() && waiting_room.take_first_event(oid) {
            self.memory.awaited_table = Some(oid);
            return false;
        }
        if count > table.passed {
            progress.update(|checkpoints| {
                checkpoints.update_waiting(oid, |table| table.passed = count)
            });
        }
        true
    }

    /// The table whose row has ended the stream, if another can be streamed without it.
    fn unfit_table(&self) -> Option<TablePrint> {
        let Leader { pipeline, progress, .. } = self.leader;
        let (oid, name) = self.decoder.unfit_table.clone().filter(|_| pipeline.has_table_list())?;
        let fits = |table: &Table| table.oid != oid && tables::require_fit(pipeline, table).is_ok();
        let has_left = tables::find(self.relations.tables(), oid).is_none();
        let has_other = progress.read(|progress| !progress.waiting().is_empty());
        (has_left || has_other || self.relations.tables().iter().any(fits))
            .then(|| TablePrint::named(oid, name))
    }

    /// A pipeline that has nothing to stream is not ready.
    fn set_activity(&self, activity: Activity) {
        let Leader { pipeline, progress, waiting_room, .. } = self.leader;
        if !activity.flowing
            || pipeline.has_messages()
            || progress.read(|it| !it.tables().is_empty())
        {
            return self.leader.set_activity(activity);
        }
        let first =
            progress.read(|progress| match waiting_room.problems(progress.waiting()).first() {
                Some((name, it)) => {
                    Problem::new(it.reason, format!("{}: {}", name.path(), it.cause))
                        .with_remedy(it.remedy())
                }
                None if progress.waiting().is_empty() => Problem::no_table_matches(),
                None => Problem::new(Reason::TableJoining, "no table is streamed yet"),
            });
        self.leader.set_stopped(first);
    }

    async fn park(&mut self, letter: DeadLetter) -> Result<(), Error> {
        let pipeline = self.leader.pipeline;
        let table = self.decoder.table_of_bad_row.take().filter(|_| pipeline.has_table_list());
        let oid = table.as_ref().map(|(oid, _)| *oid);
        if let Err(problem) =
            dead_letters::park_streamed(self.leader, letter, oid, self.decoder.source()).await
        {
            self.decoder.take_back();
            if problem.reason == Reason::BadEvent
                && pipeline.spec.delivery.on_bad_event == OnBadEvent::DeadLetter
            {
                self.decoder.unfit_table = table;
            }
            return Err(problem.into());
        }
        self.held = None;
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
        let (count, delivered) = (dispatcher.count, dispatcher.delivered());
        if count != self.acknowledged.0 || delivered.0 > self.acknowledged.1.0 + BUSY_WAL_BYTES {
            self.acknowledged = (count, delivered);
            progress.set_busy(true);
        }
        if let Some(time) = oldest
            && time - *self.stepped_at.get_or_insert(time) >= BACKLOG_STEP_MILLIS
        {
            self.stepped_at = Some(time);
            let age = relay.stats.lock().clock.since(time, clock.now());
            if age.is_some_and(|seconds| seconds * 1000.0 > BACKLOG_STEP_MILLIS as f64) {
                progress.request_heartbeat();
            }
        }
        if let Some(activity) = self.stall_detector.begins(dispatcher, self.quorum, clock.now()) {
            self.set_activity(activity);
            relay.environment.request_maintenance();
        }
    }

    /// Sends a status if there is a position to confirm, or else only if it `is_due`.
    async fn send_status(&mut self, is_due: bool, ping: bool) -> Result<(), Error> {
        let received = self.decoder.received;
        let confirm = self.leader.progress.update(|checkpoints| checkpoints.confirmable(received));
        let confirm =
            confirm.filter(|position| self.confirmed.replace(*position) != Some(*position));
        if is_due || confirm.is_some() {
            wal_frames::send_status(&mut self.connection, received, confirm, ping).await?;
        }
        Ok(())
    }

    async fn tick(&mut self) -> Result<(), Error> {
        self.send_status(true, self.held.is_none()).await?;
        let (store, now) = (self.leader.store, self.leader.clock.now());
        let is_still = self.stall_detector.is_still(&self.decoder, now);
        let is_silent = now - self.heard_at >= SILENCE;
        let sender = if is_still || is_silent { Some(store.wal_sender().await?) } else { None };
        // Before PostgreSQL 16, a sender says nothing while it passes over the rewrite of a large table.
        if is_silent && !sender.is_some_and(WalSender::is_at_work) {
            return Err(std::io::Error::other("the replication stream was silent for 20 s").into());
        }
        let situation = Situation {
            awaited: if is_still { store.awaited_standbys(Lsn(0)).await? } else { Vec::new() },
            is_decoding: sender == Some(WalSender::Busy),
            has_event: self.held.is_some() || !self.sink.dispatcher().is_idle(),
            is_throttled: self.sink.dispatcher().is_throttled(now),
        };
        if let Some(activity) = self.stall_detector.activity(&situation, self.quorum, now) {
            self.set_activity(activity);
        }
        Ok(())
    }
}

fn is_event(frame: &Frame) -> bool {
    matches!(pgoutput::parse(frame.body()), Ok(Message::Insert { .. } | Message::Logical { .. }))
}

async fn fill_after(
    connection: &mut impl ReplicationConnection,
    clock: &impl Clock,
    time: Option<Instant>,
) -> Result<usize, Error> {
    if let Some(time) = time.filter(|time| *time > clock.now()) {
        clock.sleep_until(time).await;
    }
    connection.fill().await
}
