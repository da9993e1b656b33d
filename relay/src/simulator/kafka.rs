//! The brokers, and librdkafka's idempotent producers with the gapless guarantee.

use std::{collections::BTreeMap, time::Instant};

use outbox_crds::Reason;
use outbox_postgres::state::Bookmark;

use super::{run::Run, setup::Setup};
use crate::core::{Refusal, TRANSACTION_TIMEOUT};

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub event: usize,
    pub ticket: usize,
    pub partition: usize,
    pub is_poison: bool,
    /// The audit's era when its stream began, or `None` if it was read from the table.
    pub era: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Fences every earlier producer.
    Open,
    Commit(Stored),
}

/// The group's offset, and the bookmark in its metadata.
pub type Stored = (u64, Option<Bookmark>);

#[derive(Default)]
pub struct Producer {
    queue: Vec<Sent>,
    /// The partitions where the broker knows its sequence.
    known: Vec<usize>,
    /// The partitions where nothing more of it is written.
    closed: Vec<usize>,
    has_failed: bool,
    is_dropped: bool,
    epoch: Option<u32>,
    /// On their way to the relay.
    reports: Vec<(usize, Result<(), Refusal>)>,
    pub request: Option<Request>,
    /// What the group holds after the request, or that it failed.
    pub answer: Option<Result<Option<Stored>, ()>>,
}

impl Producer {
    pub fn send(&mut self, sent: Sent) -> Result<(), Refusal> {
        if self.has_failed {
            return Err(refusal(Reason::DeliveryFailed));
        }
        self.queue.push(sent);
        Ok(())
    }
}

fn refusal(reason: Reason) -> Refusal {
    Refusal { reason, text: "refused".into() }
}

pub struct Kafka<'a> {
    run: &'a Run,
    setup: Setup,
    producers: BTreeMap<usize, Producer>,
    made: usize,
    epoch: u32,
    /// The open transaction's records, and since when it has had any.
    uncommitted: Option<(Instant, Vec<Sent>)>,
    stored: Option<Stored>,
    /// What a consumer with `read_committed` would get next.
    pub readable: Vec<Sent>,
    pub down_until: Instant,
    /// Until then, the answer to a lookup leaves out the topic that it asks for.
    pub omits_topics_until: Instant,
    /// Each of these happens once, at the next chance.
    pub refuses: Option<Reason>,
    pub loses_report: bool,
    pub loses_answer: bool,
    /// A lookup, or the opening of a producer, never returns.
    pub loses_request: bool,
}

impl<'a> Kafka<'a> {
    pub fn new(run: &'a Run, setup: Setup) -> Self {
        Self {
            run,
            setup,
            producers: BTreeMap::new(),
            made: 0,
            epoch: 0,
            uncommitted: None,
            stored: None,
            readable: Vec::new(),
            down_until: run.now(),
            omits_topics_until: run.now(),
            refuses: None,
            loses_report: false,
            loses_answer: false,
            loses_request: false,
        }
    }

    pub fn is_up(&self) -> bool {
        self.run.now() >= self.down_until
    }

    pub fn omits_topics(&self) -> bool {
        let omits = self.run.now() < self.omits_topics_until;
        if omits {
            self.run.see("a lookup's answer lacks the topic");
        }
        omits
    }

    pub fn loses_this_request(&mut self) -> bool {
        if self.loses_request {
            self.run.see("a request never returns");
        }
        std::mem::take(&mut self.loses_request)
    }

    pub fn connect(&mut self) -> usize {
        self.made += 1;
        self.producers.insert(self.made, Producer::default());
        self.made
    }

    /// What it had put on the network may still arrive.
    pub fn disconnect(&mut self, id: usize) {
        let (run, producer) = (self.run, self.producer(id));
        producer.is_dropped = true;
        producer.queue.truncate(run.below(producer.queue.len() + 1));
        producer.request.take_if(|_| run.one_in(2));
    }

    pub fn producer(&mut self, id: usize) -> &mut Producer {
        self.producers.get_mut(&id).expect("it is connected")
    }

    /// Some of the producer's reports, in any order.
    pub fn reports(&mut self, id: usize) -> Vec<(usize, Result<(), Refusal>)> {
        let (run, reports) = (self.run, &mut self.producer(id).reports);
        let mut given = Vec::new();
        while !reports.is_empty() && !run.one_in(4) {
            let report = reports.remove(run.below(reports.len()));
            if reports.iter().any(|(earlier, _)| *earlier < report.0) {
                run.see("a report overtakes another");
            }
            given.push(report);
        }
        given
    }

