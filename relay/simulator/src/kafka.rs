//! The brokers, and librdkafka's idempotent producers with the gapless guarantee.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Instant,
};

use outbox_crds::Reason;
use outbox_engine::{
    kafka::{DeliveryError, Objection, TRANSACTION_TIMEOUT},
    ports::StoredOffset,
};
use outbox_model::SourceOffset;

use super::{run::Run, setup::Setup};

/// Where the relay had a record from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// With the audit's era when the stream began.
    Stream(u32),
    /// With the audit's era when the page was read.
    Scan(u32),
    Replay,
    DeadLetter,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub event: usize,
    pub sequence: usize,
    pub partition: usize,
    pub is_poison: bool,
    pub is_too_large: bool,
    pub source: Source,
    /// It says that it may be a repeat.
    pub is_marked: bool,
}

#[derive(Clone, Debug)]
pub enum Request {
    /// Fences every earlier producer.
    Init,
    Commit(Vec<StoredOffset>),
}

#[derive(Default)]
pub struct Producer {
    queue: Vec<Sent>,
    /// The partitions where the broker knows its sequence.
    known: Vec<usize>,
    /// The partitions where nothing more of it is written.
    closed: Vec<usize>,
    is_transactional: bool,
    gives_up: bool,
    has_failed: bool,
    pub met_size_limit: bool,
    is_dropped: bool,
    epoch: Option<u32>,
    /// On their way to the relay.
    pub reports: Vec<(usize, Result<(), DeliveryError>)>,
    pub request: Option<Request>,
    /// Whether the request has succeeded.
    pub answer: Option<bool>,
}

impl Producer {
    pub fn send(&mut self, sent: Sent) -> Result<(), DeliveryError> {
        if self.has_failed {
            return Err(refusal(Reason::DeliveryFailed));
        }
        let is_alone = self.queue.is_empty() && self.reports.is_empty();
        assert!(
            is_alone || !self.gives_up || self.is_transactional,
            "out of order: a producer that gives up may leave a hole"
        );
        self.queue.push(sent);
        Ok(())
    }
}

pub struct Kafka {
    run: Rc<Run>,
    setup: Setup,
    producers: BTreeMap<usize, Producer>,
    made: usize,
    epoch: u32,
    /// The open transaction's records, and since when it has had any.
    uncommitted: Option<(Instant, Vec<Sent>)>,
    /// The group's, by topic.
    pub offsets: BTreeMap<String, StoredOffset>,
    /// The events that a replay has written.
    pub replayed: BTreeSet<usize>,
    /// Someone has raised the limit that made some events bad.
    pub accepts_poison: bool,
    /// Until then, a producer gets one batch through now and then.
    pub throttled_until: Instant,
    /// What a consumer with `read_committed` would get next.
    pub readable: Vec<Sent>,
    pub down_until: Instant,
    /// Until then, the topic `a` has too few replicas in sync.
    pub under_replicated_until: Instant,
    /// Until then, a transaction that has written to it cannot end.
    pub transaction_stuck_until: Instant,
    /// Until then, answers leave out all topics.
    pub omits_topics_until: Instant,
    /// Each of these happens once, at the next chance.
    pub refuses: Option<Reason>,
    pub loses_report: bool,
    pub loses_answer: bool,
    /// A lookup, or the opening of a producer, never returns.
    pub loses_request: bool,
}

impl Kafka {
    pub fn new(run: Rc<Run>, setup: Setup) -> Self {
        Self {
            setup,
            producers: BTreeMap::new(),
            made: 0,
            epoch: 0,
            uncommitted: None,
            offsets: BTreeMap::new(),
            replayed: BTreeSet::new(),
            accepts_poison: false,
            throttled_until: run.now(),
            readable: Vec::new(),
            down_until: run.now(),
            under_replicated_until: run.now(),
            transaction_stuck_until: run.now(),
            omits_topics_until: run.now(),
            refuses: None,
            loses_report: false,
            loses_answer: false,
            loses_request: false,
            run,
        }
    }

    pub fn is_up(&self) -> bool {
        self.run.now() >= self.down_until
    }

    pub fn omits_topics(&self) -> bool {
        self.run.now() < self.omits_topics_until
    }

    pub fn loses_this_request(&mut self) -> bool {
        if self.loses_request {
            self.run.cover("a request never returns");
        }
        std::mem::take(&mut self.loses_request)
    }

    pub fn source_offset(&self) -> Option<SourceOffset> {
        self.offsets.values().max_by_key(|stored| stored.offset)?.source_offset
    }

    pub fn connect(&mut self, is_transactional: bool, gives_up: bool) -> usize {
        self.made += 1;
        self.producers
            .insert(self.made, Producer { is_transactional, gives_up, ..Producer::default() });
        self.made
    }

    /// What it had put on the network may still arrive.
    pub fn disconnect(&mut self, id: usize) {
        let (run, producer) = (self.run.clone(), self.producer(id));
        producer.is_dropped = true;
        producer.queue.truncate(run.below(producer.queue.len() + 1));
        producer.request.take_if(|_| run.one_in(2));
    }

    pub fn producer(&mut self, id: usize) -> &mut Producer {
        self.producers.get_mut(&id).expect("it is connected")
    }

