//! A producer, and the dispatcher that it reports to.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, Secrets};
use outbox_model::{DeadLetter, SourceOffset};

use super::{
    Dispatcher, RecordQueue, SendOutcome,
    transaction_manager::{Outcome, TransactionManager},
};
use crate::{
    ports::{
        Broker, Clock, Environment, Producer, ProducerOf, ProducerSettings, Request, TopicMetadata,
    },
    stats::SharedStats,
};

/// With nothing to send, Kafka is asked this often whether it is there, so that `Ready` stays true to fact.
const PROBE: Duration = Duration::from_secs(10);

/// A producer that gets no answer for this long is replaced. A broker that has just started may list no brokers,
/// not even itself. librdkafka then forgets them all, the bootstrap servers too, and never connects again.
const GIVE_UP: Duration = Duration::from_secs(30);

pub struct KafkaSink<'a, E: Environment> {
    clock: &'a E::Clock,
    broker: E::Broker,
    producer: ProducerOf<E>,
    /// The size of a batch, unless a topic is known to take less.
    batch_bytes: usize,
    dispatcher: Dispatcher,
    stats: SharedStats,
    lookup: Option<Request<Option<TopicMetadata>>>,
    /// Its number among the sinks whose topics are watched, if it is one.
    watched_as: Option<u64>,
    transactions: Option<TransactionManager>,
    /// When Kafka last answered, unless something has failed since.
    answered_at: Option<Instant>,
    /// Since when this producer has found no broker that answers.
    unreachable_since: Option<Instant>,
    /// Why the last transaction failed, if for a topic that takes no writes. Until that does, no other can begin.
    unavailable_topic: Option<Problem>,
}

impl<'a, E: Environment> KafkaSink<'a, E> {
    /// Starts to connect, and does not wait for that.
    pub fn new(environment: &'a E, secrets: &Secrets, stats: SharedStats) -> Result<Self, Problem> {
        let broker = environment.broker(secrets)?;
        let batch_bytes = broker.batch_bytes();
        let watched_as = Some(stats.lock().written.new_sink());
        Ok(Self {
            watched_as,
            clock: environment.clock(),
            producer: broker.producer(ProducerSettings {
                batch_bytes,
                transactional_id: None,
                gives_up: false,
            })?,
            batch_bytes,
            broker,
            dispatcher: Dispatcher::default(),
            stats,
            lookup: None,
            transactions: None,
            answered_at: None,
            unreachable_since: None,
            unavailable_topic: None,
        })
    }

    /// Makes an unused sink transactional. Its first use fences whoever last had `id`.
    pub fn use_transactions(
        &mut self,
        id: String,
        source_offset: Option<SourceOffset>,
    ) -> Result<(), Problem> {
        self.transactions = Some(TransactionManager::new(id));
        let encoder = self.dispatcher.encoder.take();
        self.dispatcher = Dispatcher::transactional(source_offset);
        self.dispatcher.encoder = encoder;
        self.replace_producer()
    }

    /// For records that are no first deliveries, in a topic that may well be deleted afterwards.
    pub fn leave_unwatched(&mut self) {
        self.watched_as = None;
    }

    pub fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    /// For a source to offer its records to.
    pub fn parts(&mut self) -> (&mut Dispatcher, &mut ProducerOf<E>) {
        (&mut self.dispatcher, &mut self.producer)
    }

    /// Repeats `offer` until the event is on its way, or proves to be a bad event, which it gives.
    pub async fn send(
        &mut self,
        mut offer: impl FnMut(
            &mut Dispatcher,
            &mut ProducerOf<E>,
            Instant,
        ) -> Result<SendOutcome<Box<DeadLetter>>, Problem>,
    ) -> Result<Option<DeadLetter>, Problem> {
        loop {
            match offer(&mut self.dispatcher, &mut self.producer, self.clock.now())? {
                SendOutcome::Taken => return Ok(None),
                SendOutcome::Bad(letter) => return Ok(Some(*letter)),
                SendOutcome::Later | SendOutcome::Isolated => self.poll().await?,
            }
        }
    }

    /// Waits until Kafka or the schema registry has said something, and tells the dispatcher. Cancelling it loses nothing.
    pub async fn poll(&mut self) -> Result<(), Problem> {
        self.poll_while(false).await
    }

