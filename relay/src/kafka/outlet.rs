//! A producer, and the dispatcher that it reports to.

use std::time::{Duration, Instant, SystemTime};

use outbox_crds::{Pipeline, Problem, Reason, Secrets, spec::CreateTopics};
use outbox_postgres::state::Bookmark;
use rdkafka::ClientConfig;
use tokio::{task::JoinHandle, time::sleep_until};

use super::{
    producer::Producer,
    settings,
    topics::{self, Found},
    transactions::{Outcome, Transactor},
};
use crate::{
    core::{Dispatcher, Sink},
    telemetry::{Metrics, Tracer},
};

/// With nothing to send, Kafka is asked this often whether it is there, so that `Ready` stays true to fact.
const PROBE: Duration = Duration::from_secs(10);

/// A producer that is unheard for this long is replaced. A broker that has just started may list no brokers, not
/// even itself. librdkafka then forgets them all, the bootstrap servers too, and never connects again.
const GIVE_UP: Duration = Duration::from_secs(30);

pub struct Outlet {
    settings: ClientConfig,
    create_topics: Option<CreateTopics>,
    producer: Producer,
    pub dispatcher: Dispatcher,
    metrics: Option<Metrics>,
    lookup: Option<JoinHandle<Result<Found, Problem>>>,
    transactor: Option<Transactor>,
    /// When Kafka last answered, unless something has failed since.
    heard_at: Option<Instant>,
    /// Since when this producer has found no broker that answers.
    lost_at: Option<Instant>,
}

impl Outlet {
    /// Starts to connect, and does not wait for that.
    pub fn new(pipeline: &Pipeline, secrets: &Secrets) -> Result<Self, Problem> {
        let settings = settings::client(pipeline, secrets)?;
        Ok(Self {
            producer: Producer::new(&settings, settings::batch_bytes(&settings), None)?,
            settings,
            create_topics: pipeline.spec.kafka.create_topics.clone(),
            dispatcher: Dispatcher::default(),
            metrics: None,
            lookup: None,
            transactor: None,
            heard_at: None,
            lost_at: None,
        })
    }

    /// Has what Kafka acknowledges counted.
    pub fn observed_by(self, metrics: &Metrics) -> Self {
        Self { metrics: Some(metrics.clone()), ..self }
    }

    /// Gives a span to each streamed event that is sampled.
    pub fn trace(&mut self, tracer: Option<Tracer>) {
        self.producer.traces.tracer = tracer;
    }

    /// Makes an unused outlet transactional. Its first use fences whoever last had `name`.
    pub fn transact(&mut self, name: String, bookmark: Option<Bookmark>) -> Result<(), Problem> {
        self.transactor = Some(Transactor::new(name));
        self.dispatcher = Dispatcher::transactional(bookmark);
        self.replace_producer(self.producer.batch_bytes())
    }

    pub fn parts(&mut self) -> (&mut Dispatcher, &mut Producer) {
        (&mut self.dispatcher, &mut self.producer)
    }

    /// Waits until Kafka has said something, and tells the dispatcher. Cancelling it loses nothing.
    pub async fn listen(&mut self) -> Result<(), Problem> {
        self.listen_while(false).await
    }

    /// `preparing` if no source is being read.
    async fn listen_while(&mut self, preparing: bool) -> Result<(), Problem> {
        let heard = self.hear(preparing).await;
        if let Err(problem) = &heard {
            self.heard_at = None;
            // With no broker to try, the last connection's trouble stays the reason for good.
            let is_lost = problem.reason == Reason::KafkaUnreachable || self.producer.has_trouble();
            self.lost_at = is_lost.then(|| self.lost_at.unwrap_or_else(Instant::now));
            if self.lost_at.is_some_and(|since| since.elapsed() >= GIVE_UP) {
                self.dispatcher.fail(problem.clone());
            }
        }
        heard
    }

