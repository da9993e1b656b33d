//! Follows one replication connection's transactions, and offers the outbox's inserts and messages for dispatch.

use std::{collections::HashMap, time::Instant};

use outbox_crds::{Pattern, Pipeline, Problem, SlotName, TableName, spec::RecordSpec};
use outbox_model::{DeadLetter, History, Lsn, SentLsn, Slot, SourceOffset, StreamColumn, Table};
use outbox_records::{MessageMapper, Origin};
use outbox_wire::{
    Error,
    pgoutput::{self, Message},
};

use super::{Event, Introduction, ReadCoalescer, Relation, prefixes::Prefixes};
use crate::{
    kafka::{Dispatcher, Position, RecordQueue, SendOutcome},
    standbys::Quorum,
};

/// With many tables, none keeps the memory of an event that is larger than this.
const KEPT_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DecodeOutcome {
    Taken,
    /// Taken, and the server waits for a status.
    Ping,
    /// Taken. The server describes a table anew after any change to its publication, so the fingerprint
    /// must be compared before more is fed. Otherwise later events would overtake those that were left out.
    /// Then [`Decoder::settle`] must say what the relation is.
    Described,
    /// Not taken. It is of a waiting table, of which so many have been `passed` over. See [`Decoder::pass_over`].
    Waits {
        relation: u32,
        table: u32,
        passed: u64,
    },
    /// To be fed again after a report or a lookup.
    AwaitsKafka,
    /// To be fed again when the standbys have moved on.
    AwaitsQuorum,
    /// Taken, and to be parked before more is fed.
    Bad(Box<DeadLetter>),
    /// The source offset's transaction has not come, so what was skipped for it is to be streamed again.
    Diverged,
    /// Not taken. It lies past [`Decoder::end_at`], and is for the next connection.
    Ended,
}

struct Transaction {
    /// Of the last event taken.
    last: SourceOffset,
    /// One of its events has been sent or passed.
    begun: bool,
    /// Kafka may have events of it that are not skipped.
    may_repeat: bool,
}

pub struct Decoder {
    /// An adopted publication may carry other tables than ours.
    relations: HashMap<u32, Relation>,
    /// The relation that was just described.
    introduction: Option<Introduction>,
    /// Which tables are streamed may differ in the next stream, so every insert has a place in its transaction.
    has_table_list: bool,
    /// The last transaction whose events the next stream may number in another way.
    pub unsteady: Option<Lsn>,
    /// The table whose row has just been found neither to fit `spec.record`, nor to be one that can be parked.
    pub unfit_table: Option<(u32, TableName)>,
    /// To be taken with each [`DecodeOutcome::Bad`].
    pub table_of_bad_row: Option<(u32, TableName)>,
    /// The names of the types that are not built in.
    types: HashMap<u32, String>,
    prefixes: Prefixes,
    messages: MessageMapper,
    /// The log has said that messages are ignored: those that are not transactional, and those of other prefixes.
    warned: (bool, bool),
    transaction: Option<Transaction>,
    /// The stream is giving a transaction that is only prepared.
    is_in_prepared: bool,
    slot: SlotName,
    /// Kafka has everything up to this, if its transaction proves to be in this stream.
    skipping_to: Option<SourceOffset>,
    /// Where the last dead letter was written.
    letter: Option<SentLsn>,
    timeline: u32,
    ends_at: Option<Lsn>,
    marks_until: Option<Lsn>,
    /// The stream has passed this position.
    pub received: Lsn,
    pub reads: ReadCoalescer,
    /// Changes whenever the server gets on, even through WAL that we have had before.
    pub(super) progress: (Lsn, u64),
    /// The last commit of which an event was handed to Kafka.
    sent_lsn: Option<Lsn>,
}

impl Decoder {
    pub fn new(pipeline: &Pipeline) -> Self {
        Self {
            prefixes: Prefixes::of(pipeline),
            messages: MessageMapper::new(&pipeline.spec.record),
            warned: (false, false),
            relations: HashMap::new(),
            introduction: None,
            has_table_list: pipeline.has_table_list(),
            unsteady: None,
            unfit_table: None,
            table_of_bad_row: None,
            types: HashMap::new(),
            transaction: None,
            is_in_prepared: false,
            slot: pipeline.slot.clone(),
            skipping_to: None,
            letter: None,
            timeline: 0,
            ends_at: None,
            marks_until: None,
            received: Lsn(0),
            reads: ReadCoalescer::default(),
            progress: (Lsn(0), 0),
            sent_lsn: None,
        }
    }

    /// Takes the messages of `earlier` prefixes too, up to `end`.
    pub fn keep_prefixes(&mut self, earlier: impl Iterator<Item = Pattern>, end: Lsn) {
        self.prefixes.keep_until(earlier, end);
    }

