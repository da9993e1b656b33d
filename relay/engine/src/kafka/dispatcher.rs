//! Hands records to a producer in order, and works out from its reports what is delivered.
//!
//! A record that Kafka may well refuse goes in isolation, so that a refusal names it and harms no other.
//! After any other refusal nothing more is sent or confirmed. The caller starts again with a new producer, and
//! each record of the refused batch then goes in isolation.
//!
//! Every wait for Kafka ends at [`Dispatcher::stalls_at`]: for an acknowledgement, a commit, the answer to a
//! request, or a record that is held back for any reason.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use outbox_model::{Lsn, SourceOffset};
use outbox_records::Record;

use super::{
    in_flight::{InFlight, MAX_RECORDS, Watermarks},
    receipts::{Receipt, Receipts},
    routes::{Miss, Routes},
    transactions::{Commit, Transactions},
};
use crate::kafka::Position;

/// A producer's queue. The outcome for each sequence number comes back through [`Dispatcher::report`].
pub trait RecordQueue {
    fn send(
        &mut self,
        sequence: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), DeliveryError>;

    /// Batches are no larger than this, unless one record is.
    fn batch_bytes(&self) -> usize;
}

/// Why Kafka did not take a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeliveryError {
    /// `BadEvent` if the fault lies with some record of the batch.
    pub reason: Reason,
    pub text: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum SendOutcome<Why> {
    Taken,
    /// To be offered again after a report or a lookup.
    Later,
    /// Sent, and to be offered again for the outcome.
    Isolated,
    /// A bad event.
    Bad(Why),
}

impl SendOutcome<String> {
    pub fn map<Why>(self, explain: impl FnOnce(String) -> Why) -> SendOutcome<Why> {
        match self {
            Self::Taken => SendOutcome::Taken,
            Self::Later => SendOutcome::Later,
            Self::Isolated => SendOutcome::Isolated,
            Self::Bad(why) => SendOutcome::Bad(explain(why)),
        }
    }
}

struct IsolatedSend {
    position: Position,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Dispatcher {
    in_flight: InFlight,
    receipts: Receipts,
    routes: Routes,
    transactions: Option<Transactions>,
    /// The streamed event that is being offered.
    source: Option<SourceOffset>,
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
    /// The records of a refused batch, each of which goes in isolation.
    failed_batch: BTreeSet<Position>,
    /// The failure added to `failed_batch`, so the next try gets further.
    made_progress: bool,
    isolated: Option<IsolatedSend>,
    /// The producer is of no more use, and nothing that matters went down with it.
    needs_new_producer: bool,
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

    pub fn transactional(source_offset: Option<SourceOffset>) -> Self {
        let mut dispatcher =
            Self { transactions: Some(Transactions::default()), ..Self::default() };
        dispatcher.set_source_offset(source_offset);
        dispatcher
    }

    /// For a stream or a query that begins. Nothing may be outstanding.
    pub fn begin(&mut self) {
        (self.isolated, self.source, self.held_since) = (None, None, None);
    }

    /// Notes that a stream or scan is waiting to begin. Every stall timer that is running starts again.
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
    pub fn enter(&mut self, source: SourceOffset) {
        self.source = Some(source);
    }

    pub fn offer(
        &mut self,
        position: Position,
        record: &Record<'_>,
        queue: &mut impl RecordQueue,
        now: Instant,
    ) -> Result<SendOutcome<String>, Problem> {
        let offer = self.try_send(position, record, queue, now)?;
        self.held_since = match offer {
            SendOutcome::Later => self.held_since.or(Some(now)),
            SendOutcome::Taken | SendOutcome::Isolated | SendOutcome::Bad(_) => None,
        };
        Ok(offer)
    }

    fn try_send(
        &mut self,
        position: Position,
        record: &Record<'_>,
        queue: &mut impl RecordQueue,
        now: Instant,
    ) -> Result<SendOutcome<String>, Problem> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.isolated.is_some() && !self.in_flight.is_empty() {
            return Ok(SendOutcome::Later);
        }
        if let Some(isolated) =
            self.isolated.take().filter(|isolated| isolated.position == position)
        {
            return Ok(isolated.refusal.map_or(SendOutcome::Taken, SendOutcome::Bad));
        }
        if self.needs_new_producer
            || self.transactions.as_ref().is_some_and(Transactions::is_sealed)
        {
            return Ok(SendOutcome::Later);
        }
        let route = match self.routes.pick(record, now) {
            Ok(route) => route,
            Err(Miss::Never(why)) => return Ok(SendOutcome::Bad(why)),
            Err(Miss::Unknown) => {
                self.wanted.get_or_insert_with(|| record.topic.into());
                return Ok(SendOutcome::Later);
            }
        };
        let size = record.size();
        let is_isolated = self.routes.is_unproven(route, size, queue.batch_bytes())
            || self.failed_batch.contains(&position);
        if (is_isolated && !self.is_idle())
            || !self.routes.is_open(route)
            || !self.in_flight.has_room(size)
        {
            return Ok(SendOutcome::Later);
        }
        self.isolated = is_isolated.then_some(IsolatedSend { position, refusal: None });
        if let Some(transactions) = &mut self.transactions {
            transactions.open(record.topic, self.in_flight.watermarks, now);
            transactions.add(self.source);
        }
        let sequence = self.in_flight.next_sequence();
        let committed = self.source.map(|source| source.unix_millis);
        let receipt = Receipt { sequence, bytes: record.bytes(), committed };
        self.in_flight.push(position, route, size, receipt);
        self.routes.sent(route, now);
        self.due_since.get_or_insert(now);
        self.oldest_since.get_or_insert(now);
        if let Err(refusal) = queue.send(sequence, route.partition, record) {
            self.report(sequence, Err(refusal), now);
        }
        self.failure
            .clone()
            .map_or(Ok(if is_isolated { SendOutcome::Isolated } else { SendOutcome::Taken }), Err)
    }