    /// Some of the producer's reports, in any order.
    pub fn reports(&mut self, id: usize) -> Vec<(usize, Result<(), DeliveryError>)> {
        let (run, reports) = (self.run.clone(), &mut self.producer(id).reports);
        let mut given = Vec::new();
        while !reports.is_empty() && !run.one_in(4) {
            let report = reports.remove(run.below(reports.len()));
            if reports.iter().any(|(earlier, _)| *earlier < report.0) {
                run.cover("a report overtakes another");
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
        let is_throttled = self.run.now() < self.throttled_until;
        if !self.is_up() || !self.run.one_in(if is_throttled { 8 } else { self.setup.kafka_pace }) {
            return;
        }
        let mut producers = std::mem::take(&mut self.producers);
        producers.retain(|_, producer| {
            // A dead relay's requests may be long on their way.
            if !producer.is_dropped || self.run.one_in(8) {
                while !producer.queue.is_empty() && !self.run.one_in(5) {
                    self.take_batch(producer);
                    if is_throttled {
                        break;
                    }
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
        let is_fenced = producer.is_transactional && producer.epoch != Some(self.epoch);
        if is_fenced {
            self.run.cover("a fenced producer goes on");
        }
        is_fenced
    }

    /// The oldest records of any one partition.
    fn take_batch(&mut self, producer: &mut Producer) {
        let partition = self.run.pick(&producer.queue).partition;
        let is_unavailable = partition % 2 == 1 && self.run.now() < self.under_replicated_until;
        if is_unavailable && !(producer.gives_up || producer.has_failed) {
            return;
        }
        let batch = producer.queue.extract_if(.., |sent| sent.partition == partition);
        let batch = Vec::from_iter(batch.take(self.run.pick(&[1, 2, 8])));
        // After a failure the queue is purged, but what was in flight is not called back.
        if producer.has_failed && self.run.one_in(2) {
            producer.closed.push(partition);
        }
        let refused = if producer.closed.contains(&partition) || self.is_fenced(producer) {
            producer.closed.push(partition);
            Some(Reason::DeliveryFailed)
        } else if is_unavailable {
            self.run.cover("a topic is found unavailable");
            if producer.is_transactional {
                self.transaction_stuck_until = self.under_replicated_until;
            }
            producer.closed.push(partition);
            Some(Reason::TopicUnavailable)
        } else if let Some(reason) = self.objection(&batch) {
            // A broker that does not know the producer takes any sequence, and so those behind this batch.
            if producer.known.contains(&partition) {
                self.run.cover("a later batch is refused");
                producer.closed.push(partition);
            } else {
                self.run.cover("a first batch is refused");
            }
            producer.met_size_limit |= reason == Reason::BadEvent && batch.len() > 1;
            Some(reason)
        } else {
            producer.known.push(partition);
            self.replayed.extend(
                batch.iter().filter(|sent| sent.source == Source::Replay).map(|sent| sent.event),
            );
            match producer.is_transactional {
                true => {
                    self.uncommitted.get_or_insert((self.run.now(), Vec::new())).1.extend(&batch)
                }
                false => self.readable.extend(&batch),
            }
            producer.has_failed.then_some(Reason::DeliveryFailed).filter(|_| self.run.one_in(2))
        };
        producer.has_failed |= refused.is_some();
        let is_too_large = batch.iter().any(|sent| sent.is_too_large);
        let error = refused.map(|reason| match reason {
            Reason::BadEvent => {
                let objection = Some(if is_too_large { Objection::Size } else { Objection::Other });
                DeliveryError { is_hang_up: false, objection, ..refusal(Reason::DeliveryFailed) }
            }
            _ => refusal(reason),
        });
        for Sent { event, sequence, .. } in batch {
            self.run.log(format_args!("kafka: event {event} meets the refusal {refused:?}"));
            if std::mem::take(&mut self.loses_report) {
                self.run.cover("a report is lost");
            } else {
                producer.reports.push((sequence, error.clone().map_or(Ok(()), Err)));
            }
        }
    }

    /// A batch can be too large where none of its records is.
    fn objection(&mut self, batch: &[Sent]) -> Option<Reason> {
        if batch.iter().any(|sent| sent.is_poison || sent.is_too_large) && !self.accepts_poison {
            return Some(Reason::BadEvent);
        }
        self.refuses.take_if(|reason| *reason != Reason::BadEvent || batch.len() > 1)
    }

    fn serve(&mut self, producer: &mut Producer, request: Request) {
        let is_commit = matches!(request, Request::Commit(_));
        let succeeds = match is_commit {
            true => !(producer.has_failed || self.is_fenced(producer)),
            false => self.run.now() >= self.transaction_stuck_until,
        };
        self.run.log(format_args!("kafka: {request:?} succeeds: {succeeds}"));
        match request {
            Request::Init => {
                (self.epoch, self.uncommitted) = (self.epoch + 1, None);
                producer.epoch = succeeds.then_some(self.epoch);
            }
            Request::Commit(offsets) if succeeds => {
                self.readable
                    .extend(self.uncommitted.take().into_iter().flat_map(|(_, sent)| sent));
                self.offsets
                    .extend(offsets.into_iter().map(|stored| (stored.topic.clone(), stored)));
            }
            Request::Commit(_) => {}
        }
        if is_commit && std::mem::take(&mut self.loses_answer) {
            self.run.cover("a commit gets no answer");
        } else if is_commit || !self.loses_this_request() {
            producer.answer = Some(succeeds);
        }
    }
}

fn refusal(reason: Reason) -> DeliveryError {
    DeliveryError { is_hang_up: false, objection: None, reason, text: "refused".into() }
}
