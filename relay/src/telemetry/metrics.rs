//! The figures at `/metrics`. They last as long as the process, and are updated once for each batch.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use outbox_crds::Owner;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::core::{Backlog, Clock, Tally};

#[derive(Clone)]
pub struct Metrics(Arc<(Owner, Mutex<Figures>)>);

#[derive(Default)]
pub struct Figures {
    pub clock: Clock,
    pub backlog: Backlog,
    pub tally: Tally,
    pub recoveries: u64,
    pub dead_letters: u64,
}

impl Metrics {
    pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

    pub fn new(owner: &Owner) -> Self {
        Self(Arc::new((owner.clone(), Mutex::default())))
    }

    pub fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn encode(&self, leads: bool) -> Result<String, fmt::Error> {
        let (owner, figures) = (&self.0.0, self.figures());
        let labels = [("pipeline", &owner.name), ("pipeline_namespace", &owner.namespace)];
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.clone().into()));
        let mut registry = Registry::with_prefix_and_labels("outbox_relay", labels);
        for (name, help, count) in [
            ("events", "Events that Kafka has acknowledged", figures.tally.events),
            ("event_bytes", "Bytes in their keys, values and headers", figures.tally.bytes),
            ("recoveries", "Gaps that were closed by reading the table", figures.recoveries),
            ("dead_letters", "Bad events that were parked", figures.dead_letters),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        registry.register(
            "commit_to_ack_seconds",
            "Time from an event's commit until Kafka acknowledged it",
            Latencies(figures.tally),
        );
        let since = figures.backlog.waiting_since();
        let age = since.and_then(|since| figures.clock.since(since, Instant::now()));
        registry.register(
            "oldest_undelivered_event_age_seconds",
            "Time since the commit of the oldest event that Kafka lacks; an upper bound while the stream is not read",
            ConstGauge::new(age.unwrap_or_default()),
        );
        registry.register(
            "leader",
            "Whether this relay holds the lease",
            ConstGauge::new(i64::from(leads)),
        );
        let mut page = String::new();
        prometheus_text::encode(&mut page, &registry).map(|()| page)
    }
}

/// The library's own histogram would take a lock for each event.
#[derive(Debug)]
struct Latencies(Tally);

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let buckets = Vec::from_iter(self.0.buckets());
        let count = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(self.0.seconds, count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
