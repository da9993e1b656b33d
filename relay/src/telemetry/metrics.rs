//! The engine's stats, as `/metrics` gives them.

use std::{fmt, time::Instant};

use outbox_crds::Owner;
use outbox_engine::stats::{Deliveries, SharedStats};
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

#[derive(Clone)]
pub struct Metrics {
    owner: Owner,
    stats: SharedStats,
}

impl Metrics {
    pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

    pub fn new(owner: &Owner, stats: &SharedStats) -> Self {
        Self { owner: owner.clone(), stats: stats.clone() }
    }

    pub fn encode(&self, leads: bool) -> Result<String, fmt::Error> {
        let (owner, stats) = (&self.owner, self.stats.lock());
        let labels = [("pipeline", &owner.name), ("pipeline_namespace", &owner.namespace)];
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.clone().into()));
        let mut registry = Registry::with_prefix_and_labels("outbox_relay", labels);
        for (name, help, count) in [
            ("events", "Events that Kafka has acknowledged", stats.deliveries.events),
            ("event_bytes", "Bytes in their keys, values and headers", stats.deliveries.bytes),
            ("recoveries", "Gaps that were closed by reading the table", stats.recoveries),
            ("dead_letters", "Bad events that were parked", stats.dead_letters),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        registry.register(
            "commit_to_ack_seconds",
            "Time from an event's commit until Kafka acknowledged it",
            Latencies(stats.deliveries),
        );
        let since = stats.backlog.waiting_since();
        let age = since.and_then(|since| stats.clock.since(since, Instant::now()));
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
struct Latencies(Deliveries);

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