    async fn hear(&mut self, preparing: bool) -> Result<(), Problem> {
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)?;
        if self.dispatcher.is_spoiled() {
            return self.replace_producer(self.producer.batch_bytes());
        }
        if let Some(transactor) = &mut self.transactor {
            transactor.start_what_is_due(&self.producer, &self.settings, &mut self.dispatcher);
        }
        // Nothing is sent before its topic is looked up, so this keeps records from an unopened producer.
        let may_ask = self.lookup.is_none() && self.is_open();
        let wanted = self.dispatcher.wanted_topic();
        let probe_at = self.heard_at.map_or(Instant::now(), |at| at + PROBE);
        if may_ask && (wanted.is_some() || probe_at <= Instant::now()) {
            let create = self.create_topics.clone().map(|spec| (spec, self.settings.clone()));
            self.lookup = Some(topics::look_up(self.producer.client(), wanted, create));
            self.dispatcher.asked(Instant::now());
        }
        let stalls_at = self.dispatcher.stalls_at();
        let probes = (may_ask && self.lookup.is_none()).then_some(probe_at);
        let wakes_at = probes.into_iter().chain(self.dispatcher.commits_at()).min();
        tokio::select! {
            biased;
            () = self.producer.reported() => {
                let now = *self.heard_at.insert(Instant::now());
                self.lost_at = None;
                self.take_reports(now);
            }
            Some(found) = async { Some(self.lookup.as_mut()?.await) } => {
                self.lookup = None;
                self.dispatcher.answered();
                let found = found.map_err(|error| self.producer.unreachable(error))??;
                let now = *self.heard_at.insert(Instant::now());
                if let Some((topic, partitions)) = found
                    && (partitions.is_err() || self.admits(&topic))
                {
                    self.dispatcher.learn(&topic, partitions, now);
                }
            }
            Some(outcome) = async { self.transactor.as_mut()?.outcome().await } => {
                self.heard_at = Some(Instant::now());
                if self.lookup.is_none() {
                    self.dispatcher.answered();
                }
                self.conclude(outcome, preparing);
            }
            () = sleep_until(stalls_at.unwrap_or(probe_at).into()), if stalls_at.is_some() => {
                return Err(self.producer.unreachable(self.dispatcher.stall_cause()));
            }
            () = sleep_until(wakes_at.unwrap_or(probe_at).into()), if wakes_at.is_some() => {}
        }
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)
    }

    fn take_reports(&mut self, now: Instant) {
        self.producer.report_to(&mut self.dispatcher, now);
        self.count(now);
    }

    fn count(&mut self, now: Instant) {
        let receipts = self.dispatcher.receipts();
        let Some(metrics) = &self.metrics else { return };
        let (mut figures, wall_time) = (metrics.figures(), SystemTime::now());
        for receipt in receipts {
            let latency = receipt.committed.and_then(|time| figures.clock.since(time, now));
            figures.tally.add(&receipt, latency);
            self.producer.traces.end(receipt.ticket, latency, wall_time);
        }
    }

    fn conclude(&mut self, outcome: Result<Outcome, Problem>, preparing: bool) {
        match outcome {
            Ok(Outcome::Unchanged) => {}
            Ok(Outcome::Committed) => {
                self.dispatcher.committed();
                self.count(Instant::now());
            }
            Ok(Outcome::Moved(bookmark)) => {
                self.dispatcher.set_bookmark(bookmark);
                if !preparing {
                    let cause = "Kafka has a transaction that this relay did not know of";
                    self.dispatcher.fail(Problem::new(Reason::TransactionFailed, cause));
                }
            }
            Err(problem) => self.dispatcher.fail(problem),
        }
    }

    fn admits(&mut self, topic: &str) -> bool {
        self.transactor.as_mut().is_none_or(|transactor| transactor.admits(topic))
    }

    fn is_open(&self) -> bool {
        self.transactor.as_ref().is_none_or(Transactor::is_open)
    }

    fn replace_producer(&mut self, batch_bytes: usize) -> Result<(), Problem> {
        let name = self.transactor.as_mut().map(Transactor::start_over);
        let producer = Producer::new(&self.settings, batch_bytes, name)?;
        let tracer = std::mem::replace(&mut self.producer, producer).traces.tracer;
        self.trace(tracer);
        self.dispatcher.start_over();
        (self.lookup, self.lost_at) = (None, None);
        Ok(())
    }

    /// Waits until nothing is outstanding.
    pub async fn drain(&mut self) -> Result<(), Problem> {
        while !self.dispatcher.is_idle() {
            self.listen().await?;
        }
        Ok(())
    }

    /// Whether sending can begin or resume: nothing is outstanding, Kafka has just answered, and it has the
    /// topic that was last wanted.
    pub fn is_prepared(&self) -> bool {
        self.dispatcher.is_idle()
            && self.dispatcher.failure().is_none()
            && !self.dispatcher.is_spoiled()
            && self.is_open()
            && self.dispatcher.wanted_topic().is_none()
            && self.heard_at.is_some_and(|at| at.elapsed() < PROBE)
    }

    /// Waits until [`Outlet::is_prepared`]. A producer that has failed is replaced.
    pub async fn prepare(&mut self) -> Result<(), Problem> {
        if self.dispatcher.failure().is_some() {
            // The rest of a refused batch are suspects too.
            self.take_reports(Instant::now());
            // A topic's size limit applies to whole batches.
            let shrink = if self.producer.met_size_limit() { 4 } else { 1 };
            self.replace_producer((self.producer.batch_bytes() / shrink).max(1))?;
        }
        self.dispatcher.hold(Instant::now());
        while !self.is_prepared() {
            self.listen_while(true).await?;
        }
        self.dispatcher.release();
        self.lost_at = None;
        Ok(())
    }
}
