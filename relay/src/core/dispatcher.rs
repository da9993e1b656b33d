//! Hands records to a producer in order, and works out from its reports what is delivered.
//!
//! After a refusal nothing more is sent or confirmed. The caller starts again with a new producer, and what
//! was outstanding then goes singly, to find the event at fault.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason};
use outbox_postgres::Lsn;

use super::{
    Record,
    ledger::{Ledger, Position},
    record::name_event,
    routes::Routes,
};

/// A producer. It reports on each ticket through [`Dispatcher::report`].
pub trait Sink {
    fn send(&mut self, ticket: usize, partition: usize, record: &Record<'_>)
    -> Result<(), Refusal>;
}

/// Why Kafka did not take a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// `BadEvent` if the fault lies with some record of the batch.
    pub reason: Reason,
    pub text: String,
}

#[derive(Default)]
pub struct Dispatcher {
    ledger: Ledger,
    routes: Routes,
    /// The topic that the next record waits to have looked up.
    wanted: Option<String>,
    /// Since when an acknowledgement has been due.
    due_since: Option<Instant>,
    /// Since when the oldest outstanding record has been the oldest.
    oldest_since: Option<Instant>,
    suspects: Option<(Position, Position)>,
    /// Names the outstanding record, if it went singly.
    alone: Option<String>,
    failure: Option<Problem>,
    /// How many records Kafka has acknowledged.
    pub count: u64,
}

impl Dispatcher {
    /// When records wait and none is acknowledged for this long, the source is let go of.
    pub const STALL: Duration = Duration::from_secs(5);

    /// The same for one record, however many of other partitions are acknowledged.
    const STALL_OF_ONE: Duration = Duration::from_secs(15);

    /// Gives false if the record must be offered again after a report or a lookup.
    pub fn offer(
        &mut self,
        position: Position,
        record: &Record<'_>,
        sink: &mut impl Sink,
        now: Instant,
    ) -> Result<bool, Problem> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let Some(route) = self.routes.pick(record.topic, record.key, now) else {
            self.wanted.get_or_insert_with(|| record.topic.into());
            return Ok(false);
        };
        let route = match record.partition {
            None => route,
            Some(partition) => self.routes.place(route, partition).map_err(|why| {
                Problem::new(Reason::BadEvent, format!("{} {why}", name_event(record.id)))
            })?,
        };
        let singly = self.suspects.is_some_and(|(first, last)| (first..=last).contains(&position));
        let must_wait = (singly || self.alone.is_some()) && !self.ledger.is_empty();
        if must_wait || !self.routes.is_open(route) || !self.ledger.has_room(record.size()) {
            return Ok(false);
        }
        self.alone = singly.then(|| name_event(record.id));
        let ticket = self.ledger.next_ticket();
        self.ledger.push(position, route, record.size());
        self.routes.sent(route, record.key.is_some(), now);
        self.due_since.get_or_insert(now);
        self.oldest_since.get_or_insert(now);
        if let Err(refusal) = sink.send(ticket, route.partition, record) {
            self.report(ticket, Err(refusal), now);
        }
        self.failure.clone().map_or(Ok(true), Err)
    }

    /// Notes that every event committed before `lsn` has been taken.
    pub fn pass(&mut self, lsn: Lsn) {
        self.ledger.pass(lsn);
    }

    pub fn report(&mut self, ticket: usize, outcome: Result<(), Refusal>, now: Instant) {
        let Some(route) = self.ledger.route(ticket) else { return };
        let Err(Refusal { reason, text }) = outcome else {
            self.routes.acknowledged(route, now);
            let was_oldest = ticket == self.ledger.first_ticket();
            self.ledger.acknowledge(ticket);
            self.due_since = (!self.ledger.is_empty()).then_some(now);
            if was_oldest {
                self.oldest_since = self.due_since;
            }
            self.count += 1;
            return;
        };
        let topic = self.routes.topic(route);
        let (reason, what) = match (reason, &self.alone) {
            (Reason::BadEvent, None) => (Reason::DeliveryFailed, "a batch"),
            (reason, alone) => (reason, alone.as_deref().unwrap_or("a batch")),
        };
        let cause = format!("Kafka refused {what} for the topic {topic:?}: {text}");
        self.failure.get_or_insert(Problem::new(reason, cause));
    }

    pub fn wanted_topic(&self) -> Option<&str> {
        self.wanted.as_deref()
    }

    pub fn learn(&mut self, topic: &str, partitions: usize, now: Instant) {
        if self.routes.is_full() && self.ledger.is_empty() {
            self.routes = Routes::default();
        }
        self.routes.learn(topic, partitions, now);
        self.wanted = None;
    }

    pub fn failure(&self) -> Option<&Problem> {
        self.failure.as_ref()
    }

    /// When Kafka will count as stalled, if it acknowledges nothing until then.
    pub fn stalls_at(&self) -> Option<Instant> {
        Some((self.due_since? + Self::STALL).min(self.oldest_since? + Self::STALL_OF_ONE))
    }

    /// Forgets all about the last producer, except which events to send singly.
    pub fn start_over(&mut self) {
        let outstanding = self.ledger.abandon();
        // One that went singly leaves those behind it still in doubt.
        let last = self.suspects.filter(|_| self.alone.is_some()).map(|(_, last)| last);
        *self = Self {
            suspects: outstanding
                .map(|(first, end)| (first, last.unwrap_or(end)))
                .or(self.suspects),
            ledger: std::mem::take(&mut self.ledger),
            count: self.count,
            ..Self::default()
        };
    }

    /// For a source whose positions are not those of the last. Nothing may be outstanding.
    pub fn rewind(&mut self) {
        self.ledger.delivered = Lsn(0);
        self.ledger.acknowledged = Position::default();
    }

    pub fn is_idle(&self) -> bool {
        self.ledger.is_empty()
    }

    pub fn delivered(&self) -> Lsn {
        self.ledger.delivered
    }

    pub fn acknowledged(&self) -> Position {
        self.ledger.acknowledged
    }
}
