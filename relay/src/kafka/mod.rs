//! The engine's port for Kafka, on librdkafka.

mod context;
mod limits;
mod offsets;
mod producer;
mod security;
mod settings;
mod topics;
mod transactions;

use std::sync::Arc;

use outbox_crds::{Pipeline, Problem, Secrets, spec::CreateTopics};
use outbox_engine::ports::{Broker, ProducerSettings};
use rdkafka::ClientConfig;

use self::producer::Producer;
use crate::telemetry::Tracer;

#[derive(Clone)]
pub struct Cluster {
    settings: Arc<ClientConfig>,
    create_topics: Option<CreateTopics>,
    tracer: Option<Tracer>,
}

impl Cluster {
    pub fn new(
        pipeline: &Pipeline,
        secrets: &Secrets,
        tracer: Option<Tracer>,
    ) -> Result<Self, Problem> {
        let settings = settings::client(pipeline, secrets)?.into();
        Ok(Self { settings, create_topics: pipeline.spec.kafka.create_topics.clone(), tracer })
    }
}

impl Broker for Cluster {
    type Producer = Producer;

    fn batch_bytes(&self) -> usize {
        settings::batch_bytes(&self.settings)
    }

    fn producer(&self, settings: ProducerSettings<'_>) -> Result<Producer, Problem> {
        Producer::new(self, settings)
    }
}
