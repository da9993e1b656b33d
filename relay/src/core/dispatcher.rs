//! Hands records to a producer in order, and works out from its reports what is delivered.
//!
//! A record that Kafka may well refuse goes alone, on trial, so that a refusal names it and harms no other.
//! After any other refusal nothing more is sent or confirmed. The caller starts again with a new producer, and
//! each record of the refused batch is then on trial.
//!
//! Every wait for Kafka ends at [`Dispatcher::stalls_at`]: for an acknowledgement, a commit, the answer to a
//! request, or a record that is held back for any reason.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use outbox_postgres::{Lsn, state::Bookmark};

use super::{
    Record,
    ledger::{Ledger, MAX_RECORDS, Marks, Position},
    receipts::{Receipt, Receipts},
    routes::{Miss, Routes},
    transactions::{Commit, Transactions},
};

/// A producer. It reports on each ticket through [`Dispatcher::report`].
pub trait Sink {
    fn send(&mut self, ticket: usize, partition: usize, record: &Record<'_>)
    -> Result<(), Refusal>;

    /// Batches are no larger than this, unless one record is.
    fn batch_bytes(&self) -> usize;
}

/// Why Kafka did not take a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// `BadEvent` if the fault lies with some record of the batch.
    pub reason: Reason,
    pub text: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Offer<Why> {
    Taken,
    /// To be offered again after a report or a lookup.
    Later,
    /// Sent, and to be offered again for the verdict.
    OnTrial,
    /// A bad event.
    Bad(Why),
}

impl Offer<String> {
    pub fn map<Why>(self, explain: impl FnOnce(String) -> Why) -> Offer<Why> {
        match self {
            Self::Taken => Offer::Taken,
            Self::Later => Offer::Later,
            Self::OnTrial => Offer::OnTrial,
            Self::Bad(why) => Offer::Bad(explain(why)),
        }
    }
}

struct Trial {
    position: Position,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Dispatcher {
    ledger: Ledger,
    receipts: Receipts,
    routes: Routes,
    transactions: Option<Transactions>,
    /// The streamed event that is being offered.
    source: Option<Bookmark>,
    /// The topic that the next record waits to have looked up.
    wanted: Option<String>,
    /// Since when an acknowledgement has been due.
    due_since: Option<Instant>,
    /// Since when the oldest outstanding record has been the oldest.
    oldest_since: Option<Instant>,
    /// Since when the source has waited to send, with no record acknowledged meanwhile.
    held_since: Option<Instant>,
    /// Since when a request other than a commit has been unanswered.
    asked_since: Option<Instant>,
    suspects: BTreeSet<Position>,
    /// The failure gave new suspects, so the next try gets further.
    has_lead: bool,
    trial: Option<Trial>,
    /// The producer is of no more use, and nothing that matters went down with it.
    spoiled: bool,
    failure: Option<Problem>,
    /// How many records Kafka has acknowledged.
    pub count: u64,
}

impl Dispatcher {
    /// When records wait and none is acknowledged for this long, the source is let go of.
    const STALL: Duration = Duration::from_secs(5);

    /// The same for one record, however many of other partitions are acknowledged.
    const STALL_OF_ONE: Duration = Duration::from_secs(15);

    /// The same for a record that is held back, and for a request. Either may take several round trips, such as
    /// to create a topic or to fence a producer.
    const STALL_OF_REQUEST: Duration = Duration::from_secs(15);

    pub fn transactional(bookmark: Option<Bookmark>) -> Self {
        let mut dispatcher =
            Self { transactions: Some(Transactions::default()), ..Self::default() };
        dispatcher.set_bookmark(bookmark);
        dispatcher
    }

    /// For a stream or a query that begins. Nothing may be outstanding.
    pub fn begin(&mut self) {
        (self.trial, self.source, self.held_since) = (None, None, None);
    }

    /// Notes that a source waits until sending can begin, and gives Kafka its full time again for all that is due.
    pub fn hold(&mut self, now: Instant) {
        self.held_since = Some(now);
        for since in [&mut self.due_since, &mut self.oldest_since, &mut self.asked_since] {
            *since = since.and(Some(now));
        }
    }

    /// Notes that the source no longer waits for Kafka.
    pub fn release(&mut self) {
        self.held_since = None;
    }

    /// Notes a request that must be answered before more is sent: a lookup, or the opening of a producer.
    pub fn asked(&mut self, now: Instant) {
        self.asked_since.get_or_insert(now);
    }

    pub fn answered(&mut self) {
        self.asked_since = None;
    }

    /// Names the streamed event that is offered next.
    pub fn enter(&mut self, source: Bookmark) {
        self.source = Some(source);
    }

