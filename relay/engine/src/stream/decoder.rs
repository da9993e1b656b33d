//! Follows one replication connection's transactions, and offers the outbox's inserts and messages for dispatch.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use outbox_crds::{Pipeline, Problem, TableName, spec::RecordSpec};
use outbox_model::{
    DeadLetter, Fingerprint, History, Lsn, SentLsn, SourceOffset, StreamColumn, Table,
};
use outbox_records::{MessageMapper, Origin};
use outbox_wire::{
    Error,
    pgoutput::{self, Encoding, Message},
};

use crate::{
    kafka::{Dispatcher, Position, RecordQueue, SendOutcome},
    standbys::Quorum,
    stream::{Event, ReadCoalescer, RelationMapper},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DecodeOutcome {
    Taken,
    /// Taken, and the server waits for a status.
    Ping,
    /// Taken. The server describes a table anew after any change to its publication, so the fingerprint
    /// must be compared before more is fed. Otherwise later events would overtake those that were left out.
    /// [`Decoder::describe`] must be called too.
    Described,
    /// Taken. The transaction `xid` writes to an unknown relation. If that has become a child of the table,
    /// this counts as [`DecodeOutcome::Described`].
    Introduced {
        relation: u32,
        xid: u32,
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
}

pub struct Decoder {
    record: RecordSpec,
    /// The backlog of a table that has since been replaced still comes under this name.
    table: Option<TableName>,
    /// The OIDs of the table and its partitions. An adopted publication may carry other tables.
    relations: HashSet<u32>,
    /// The table is not partitioned, so the inserts into a child come under the child's own name.
    may_have_children: bool,
    mappers: HashMap<u32, Result<RelationMapper, Problem>>,
    /// The relation that was just described, and has no mapper yet.
    described: Option<(u32, Vec<StreamColumn>)>,
    /// The names of the types that are not built in.
    types: HashMap<u32, String>,
    /// That of the logical messages that are events.
    prefix: Option<Vec<u8>>,
    messages: MessageMapper,
    /// The log has said that messages are ignored: those that are not transactional, and those of other prefixes.
    warned: (bool, bool),
    transaction: Option<Transaction>,
    /// Kafka has everything up to this, if its transaction proves to be in this stream.
    skipping_to: Option<SourceOffset>,
    /// Where the last dead letter was written.
    letter: Option<SentLsn>,
    timeline: u32,
    ends_at: Option<Lsn>,
    /// The stream has passed this position.
    pub received: Lsn,
    pub reads: ReadCoalescer,
    /// Changes whenever the server gets on, even through WAL that we have had before.
    pub(super) progress: (Lsn, u64),
    /// The last commit of which an event was handed to Kafka.
    sent_lsn: Option<Lsn>,
}

impl Decoder {
    pub fn new(
        record: RecordSpec,
        table: Option<TableName>,
        relations: impl IntoIterator<Item = u32>,
    ) -> Self {
        Self {
            prefix: None,
            messages: MessageMapper::new(&record),
            warned: (false, false),
            record,
            table,
            relations: relations.into_iter().collect(),
            may_have_children: false,
            mappers: HashMap::new(),
            described: None,
            types: HashMap::new(),
            transaction: None,
            skipping_to: None,
            letter: None,
            timeline: 0,
            ends_at: None,
            received: Lsn(0),
            reads: ReadCoalescer::default(),
            progress: (Lsn(0), 0),
            sent_lsn: None,
        }
    }

    pub fn of(pipeline: &Pipeline, fingerprint: &Fingerprint) -> Self {
        let relations =
            fingerprint.table().into_iter().chain(fingerprint.partitions().iter().copied());
        Self {
            prefix: pipeline.message_prefix().map(Into::into),
            ..Self::new(pipeline.spec.record.clone(), pipeline.table.clone(), relations)
        }
    }

    /// Looks out for children by inheritance. Those that it had `earlier` may still have rows in the stream.
    pub fn expect_children(&mut self, earlier: &[u32]) {
        self.may_have_children = true;
        self.relations.extend(earlier);
    }

    /// Takes no transaction that commits at `position` or later.
    pub fn end_at(&mut self, position: Option<Lsn>) {
        self.ends_at = position;
    }

    /// Whether the relation that was just introduced has all of `table`'s columns, as a child must.
    pub fn has_columns_of(&self, table: &Table) -> bool {
        let Some((_, columns)) = &self.described else { return false };
        table.streamed().all(|wanted| columns.iter().any(|column| column.name == wanted.name))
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

    /// Takes what the catalog says of the outbox, after [`DecodeOutcome::Described`].
    pub fn describe(&mut self, table: Option<&Table>) {
        if let Some((oid, columns)) = self.described.take() {
            self.mappers
                .insert(oid, RelationMapper::new(&self.record, &columns, Encoding::Tuple, table));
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
            self.reads.observe(sent, open.last.unix_millis, now);
        }
        match pgoutput::parse(data)? {
            Message::Keepalive { sent, wants_reply } => {
                self.progress.0 = sent;
                if self.transaction.is_none() {
                    if self.skipping_to.is_some_and(|source_offset| source_offset.commit < sent) {
                        return Ok(diverged(dispatcher));
                    }
                    self.reads.caught_up();
                    self.pass(sent, dispatcher);
                }
                return Ok(if wants_reply { DecodeOutcome::Ping } else { DecodeOutcome::Taken });
            }
            Message::Begin { commit, unix_millis, xid } => {
                let prefix =
                    self.prefix.as_ref().map_or(0, |text| murmur2::murmur2(text.as_ref(), 1));
                if let Some(known) = self.skipping_to.take_if(|known| known.commit <= commit) {
                    if (known.commit, known.xid, known.unix_millis) != (commit, xid, unix_millis) {
                        return Ok(diverged(dispatcher));
                    }
                    let index = if known.prefix == prefix { known.index } else { 0 };
                    dispatcher.skip_to(Position { commit, index });
                    self.sent_lsn = Some(commit);
                }
                // Transactions before the source offset are in Kafka already, whichever connection gives them.
                if self.skipping_to.is_none() {
                    dispatcher.pass(commit);
                    if self.ends_at.is_some_and(|end| end <= commit) {
                        return Ok(DecodeOutcome::Ended);
                    }
                }
                let last =
                    SourceOffset { commit, xid, unix_millis, index: 0, prefix, letter: None };
                self.transaction = Some(Transaction { last, begun: false });
            }
            Message::Commit { end } => {
                self.transaction = None;
                self.pass(end, dispatcher);
            }
            Message::Type { oid, name } => drop(self.types.insert(oid, name.into())),
            Message::Relation { oid, name, columns } => {
                let is_named = (self.table.as_ref())
                    .is_some_and(|table| name == (table.schema.as_str(), table.name.as_str()));
                let mut outcome = DecodeOutcome::Described;
                if !is_named && !self.relations.contains(&oid) {
                    self.mappers.remove(&oid);
                    match self.source().filter(|_| self.may_have_children) {
                        Some(SourceOffset { xid, .. }) => {
                            outcome = DecodeOutcome::Introduced { relation: oid, xid }
                        }
                        None => return Ok(DecodeOutcome::Taken),
                    }
                }
                let column = |(name, kind, modifier): (&str, u32, i32)| StreamColumn {
                    name: name.into(),
                    type_name: self
                        .types
                        .get(&kind)
                        .cloned()
                        .unwrap_or_else(|| pgoutput::built_in_type(kind)),
                    modifier,
                };
                self.described = Some((oid, columns.into_iter().map(column).collect()));
                return Ok(outcome);
            }
            Message::Insert { relation, tuple }
                if self.relations.contains(&relation) || self.mappers.contains_key(&relation) =>
            {
                let offer = |decoder: &mut Self, event: Event<'_>, dispatcher: &mut Dispatcher| {
                    let mapper = decoder.mappers.get_mut(&relation).ok_or_else(out_of_turn)?;
                    let mapper = mapper.as_mut().map_err(|problem| problem.clone())?;
                    mapper.offer(event, (dispatcher, queue), now)
                };
                return self.take((tuple, oversize), quorum, dispatcher, now, offer);
            }
            Message::Logical { transactional, prefix, content }
                if self.prefix.as_deref() == Some(prefix) =>
            {
                if transactional {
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
        let last = self.transaction.as_ref().ok_or_else(out_of_turn)?.last;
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
            let origin = Origin::Stream { unix_millis: next.unix_millis };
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
        self.transaction = Some(Transaction { last, begun: self.skipping_to.is_none() });
        self.progress.1 += 1;
        Ok(outcome)
    }

    fn pass(&mut self, lsn: Lsn, dispatcher: &mut Dispatcher) {
        self.received = self.received.max(lsn);
        if self.skipping_to.is_none() {
            dispatcher.pass(lsn);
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
