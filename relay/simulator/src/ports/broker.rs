//! The broker's port.

use std::{collections::BTreeSet, future::pending, rc::Rc, time::Duration};

use outbox_crds::{Problem, RESEND_HEADER, Reason};
use outbox_engine::{
    kafka::{DeliveryError, RecordQueue, TopicLimits},
    ports::{self, Broker, ProducerSettings, Request, StoredOffset, TopicMetadata},
    stats::OffsetRun,
};
use outbox_records::Record;

use super::{Surroundings, verify::NoConsumer};
use crate::{
    application::{LARGE_BYTES, MAX_RECORD_BYTES, POISON},
    kafka::{self, Sent, Source},
    world::World,
};

/// For a request while Kafka is down.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Cluster(pub Surroundings);

impl Broker for Cluster {
    type Producer = Producer;
    type Consumer = NoConsumer;

    fn consumer(&self) -> NoConsumer {
        NoConsumer
    }

    fn batch_bytes(&self) -> usize {
        LARGE_BYTES
    }

    fn producer(&self, settings: ProducerSettings<'_>) -> Result<Producer, Problem> {
        let ProducerSettings { batch_bytes, transactional_id, gives_up } = settings;
        let world = &self.0.world;
        if batch_bytes < LARGE_BYTES {
            world.run.cover("a batch is made smaller");
        }
        let id = world.kafka.borrow_mut().connect(transactional_id.is_some(), gives_up);
        Ok(Producer { around: self.0.clone(), id, batch_bytes })
    }
}

pub struct Producer {
    around: Surroundings,
    id: usize,
    batch_bytes: usize,
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.around.world.kafka.borrow_mut().disconnect(self.id);
    }
}

impl RecordQueue for Producer {
    fn send(
        &mut self,
        sequence: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), DeliveryError> {
        let Surroundings { world, host, .. } = &self.around;
        let event = str::from_utf8(record.id).unwrap().parse().unwrap();
        let mark = record.headers.iter().find(|(name, _)| *name == RESEND_HEADER);
        let source = match mark {
            Some((_, Some(b"replay"))) => Source::Replay,
            Some((_, Some(b"retry"))) => Source::DeadLetter,
            _ => host.source.get(),
        };
        self.around.log(format_args!("sends event {event} from {source:?}"));
        if host.has_given_up_on_standbys() {
            world.audit.borrow_mut().gave_up(&world.postgres.borrow());
        }
        world.kafka.borrow_mut().producer(self.id).send(Sent {
            event,
            sequence,
            partition: partition * 2 + usize::from(record.topic.ends_with('a')),
            is_poison: record.value.is_some_and(|value| value.starts_with(POISON.as_bytes())),
            is_too_large: record.batch_bytes() > MAX_RECORD_BYTES,
            source,
            is_marked: mark.is_some(),
        })?;
        if let Source::Stream(_) | Source::Scan(_) = source {
            host.sent.borrow_mut().push(event);
        }
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }
}

impl Producer {
    /// A request that changes nothing.
    fn ask<T: 'static>(&self, answer: impl FnOnce(&World) -> T + 'static) -> Request<T> {
        let world = self.around.world.clone();
        let deadline = world.run.now() + TIMEOUT;
        Box::pin(async move {
            if world.kafka.borrow_mut().loses_this_request() {
                return pending().await;
            }
            world.run.pause().await;
            world.run.until(|| world.kafka.borrow().is_up() || world.run.now() >= deadline).await;
            let is_up = world.kafka.borrow().is_up();
            is_up
                .then(|| answer(&world))
                .ok_or_else(|| Problem::new(Reason::KafkaUnreachable, "Kafka did not answer"))
        })
    }

    /// Puts `request` on its way. Only the engine bounds the wait for its answer.
    fn request(
        &self,
        request: kafka::Request,
    ) -> impl Future<Output = Result<Rc<World>, Problem>> + use<> {
        let (world, id) = (self.around.world.clone(), self.id);
        world.kafka.borrow_mut().producer(id).request = Some(request);
        async move {
            world.run.until(|| world.kafka.borrow_mut().producer(id).answer.is_some()).await;
            let succeeded = world.kafka.borrow_mut().producer(id).answer.take() == Some(true);
            succeeded
                .then_some(world)
                .ok_or_else(|| Problem::new(Reason::TransactionFailed, "the producer is fenced"))
        }
    }
}

impl ports::Producer for Producer {
    async fn reported(&self) {
        let world = &self.around.world;
        world.run.until(|| !world.kafka.borrow_mut().producer(self.id).reports.is_empty()).await;
    }

    fn take_reports(&mut self, mut each: impl FnMut(usize, Result<(), DeliveryError>)) {
        let reports = self.around.world.kafka.borrow_mut().reports(self.id);
        reports.into_iter().for_each(|(sequence, outcome)| each(sequence, outcome));
    }

    fn take_offsets(&mut self) -> Vec<OffsetRun> {
        Vec::new()
    }

    fn delivered(&mut self, _: usize, _: Option<f64>) {}

    fn met_size_limit(&self) -> bool {
        self.around.world.kafka.borrow_mut().producer(self.id).met_size_limit
    }

    fn has_connection_error(&self) -> bool {
        !self.around.world.kafka.borrow().is_up()
    }

    fn unreachable(&self, what: &str) -> Problem {
        Problem::new(Reason::KafkaUnreachable, what)
    }

    fn look_up(&self, topic: Option<&str>, with_limits: bool) -> Request<Option<TopicMetadata>> {
        let topic = topic.map(String::from);
        self.ask(move |world| {
            let name = topic?;
            if world.kafka.borrow().omits_topics() {
                world.run.cover("a lookup's answer lacks the topic");
                return None;
            }
            let limits = (with_limits && world.setup.describes_topics).then(|| {
                world.run.cover("a topic's limits are read");
                let max_bytes =
                    Some(MAX_RECORD_BYTES).filter(|_| !world.kafka.borrow().accepts_poison);
                TopicLimits { max_bytes, ..TopicLimits::default() }
            });
            Some(TopicMetadata { name, partitions: Ok(world.setup.partitions), limits })
        })
    }

    fn init_transactions(&self) -> Request<BTreeSet<String>> {
        let fenced = self.request(kafka::Request::Init);
        Box::pin(async {
            let world = fenced.await?;
            if world.kafka.borrow().omits_topics() {
                world.run.cover("Kafka lists no topics");
                return Ok(BTreeSet::new());
            }
            Ok(["events.a", "events.b"].map(String::from).into())
        })
    }

    fn read_offsets(&self, topics: BTreeSet<String>) -> Request<Vec<StoredOffset>> {
        self.ask(move |world| {
            topics
                .iter()
                .filter_map(|topic| world.kafka.borrow().offsets.get(topic).cloned())
                .collect()
        })
    }

    /// Offsets count only once they are committed.
    fn send_offsets_early(&self, _: Vec<StoredOffset>) {}

    fn commit_transaction(&self, offsets: Vec<StoredOffset>) -> Request<()> {
        let committed = self.request(kafka::Request::Commit(offsets));
        Box::pin(async { committed.await.map(drop) })
    }
}