    /// Takes no transaction that commits at `position` or later.
    pub fn end_at(&mut self, position: Option<Lsn>) {
        self.ends_at = position;
    }

    /// Marks the events of the transactions that commit before `position` as possible repeats.
    pub fn mark_until(&mut self, position: Option<Lsn>) {
        self.marks_until = position;
    }

    /// Settles what a stream that starts at `from` may skip. `letter` is what [`Decoder::parked`] last gave.
    pub fn begin(
        &mut self,
        from: Lsn,
        letter: Option<SentLsn>,
        history: &History,
        dispatcher: &mut Dispatcher,
    ) {
        let source_offset = dispatcher.source_offset().filter(|known| history.may_hold(known));
        dispatcher.begin();
        dispatcher.set_source_offset(source_offset);
        self.timeline = history.timeline().id;
        self.letter = letter.or(source_offset.and_then(|known| known.letter));
        self.skipping_to = source_offset.filter(|known| {
            let position = Position { commit: known.commit, index: known.index };
            known.commit >= from && position > dispatcher.acknowledged()
        });
    }

    /// Notes that a dead letter lies before `end` in the WAL, and gives what a later stream must know of that.
    pub fn parked(&mut self, end: Lsn) -> SentLsn {
        *self.letter.insert(SentLsn { timeline: self.timeline, commit: end.before() })
    }

    /// How far events have been handed to Kafka, given what was `known` of that in this server's history.
    pub fn sent_lsn(&self, known: Option<SentLsn>) -> Option<SentLsn> {
        let Some(sent) = self.sent_lsn else { return known };
        // A stream that repeats events is behind what an earlier one sent.
        let commit = known.map_or(sent, |known| known.commit.max(sent));
        Some(SentLsn { timeline: self.timeline, commit })
    }

    /// The last event taken of the transaction in hand.
    pub fn source(&self) -> Option<SourceOffset> {
        self.transaction.as_ref().map(|open| open.last)
    }

    /// Undoes [`DecodeOutcome::Bad`], so that the same event can be fed again.
    pub fn take_back(&mut self) {
        if let Some(Transaction { last, .. }) = &mut self.transaction {
            last.index = last.index.saturating_sub(1);
        }
    }

    /// Whether to stop here would leave a transaction half sent.
    pub fn is_mid_transaction(&self) -> bool {
        self.transaction.as_ref().is_some_and(|open| open.begun)
    }

    /// After [`DecodeOutcome::Described`].
    pub fn take_introduction(&mut self) -> Option<Introduction> {
        self.introduction.take()
    }

    pub fn settle(&mut self, oid: u32, mut relation: Relation) {
        if let (
            Some(Relation::Waiting { passed: before, .. }),
            Relation::Waiting { passed, limit, .. },
        ) = (self.relations.get(&oid), &mut relation)
        {
            (*passed, *limit) = (*before, *before);
        }
        self.relations.insert(oid, relation);
    }

    /// Has the relation that was just described streamed, with nothing known of it but its name and columns.
    pub fn stream_as_described(&mut self, record: &RecordSpec) {
        if let Some(introduction) = self.take_introduction()
            && let Some(name) = introduction.name.clone()
        {
            let table = Table::named(introduction.oid, name);
            self.settle(table.oid, Relation::streamed(record, &introduction, &table));
        }
    }

    /// Passes over as many more events of a waiting relation as it has, and one, before it asks again.
    pub fn pass_over(&mut self, relation: u32) {
        if let Some(Relation::Waiting { passed, limit, .. }) = self.relations.get_mut(&relation) {
            *limit = passed.saturating_mul(2).saturating_add(1);
        }
    }

