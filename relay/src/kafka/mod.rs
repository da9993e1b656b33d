//! The engine's port for Kafka, on librdkafka.

mod clients;
mod consumer;
mod context;
mod limits;
mod offsets;
mod producer;
mod security;
mod settings;
mod topics;
mod transactions;

use std::sync::{Arc, Mutex};

use outbox_crds::{Pipeline, Problem, Secrets, spec::CreateTopics};
use outbox_engine::ports::{Broker, ProducerSettings};
use outbox_identity::Account;

use self::{clients::Clients, consumer::Consumer, producer::Producer};
use crate::telemetry::Tracer;

#[derive(Clone)]
pub struct Cluster {
    clients: Arc<Clients>,
    create_topics: Option<CreateTopics>,
    max_record_bytes: Option<usize>,
    /// The last topic that was found, which is asked for to see whether Kafka answers.
    known_topic: Arc<Mutex<Option<String>>>,
    tracer: Option<Tracer>,
}

impl Cluster {
    pub fn new(
        pipeline: &Pipeline,
        secrets: &Secrets,
        account: &Account,
        tracer: Option<Tracer>,
    ) -> Result<Self, Problem> {
        let (spec, settings) = (&pipeline.spec.kafka, settings::client(pipeline, secrets)?);
        let servers = settings.get("bootstrap.servers").unwrap_or_default();
        let tokens =
            spec.issuer()?.map(|issuer| account.for_kafka(&issuer, servers)).transpose()?;
        Ok(Self {
            clients: Arc::new(Clients { settings, tokens }),
            create_topics: spec.create_topics.clone(),
            max_record_bytes: spec.max_record_bytes.and_then(|bytes| bytes.try_into().ok()),
            known_topic: Arc::default(),
            tracer,
        })
    }
}

impl Broker for Cluster {
    type Producer = Producer;
    type Consumer = Consumer;

    fn batch_bytes(&self) -> usize {
        settings::batch_bytes(&self.clients.settings)
            .min(self.max_record_bytes.unwrap_or(usize::MAX))
    }

    fn producer(&self, settings: ProducerSettings<'_>) -> Result<Producer, Problem> {
        Producer::new(self, settings)
    }

    fn consumer(&self) -> Consumer {
        Consumer::new(&self.clients)
    }
}