    pub fn offer(
        &mut self,
        position: Position,
        record: &Record<'_>,
        sink: &mut impl Sink,
        now: Instant,
    ) -> Result<Offer<String>, Problem> {
        let offer = self.try_send(position, record, sink, now)?;
        self.held_since = match offer {
            Offer::Later => self.held_since.or(Some(now)),
            Offer::Taken | Offer::OnTrial | Offer::Bad(_) => None,
        };
        Ok(offer)
    }

    fn try_send(
        &mut self,
        position: Position,
        record: &Record<'_>,
        sink: &mut impl Sink,
        now: Instant,
    ) -> Result<Offer<String>, Problem> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.trial.is_some() && !self.ledger.is_empty() {
            return Ok(Offer::Later);
        }
        if let Some(trial) = self.trial.take().filter(|trial| trial.position == position) {
            return Ok(trial.refusal.map_or(Offer::Taken, Offer::Bad));
        }
        if self.spoiled || self.transactions.as_ref().is_some_and(Transactions::is_sealed) {
            return Ok(Offer::Later);
        }
        let route = match self.routes.pick(record, now) {
            Ok(route) => route,
            Err(Miss::Never(why)) => return Ok(Offer::Bad(why)),
            Err(Miss::Unknown) => {
                self.wanted.get_or_insert_with(|| record.topic.into());
                return Ok(Offer::Later);
            }
        };
        let size = record.size();
        let on_trial = self.routes.is_unproven(route, size, sink.batch_bytes())
            || self.suspects.contains(&position);
        if (on_trial && !self.is_idle())
            || !self.routes.is_open(route)
            || !self.ledger.has_room(size)
        {
            return Ok(Offer::Later);
        }
        self.trial = on_trial.then_some(Trial { position, refusal: None });
        if let Some(transactions) = &mut self.transactions {
            transactions.open(record.topic, self.ledger.marks, now);
            transactions.add(self.source);
        }
        let ticket = self.ledger.next_ticket();
        let committed = self.source.map(|source| source.unix_millis);
        let receipt = Receipt { ticket, bytes: record.bytes(), committed };
        self.ledger.push(position, route, size, receipt);
        self.routes.sent(route, now);
        self.due_since.get_or_insert(now);
        self.oldest_since.get_or_insert(now);
        if let Err(refusal) = sink.send(ticket, route.partition, record) {
            self.report(ticket, Err(refusal), now);
        }
        self.failure.clone().map_or(Ok(if on_trial { Offer::OnTrial } else { Offer::Taken }), Err)
    }

    /// Notes that every event committed before `lsn` has been taken.
    pub fn pass(&mut self, lsn: Lsn) {
        self.ledger.pass(lsn);
    }

    pub fn report(&mut self, ticket: usize, outcome: Result<(), Refusal>, now: Instant) {
        let Some((position, route, size)) = self.ledger.sent(ticket) else { return };
        let Err(Refusal { reason, text }) = outcome else {
            self.routes.acknowledged(route, size, now);
            self.suspects.remove(&position);
            let was_oldest = ticket == self.ledger.first_ticket();
            if let Some(receipt) = self.ledger.acknowledge(ticket) {
                self.receipts.add(receipt);
            }
            if self.transactions.is_none() {
                self.receipts.settle();
            }
            self.due_since = (!self.is_idle()).then_some(now);
            self.held_since = self.held_since.and(Some(now));
            if was_oldest {
                self.oldest_since = self.due_since;
            }
            self.count += u64::from(self.transactions.is_none());
            return;
        };
        let topic = self.routes.topic(route).to_owned();
        if reason == Reason::BadEvent {
            self.suspect(position);
            if let Some(trial) = &mut self.trial {
                trial.refusal =
                    Some(format!("was refused by Kafka for the topic {topic:?}: {text}"));
                self.spoiled = true;
                return self.abandon();
            }
            self.has_lead = true;
        }
        let cause = format!("Kafka refused a batch for the topic {topic:?}: {text}");
        let reason = if reason == Reason::BadEvent { Reason::DeliveryFailed } else { reason };
        self.fail(Problem::new(reason, cause));
    }

    /// Has the record at `position` sent on trial.
    pub fn suspect(&mut self, position: Position) {
        if self.suspects.len() >= MAX_RECORDS {
            self.suspects.clear();
        }
        self.suspects.insert(position);
    }

    pub fn fail(&mut self, problem: Problem) {
        self.failure.get_or_insert(problem);
    }

    pub fn wanted_topic(&self) -> Option<&str> {
        self.wanted.as_deref()
    }

    /// Takes a topic's number of partitions, or why there can be no such topic.
    pub fn learn(&mut self, topic: &str, partitions: Result<usize, String>, now: Instant) {
        if self.routes.is_full() && self.ledger.is_empty() {
            self.routes = Routes::default();
        }
        self.routes.learn(topic, partitions, now);
        self.wanted = None;
    }

    pub fn failure(&self) -> Option<&Problem> {
        self.failure.as_ref()
    }