    /// Takes the body of a CopyData message, or only a part if it has an `oversize`.
    pub fn feed(
        &mut self,
        (data, oversize): (&[u8], Option<usize>),
        quorum: &mut Quorum,
        (dispatcher, queue): (&mut Dispatcher, &mut impl RecordQueue),
        now: Instant,
    ) -> Result<DecodeOutcome, Problem> {
        if let Some((open, sent)) = self.transaction.as_ref().zip(pgoutput::sent_at(data)) {
            self.reads.observe(data.len(), sent, (open.last.commit, open.last.unix_millis), now);
        }
        match pgoutput::parse(data)? {
            Message::Keepalive { sent, wants_reply } => {
                self.progress.0 = sent;
                if self.transaction.is_none() && !self.is_in_prepared {
                    if self.skipping_to.is_some_and(|source_offset| source_offset.commit < sent) {
                        return Ok(diverged(dispatcher));
                    }
                    self.reads.caught_up();
                    self.pass(sent, dispatcher);
                    if self.skipping_to.is_none() && self.ends_at.is_some_and(|end| end <= sent) {
                        return Ok(DecodeOutcome::Ended);
                    }
                }
                return Ok(if wants_reply { DecodeOutcome::Ping } else { DecodeOutcome::Taken });
            }
            Message::Begin { commit, unix_millis, xid } => {
                let (prefix, mut starts_over) = (self.prefixes.hash, false);
                if let Some(known) = self.skipping_to.take_if(|known| known.commit <= commit) {
                    if (known.commit, known.xid, known.unix_millis) != (commit, xid, unix_millis) {
                        return Ok(diverged(dispatcher));
                    }
                    starts_over = known.prefix != prefix;
                    let index = if starts_over { 0 } else { known.index };
                    dispatcher.skip_to(Position { commit, index });
                    self.sent_lsn = Some(commit);
                }
                // Transactions before the source offset are in Kafka already, whichever connection gives them.
                if self.skipping_to.is_none() {
                    self.pass(commit, dispatcher);
                    if self.ends_at.is_some_and(|end| end <= commit) {
                        return Ok(DecodeOutcome::Ended);
                    }
                }
                let last =
                    SourceOffset { commit, xid, unix_millis, index: 0, prefix, letter: None };
                let may_repeat = starts_over || Some(commit) < self.marks_until;
                self.transaction = Some(Transaction { last, begun: false, may_repeat });
                // The next stream must not take the events up to where this one gets for all that Kafka has.
                if starts_over || !self.prefixes.former(commit).is_empty() {
                    self.unsettle();
                }
            }
            Message::Commit { end } => {
                self.transaction = None;
                self.pass(end, dispatcher);
            }
            Message::BeginPrepare => self.is_in_prepared = true,
            Message::Prepare => self.is_in_prepared = false,
            // It cannot be sent yet, and would not come again with the commit.
            Message::Insert { .. } if self.is_in_prepared => {
                return Err(Slot::two_phase(&self.slot));
            }
            Message::Type { oid, name } => drop(self.types.insert(oid, name.into())),
            Message::Relation { oid, name: (schema, name), columns } => {
                let column = |(name, kind, modifier): (&str, u32, i32)| StreamColumn {
                    name: name.into(),
                    type_name: self
                        .types
                        .get(&kind)
                        .cloned()
                        .unwrap_or_else(|| pgoutput::built_in_type(kind)),
                    modifier,
                };
                let (name, columns) =
                    (TableName::new(schema, name).ok(), columns.into_iter().map(column).collect());
                self.introduction = Some(Introduction { oid, name, columns });
                return Ok(DecodeOutcome::Described);
            }
            Message::Insert { relation, tuple } => {
                let last = self.source().ok_or_else(out_of_turn)?;
                match self.relations.get_mut(&relation).ok_or_else(out_of_turn)? {
                    &mut Relation::Streamed { joined, .. } => {
                        if joined.is_some_and(|joined| last.commit < joined.at) {
                            self.unsettle();
                        }
                        let offer =
                            |decoder: &mut Self, event: Event<'_>, dispatcher: &mut Dispatcher| {
                                decoder.offer_row((relation, last), event, (dispatcher, queue), now)
                            };
                        return self.take((tuple, oversize), quorum, dispatcher, now, offer);
                    }
                    &mut Relation::Waiting { table, passed, limit } if passed >= limit => {
                        return Ok(DecodeOutcome::Waits { relation, table, passed });
                    }
                    Relation::Waiting { passed, .. } => {
                        *passed += 1;
                        self.count_other(false);
                    }
                    &mut Relation::Ignored { is_steady } => self.count_other(is_steady),
                }
            }
            Message::Logical { transactional, prefix, content }
                if self
                    .prefixes
                    .matches(prefix, self.source().map_or(self.received, |it| it.commit)) =>
            {
                if transactional && self.is_in_prepared {
                    return Err(Slot::two_phase(&self.slot));
                } else if transactional {
                    let offer =
                        |decoder: &mut Self, event: Event<'_>, dispatcher: &mut Dispatcher| {
                            event.offer_message(&mut decoder.messages, (dispatcher, queue), now)
                        };
                    return self.take((content, oversize), quorum, dispatcher, now, offer);
                }
                if !std::mem::replace(&mut self.warned.0, true) {
                    tracing::warn!(
                        "messages that are not transactional are ignored; pass true to pg_logical_emit_message"
                    );
                }
            }
            Message::Logical { prefix, .. } if !std::mem::replace(&mut self.warned.1, true) => {
                tracing::warn!(
                    prefix = format!("{:.100}", String::from_utf8_lossy(prefix)),
                    "messages with another prefix than outbox.messagePrefix are ignored"
                );
            }
            _ => {}
        }
        self.progress.1 += 1;
        Ok(DecodeOutcome::Taken)
    }

    /// `source` is its transaction.
    fn offer_row(
        &mut self,
        (relation, source): (u32, SourceOffset),
        mut event: Event<'_>,
        sink: (&mut Dispatcher, &mut impl RecordQueue),
        now: Instant,
    ) -> Result<SendOutcome<Box<DeadLetter>>, Problem> {
        let Some(Relation::Streamed { table, mapper, joined, sent }) =
            self.relations.get_mut(&relation)
        else {
            return Err(out_of_turn().into());
        };
        let mapper = mapper.as_mut().map_err(|problem| {
            self.unfit_table = Some(table.clone());
            problem.clone()
        })?;
        let sent = sent
            .as_ref()
            .filter(|sent| source.commit < sent.end && sent.snapshot.sees_short(source.xid));
        if sent.is_some_and(|sent| mapper.id(event.bytes).is_some_and(|id| sent.ids.contains(&id)))
        {
            return Ok(SendOutcome::Taken);
        }
        if joined.is_some_and(|joined| Some(source.commit) < joined.rows_until) {
            event.origin = Origin::Stream { unix_millis: source.unix_millis, may_repeat: true };
        }
        let offered = mapper.offer(event, sink, now);
        if matches!(offered, Ok(SendOutcome::Bad(_))) {
            self.table_of_bad_row = Some(table.clone());
        }
        if self.has_table_list && event.bytes.len() > KEPT_BYTES {
            mapper.shrink();
        }
        offered
    }

    /// Gives an insert that is no event its place in the transaction.
    fn count_other(&mut self, is_steady: bool) {
        if let Some(open) = self.transaction.as_mut().filter(|_| self.has_table_list) {
            open.last.index += 1;
            if !is_steady {
                self.unsettle();
            }
        }
    }

    /// Notes that another stream may number the rest of this transaction in another way, so none may skip by that.
    fn unsettle(&mut self) {
        if let Some(Transaction { last, .. }) = &mut self.transaction {
            (last.prefix, self.unsteady) = (!self.prefixes.hash, Some(last.commit));
        }
    }

    /// Gives the next event of the transaction to `offer`, unless Kafka has it or the standbys lack it.
    fn take(
        &mut self,
        (bytes, oversize): (&[u8], Option<usize>),
        quorum: &mut Quorum,
        dispatcher: &mut Dispatcher,
        now: Instant,
        offer: impl FnOnce(
            &mut Self,
            Event<'_>,
            &mut Dispatcher,
        ) -> Result<SendOutcome<Box<DeadLetter>>, Problem>,
    ) -> Result<DecodeOutcome, Problem> {
        let &Transaction { last, may_repeat, .. } =
            self.transaction.as_ref().ok_or_else(out_of_turn)?;
        let next = SourceOffset { index: last.index + 1, letter: self.letter, ..last };
        let position = Position { commit: next.commit, index: next.index };
        // After a reconnect, the start of a transaction comes again.
        let offered = if self.skipping_to.is_some() || position <= dispatcher.acknowledged() {
            SendOutcome::Taken
        } else {
            // A failover must not undo a dead letter that Kafka is past.
            let needed = self.letter.map_or(next.commit, |letter| letter.commit.max(next.commit));
            if !quorum.admits(needed, now) {
                dispatcher.deadlines.release();
                return Ok(DecodeOutcome::AwaitsQuorum);
            }
            dispatcher.enter(next);
            let origin = Origin::Stream { unix_millis: next.unix_millis, may_repeat };
            let offered = offer(self, Event { bytes, oversize, origin, position }, dispatcher)?;
            if matches!(offered, SendOutcome::Taken | SendOutcome::Isolated) {
                self.sent_lsn = Some(next.commit);
            }
            offered
        };
        let (last, outcome) = match offered {
            SendOutcome::Later => return Ok(DecodeOutcome::AwaitsKafka),
            SendOutcome::Isolated => (last, DecodeOutcome::AwaitsKafka),
            SendOutcome::Taken => (next, DecodeOutcome::Taken),
            SendOutcome::Bad(letter) => (next, DecodeOutcome::Bad(letter)),
        };
        self.transaction =
            Some(Transaction { last, begun: self.skipping_to.is_none(), may_repeat });
        self.progress.1 += 1;
        Ok(outcome)
    }

    fn pass(&mut self, lsn: Lsn, dispatcher: &mut Dispatcher) {
        self.received = self.received.max(lsn);
        if self.skipping_to.is_none() {
            dispatcher.pass(self.ends_at.map_or(lsn, |end| end.min(lsn)));
        }
    }
}

fn diverged(dispatcher: &mut Dispatcher) -> DecodeOutcome {
    dispatcher.set_source_offset(None);
    DecodeOutcome::Diverged
}

fn out_of_turn() -> Error {
    Error::protocol("an event out of turn")
}

#[cfg(test)]
mod tests;