    /// `preparing` if no source is being read.
    async fn poll_while(&mut self, preparing: bool) -> Result<(), Problem> {
        let outcome = self.await_answer(preparing).await;
        if let Err(problem) = &outcome {
            let now = self.clock.now();
            // A second stall in a row, and Kafka has answered a request between the two.
            let is_stuck = self.answered_at.take() > self.unreachable_since
                && self.unreachable_since.is_some();
            if is_stuck
                && (!self.producer.has_connection_error() || self.dispatcher.may_cause_hang_up())
            {
                self.dispatcher.fail_at_oldest(problem.clone());
            }
            // With no broker left to try, librdkafka keeps giving the last connection's error, whatever its reason.
            let is_unreachable =
                problem.reason == Reason::KafkaUnreachable || self.producer.has_connection_error();
            self.unreachable_since = is_unreachable.then(|| self.unreachable_since.unwrap_or(now));
            if self.unreachable_since.is_some_and(|since| now - since >= GIVE_UP) {
                self.dispatcher.fail(problem.clone());
            }
        }
        outcome
    }

    async fn await_answer(&mut self, preparing: bool) -> Result<(), Problem> {
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)?;
        if self.dispatcher.needs_new_producer() {
            return self.replace_producer();
        }
        let (clock, now) = (self.clock, self.clock.now());
        if let Some(transactions) = &mut self.transactions {
            transactions.request_what_is_due(&self.producer, &mut self.dispatcher, clock);
        }
        // Nothing is sent before its topic is looked up, so this keeps records from a producer that is not open.
        let may_ask = self.lookup.is_none() && self.is_open();
        let wanted = self.dispatcher.wanted_topic();
        let probe_at = self.answered_at.map_or(now, |at| at + PROBE);
        if may_ask && (wanted.is_some() || probe_at <= now) {
            self.lookup = Some(
                self.producer
                    .look_up(wanted, wanted.is_some_and(|it| self.dispatcher.wants_limits(it))),
            );
            self.dispatcher.deadlines.asked(now);
        }
        let [soonest, latest] =
            [false, true].map(|is_patient| self.dispatcher.deadlines.stalls_at(is_patient));
        let is_patient =
            !preparing && self.dispatcher.may_be_slow(now) && !self.producer.has_connection_error();
        let stalls_at = if is_patient { latest } else { soonest };
        let probes = (may_ask && self.lookup.is_none()).then_some(probe_at);
        // A connection may have failed by then.
        let looks_again = soonest.filter(|at| is_patient && *at > now);
        let wakes_at =
            [probes, looks_again, self.dispatcher.commits_at()].into_iter().flatten().min();
        tokio::select! {
            biased;
            () = self.producer.reported() => {
                let now = *self.answered_at.insert(clock.now());
                self.unreachable_since = None;
                self.take_reports(now);
            }
            Some(found) = async { Some(self.lookup.as_mut()?.await) } => {
                self.lookup = None;
                self.dispatcher.deadlines.answered();
                self.learn(found)?;
            }
            Some(outcome) = async { self.transactions.as_mut()?.outcome(clock).await } => {
                self.answered_at = Some(clock.now());
                if self.lookup.is_none() {
                    self.dispatcher.deadlines.answered();
                }
                self.conclude(outcome, preparing);
            }
            () = self.dispatcher.schema_answered() => {}
            () = clock.sleep_until(stalls_at.unwrap_or(now)), if stalls_at.is_some() => {
                return Err(self.producer.unreachable(&self.dispatcher.stall_cause()));
            }
            () = clock.sleep_until(wakes_at.unwrap_or(now)), if wakes_at.is_some() => {}
        }
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)
    }

    fn learn(&mut self, found: Result<Option<TopicMetadata>, Problem>) -> Result<(), Problem> {
        let now = self.clock.now();
        let found = match found {
            // It waited in line behind records, and those have their own deadline.
            Err(problem)
                if problem.reason == Reason::KafkaUnreachable
                    && self.dispatcher.is_throttled(now)
                    && !self.dispatcher.is_idle() =>
            {
                return Ok(());
            }
            found => found?,
        };
        self.answered_at = Some(now);
        if let Some(TopicMetadata { name, partitions, limits }) = found
            && (partitions.is_err() || self.may_write(&name))
        {
            self.dispatcher.learn(&name, partitions, now);
            self.dispatcher.learn_limits(
                &name,
                limits,
                now,
                self.clock.wall_time().as_millisecond(),
            );
        }
        Ok(())
    }

    fn take_reports(&mut self, now: Instant) {
        self.producer
            .take_reports(|sequence, outcome| self.dispatcher.report(sequence, outcome, now));
        let runs = self.producer.take_offsets();
        if let Some(sink) = self.watched_as {
            let written = &mut self.stats.lock().written;
            runs.into_iter().for_each(|run| written.note(sink, run));
        }
        self.count_deliveries(now);
    }

    fn count_deliveries(&mut self, now: Instant) {
        let mut stats = self.stats.lock();
        for receipt in self.dispatcher.receipts() {
            let latency = receipt.committed.and_then(|time| stats.clock.since(time, now));
            stats.deliveries.add(&receipt, latency);
            self.producer.delivered(receipt.sequence, latency);
        }
    }

    fn conclude(&mut self, outcome: Result<Outcome, Problem>, preparing: bool) {
        if outcome.is_ok() {
            self.unavailable_topic = None;
        }
        match outcome {
            Ok(Outcome::Unchanged) => {}
            Ok(Outcome::Committed) => {
                self.dispatcher.committed();
                self.count_deliveries(self.clock.now());
            }
            Ok(Outcome::Moved(source_offset)) => {
                self.dispatcher.set_source_offset(source_offset);
                if !preparing {
                    let cause = "Kafka has a transaction that this relay did not know of";
                    self.dispatcher.fail(Problem::new(Reason::TransactionFailed, cause));
                }
            }
            Err(problem) => {
                let earlier = self.unavailable_topic.clone();
                self.dispatcher
                    .fail(earlier.filter(|it| it.reason == problem.reason).unwrap_or(problem));
            }
        }
    }

    fn may_write(&mut self, topic: &str) -> bool {
        self.transactions.as_mut().is_none_or(|transactions| transactions.may_write(topic))
    }

    fn is_open(&self) -> bool {
        self.transactions.as_ref().is_none_or(TransactionManager::is_open)
    }

    fn replace_producer(&mut self) -> Result<(), Problem> {
        let (needs, is_transactional) = (self.dispatcher.needs(), self.transactions.is_some());
        self.producer = self.broker.producer(ProducerSettings {
            batch_bytes: needs.batch_bytes.unwrap_or(usize::MAX).min(self.batch_bytes).max(1),
            transactional_id: self.transactions.as_mut().map(TransactionManager::start_over),
            gives_up: needs.gives_up || is_transactional,
        })?;
        self.dispatcher.start_over(self.clock.now());
        (self.lookup, self.unreachable_since) = (None, None);
        Ok(())
    }

    /// Waits until nothing is outstanding.
    pub async fn drain(&mut self) -> Result<(), Problem> {
        while !self.dispatcher.is_idle() {
            self.dispatcher.flush();
            self.poll().await?;
        }
        Ok(())
    }

    /// Whether sending can begin or resume: nothing is outstanding, Kafka has just answered, and it has the
    /// topic that was last wanted.
    pub fn is_prepared(&self) -> bool {
        self.dispatcher.is_idle()
            && self.dispatcher.failure().is_none()
            && !self.dispatcher.needs_new_producer()
            && self.is_open()
            && self.dispatcher.wanted_topic().is_none()
            && self.answered_at.is_some_and(|at| self.clock.now() - at < PROBE)
    }

    /// Waits until [`KafkaSink::is_prepared`]. A producer that has failed is replaced.
    pub async fn prepare(&mut self) -> Result<(), Problem> {
        if let Some(failure) = self.dispatcher.failure() {
            self.unavailable_topic =
                Some(failure.clone()).filter(|it| it.reason == Reason::TopicUnavailable);
            // The rest of a refused batch are to be sent singly too.
            self.take_reports(self.clock.now());
            // A topic's size limit applies to whole batches.
            if self.producer.met_size_limit() {
                self.batch_bytes = self.producer.batch_bytes() / 4;
            }
            self.replace_producer()?;
        }
        self.dispatcher.deadlines.restart(self.clock.now());
        while !self.is_prepared() {
            self.poll_while(true).await?;
        }
        self.dispatcher.deadlines.release();
        self.unreachable_since = None;
        Ok(())
    }
}