    pub fn has_lead(&self) -> bool {
        self.has_lead
    }

    /// Whether the producer must be replaced, after which the source may simply go on.
    pub fn is_spoiled(&self) -> bool {
        self.spoiled
    }

    /// When Kafka will count as stalled, if nothing moves until then. `None` if nothing waits for it.
    pub fn stalls_at(&self) -> Option<Instant> {
        let waits = [
            (self.due_since, Self::STALL),
            (self.oldest_since, Self::STALL_OF_ONE),
            (self.held_since, Self::STALL_OF_REQUEST),
            (self.asked_since, Self::STALL_OF_REQUEST),
        ];
        waits.into_iter().filter_map(|(since, limit)| Some(since? + limit)).min()
    }

    /// What waits, for the message of a stall.
    pub fn stall_cause(&self) -> String {
        match &self.wanted {
            _ if !self.is_idle() => "records wait to be acknowledged".into(),
            Some(topic) => format!("an event waits until Kafka is ready for the topic {topic:?}"),
            None => "a request to Kafka waits for its answer".into(),
        }
    }

    /// Forgets all about the last producer, except which events are suspects.
    pub fn start_over(&mut self) {
        self.abandon();
        self.trial.take_if(|trial| trial.refusal.is_none());
        (self.routes, self.wanted, self.asked_since) = (Routes::default(), None, None);
        (self.failure, self.spoiled, self.has_lead) = (None, false, false);
    }

    fn abandon(&mut self) {
        self.ledger.abandon();
        self.receipts.void();
        if let Some(marks) = self.transactions.as_mut().and_then(Transactions::abort) {
            self.ledger.marks = marks;
        }
        (self.due_since, self.oldest_since) = (None, None);
    }

    /// For a source whose positions are not those of the last.
    pub fn rewind(&mut self) {
        self.spoiled |= !self.is_idle();
        self.abandon();
        self.ledger.marks = Marks::default();
        self.suspects.clear();
        self.set_bookmark(None);
    }

    /// When [`Dispatcher::due_commit`] is to be asked next, unless a report comes first.
    pub fn commits_at(&self) -> Option<Instant> {
        self.transactions.as_ref()?.seals_at()
    }

    /// Once it gives something, nothing is sent until [`Dispatcher::committed`].
    pub fn due_commit(&mut self, now: Instant) -> Option<Commit> {
        if self.transactions.as_ref()?.has_expired(now) {
            // librdkafka may wait for good to add records to it.
            self.fail(Problem::new(Reason::KafkaUnreachable, "a transaction has timed out"));
            return None;
        }
        self.transactions.as_mut()?.seal(now).filter(|_| self.ledger.is_empty())
    }

    /// Has the bookmark committed again, with no records if none come.
    pub fn refresh_bookmark(&mut self, topic: &str, now: Instant) {
        if let Some(transactions) = &mut self.transactions {
            transactions.open(topic, self.ledger.marks, now);
            self.due_since.get_or_insert(now);
            self.oldest_since.get_or_insert(now);
        }
    }

    pub fn committed(&mut self) {
        self.count += self.transactions.as_mut().map_or(0, Transactions::commit);
        self.receipts.settle();
        (self.due_since, self.oldest_since) = (None, None);
    }

    /// The last event of a committed Kafka transaction.
    pub fn bookmark(&self) -> Option<Bookmark> {
        self.transactions.as_ref()?.bookmark
    }

    pub fn set_bookmark(&mut self, bookmark: Option<Bookmark>) {
        if let Some(transactions) = &mut self.transactions {
            transactions.set_bookmark(bookmark);
        }
    }

    /// Notes that Kafka had every event up to `position` before this stream began.
    pub fn skip_to(&mut self, position: Position) {
        self.ledger.marks.acknowledged = self.ledger.marks.acknowledged.max(position);
    }

    pub fn is_idle(&self) -> bool {
        self.ledger.is_empty() && self.transactions.as_ref().and_then(Transactions::marks).is_none()
    }

    pub fn delivered(&self) -> Lsn {
        let committed = self.transactions.as_ref().and_then(Transactions::marks);
        committed.unwrap_or(self.ledger.marks).delivered
    }

    /// One for each record that has been acknowledged since the last call. They pile up until they are taken.
    pub fn receipts(&mut self) -> impl ExactSizeIterator<Item = Receipt> {
        self.receipts.take_settled()
    }

    /// The commit time of the oldest streamed event that was sent and is not yet delivered.
    pub fn oldest_commit(&self) -> Option<i64> {
        self.receipts.oldest_unsettled().into_iter().chain(self.ledger.oldest_commit()).min()
    }

    /// No event up to here is to be offered again, unless the producer fails.
    pub fn acknowledged(&self) -> Position {
        self.ledger.marks.acknowledged
    }
}

#[cfg(test)]
mod tests;