    pub fn step(&mut self) {
        if self
            .uncommitted
            .take_if(|(since, _)| self.run.now() - *since > TRANSACTION_TIMEOUT)
            .is_some()
        {
            self.epoch += 1;
        }
        if !self.is_up() || !self.run.one_in(self.setup.kafka_pace) {
            return;
        }
        let mut producers = std::mem::take(&mut self.producers);
        producers.retain(|_, producer| {
            // A dead relay's requests may be long on their way.
            if !producer.is_dropped || self.run.one_in(8) {
                while !producer.queue.is_empty() && !self.run.one_in(5) {
                    self.take_batch(producer);
                }
                producer
                    .request
                    .take()
                    .into_iter()
                    .for_each(|request| self.serve(producer, request));
            }
            !producer.is_dropped || !producer.queue.is_empty() || producer.request.is_some()
        });
        self.producers = producers;
    }

    fn is_fenced(&self, producer: &Producer) -> bool {
        let is_fenced = self.setup.exactly_once && producer.epoch != Some(self.epoch);
        if is_fenced {
            self.run.see("a fenced producer goes on");
        }
        is_fenced
    }

    /// The oldest records of any one partition.
    fn take_batch(&mut self, producer: &mut Producer) {
        let partition = self.run.pick(&producer.queue).partition;
        let batch = producer.queue.extract_if(.., |sent| sent.partition == partition);
        let batch = Vec::from_iter(batch.take(self.run.pick(&[1, 2, 8])));
        // After a failure the queue is purged, but what was in flight is not called back.
        if producer.has_failed && self.run.one_in(2) {
            producer.closed.push(partition);
        }
        let refused = if producer.closed.contains(&partition) || self.is_fenced(producer) {
            producer.closed.push(partition);
            Some(Reason::DeliveryFailed)
        } else if let Some(reason) = self.objection(&batch) {
            // A broker that does not know the producer takes any sequence, and so those behind this batch.
            if producer.known.contains(&partition) {
                self.run.see("a later batch is refused");
                producer.closed.push(partition);
            } else {
                self.run.see("a first batch is refused");
            }
            Some(reason)
        } else {
            producer.known.push(partition);
            match self.setup.exactly_once {
                true => {
                    self.uncommitted.get_or_insert((self.run.now(), Vec::new())).1.extend(&batch)
                }
                false => self.readable.extend(&batch),
            }
            producer.has_failed.then_some(Reason::DeliveryFailed).filter(|_| self.run.one_in(2))
        };
        producer.has_failed |= refused.is_some();
        for Sent { event, ticket, .. } in batch {
            self.run.log(format_args!("kafka: event {event} meets the refusal {refused:?}"));
            if std::mem::take(&mut self.loses_report) {
                self.run.see("a report is lost");
            } else {
                producer.reports.push((ticket, refused.map(refusal).map_or(Ok(()), Err)));
            }
        }
    }

    /// A batch can be too large where none of its records is.
    fn objection(&mut self, batch: &[Sent]) -> Option<Reason> {
        if batch.iter().any(|sent| sent.is_poison) {
            return Some(Reason::BadEvent);
        }
        self.refuses.take_if(|reason| *reason != Reason::BadEvent || batch.len() > 1)
    }

    fn serve(&mut self, producer: &mut Producer, request: Request) {
        let outcome = match request {
            Request::Open => {
                (self.epoch, self.uncommitted) = (self.epoch + 1, None);
                producer.epoch = Some(self.epoch);
                Ok(self.stored)
            }
            Request::Commit(_) if producer.has_failed || self.is_fenced(producer) => Err(()),
            Request::Commit(stored) => {
                self.readable
                    .extend(self.uncommitted.take().into_iter().flat_map(|(_, sent)| sent));
                self.stored = Some(stored);
                Ok(self.stored)
            }
        };
        self.run.log(format_args!("kafka: {request:?} succeeds: {}", outcome.is_ok()));
        if matches!(request, Request::Commit(_)) && std::mem::take(&mut self.loses_answer) {
            self.run.see("a commit gets no answer");
        } else if matches!(request, Request::Commit(_)) || !self.loses_this_request() {
            producer.answer = Some(outcome);
        }
    }
}