    /// Notes that every event committed before `lsn` has been taken.
    pub fn pass(&mut self, lsn: Lsn) {
        self.in_flight.pass(lsn);
    }

    pub fn report(&mut self, sequence: usize, outcome: Result<(), DeliveryError>, now: Instant) {
        let Some((position, route, size)) = self.in_flight.sent(sequence) else { return };
        let Err(DeliveryError { reason, text }) = outcome else {
            self.routes.acknowledged(route, size, now);
            self.failed_batch.remove(&position);
            let was_oldest = sequence == self.in_flight.first_sequence();
            if let Some(receipt) = self.in_flight.acknowledge(sequence) {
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
            self.isolate(position);
            if let Some(isolated) = &mut self.isolated {
                isolated.refusal =
                    Some(format!("was refused by Kafka for the topic {topic:?}: {text}"));
                self.needs_new_producer = true;
                return self.abandon();
            }
            self.made_progress = true;
        }
        let cause = format!("Kafka refused a batch for the topic {topic:?}: {text}");
        let reason = if reason == Reason::BadEvent { Reason::DeliveryFailed } else { reason };
        self.fail(Problem::new(reason, cause));
    }

    /// Has the record at `position` sent in isolation.
    pub fn isolate(&mut self, position: Position) {
        if self.failed_batch.len() >= MAX_RECORDS {
            self.failed_batch.clear();
        }
        self.failed_batch.insert(position);
    }

    pub fn fail(&mut self, problem: Problem) {
        self.failure.get_or_insert(problem);
    }

    pub fn wanted_topic(&self) -> Option<&str> {
        self.wanted.as_deref()
    }

    /// Takes a topic's number of partitions, or why there can be no such topic.
    pub fn learn(&mut self, topic: &str, partitions: Result<usize, String>, now: Instant) {
        if self.routes.is_full() && self.in_flight.is_empty() {
            self.routes = Routes::default();
        }
        self.routes.learn(topic, partitions, now);
        self.wanted = None;
    }

    pub fn failure(&self) -> Option<&Problem> {
        self.failure.as_ref()
    }

    pub fn made_progress(&self) -> bool {
        self.made_progress
    }

    /// Whether the producer must be replaced, after which the source may simply go on.
    pub fn needs_new_producer(&self) -> bool {
        self.needs_new_producer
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

    /// Forgets all about the last producer, except which events are to go in isolation.
    pub fn start_over(&mut self) {
        self.abandon();
        self.isolated.take_if(|isolated| isolated.refusal.is_none());
        (self.routes, self.wanted, self.asked_since) = (Routes::default(), None, None);
        (self.failure, self.needs_new_producer, self.made_progress) = (None, false, false);
    }

    fn abandon(&mut self) {
        self.in_flight.abandon();
        self.receipts.void();
        if let Some(watermarks) = self.transactions.as_mut().and_then(Transactions::abort) {
            self.in_flight.watermarks = watermarks;
        }
        (self.due_since, self.oldest_since) = (None, None);
    }

    /// For a source whose positions are not those of the last.
    pub fn rewind(&mut self) {
        self.needs_new_producer |= !self.is_idle();
        self.abandon();
        self.in_flight.watermarks = Watermarks::default();
        self.failed_batch.clear();
        self.set_source_offset(None);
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
        self.transactions.as_mut()?.seal(now).filter(|_| self.in_flight.is_empty())
    }

    /// Has the source offset committed again, with no records if none come.
    pub fn refresh_source_offset(&mut self, topic: &str, now: Instant) {
        if let Some(transactions) = &mut self.transactions {
            transactions.open(topic, self.in_flight.watermarks, now);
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
    pub fn source_offset(&self) -> Option<SourceOffset> {
        self.transactions.as_ref()?.source_offset
    }

    pub fn set_source_offset(&mut self, source_offset: Option<SourceOffset>) {
        if let Some(transactions) = &mut self.transactions {
            transactions.set_source_offset(source_offset);
        }
    }

    /// Notes that Kafka had every event up to `position` before this stream began.
    pub fn skip_to(&mut self, position: Position) {
        self.in_flight.watermarks.acknowledged =
            self.in_flight.watermarks.acknowledged.max(position);
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
            && self.transactions.as_ref().and_then(Transactions::watermarks).is_none()
    }

    pub fn delivered(&self) -> Lsn {
        let committed = self.transactions.as_ref().and_then(Transactions::watermarks);
        committed.unwrap_or(self.in_flight.watermarks).delivered
    }

    /// One for each record that has been acknowledged since the last call. They pile up until they are taken.
    pub fn receipts(&mut self) -> impl ExactSizeIterator<Item = Receipt> {
        self.receipts.take_settled()
    }

    /// The commit time of the oldest streamed event that was sent and is not yet delivered.
    pub fn oldest_commit(&self) -> Option<i64> {
        self.receipts.oldest_unsettled().into_iter().chain(self.in_flight.oldest_commit()).min()
    }

    /// No event up to here is to be offered again, unless the producer fails.
    pub fn acknowledged(&self) -> Position {
        self.in_flight.watermarks.acknowledged
    }
}

#[cfg(test)]
mod tests;
