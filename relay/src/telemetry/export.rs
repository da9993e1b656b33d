//! Turns the queue's entries into spans and sends them, on a thread that the stream never waits for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{SpanContext, SpanKind, Status, TraceFlags},
};
use opentelemetry_sdk::{Resource, resource::EnvResourceDetector, trace::SpanData};
use outbox_crds::Owner;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{
    collector::{Collector, variable},
    traces::{Sent, Span, Tracer},
};
use crate::config::PROGRAM;

/// Spans that wait for Kafka or for the collector. Each takes 1.5 KiB at most.
const QUEUE: usize = 4096;
const BATCH: usize = 512;
/// How long a batch that is not full waits for more.
const LINGER: Duration = Duration::from_millis(100);
/// How long the last spans may delay a stop.
const FLUSH: Duration = Duration::from_secs(2);
const WARN_EVERY: Duration = Duration::from_secs(60);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Ends when its thread does.
pub struct Exporter(oneshot::Receiver<()>);

impl Exporter {
    /// `None` if no collector is configured. Events matter more than spans, so a mistake is only logged.
    pub fn start(owner: &Owner, instance: &str) -> Option<(Self, Tracer)> {
        Self::try_start(owner, instance).unwrap_or_else(|error| {
            tracing::warn!("no spans are exported: {error:#}");
            None
        })
    }

    fn try_start(owner: &Owner, instance: &str) -> Result<Option<(Self, Tracer)>> {
        let Some(collector) = Collector::from_environment(|| resource(owner, instance))? else {
            return Ok(None);
        };
        let ((queue, spans), (running, ended)) = (mpsc::channel(QUEUE), oneshot::channel());
        let tracer = Tracer { queue, missed: Arc::default() };
        let missed = tracer.missed.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().name("spans".into()).spawn(move || {
            runtime.block_on(export(&collector, spans, &missed));
            drop(running);
        })?;
        tracing::info!("sampled events get spans");
        Ok(Some((Self(ended), tracer)))
    }

    /// Waits briefly for what is queued. Every [`Tracer`] must have been dropped.
    pub async fn finish(self) {
        let _ = timeout(FLUSH, self.0).await;
    }
}

async fn export(collector: &Collector, mut queue: mpsc::Receiver<Span>, missed: &AtomicU64) {
    let scope = InstrumentationScope::builder(PROGRAM).with_version(VERSION).build();
    let (mut batch, mut warned_at) = (Vec::new(), None::<Instant>);
    while let count @ 1.. = queue.recv_many(&mut batch, BATCH).await {
        let spans = batch.drain(..).map(|span| describe(span, &scope)).collect();
        let failure = collector.send(spans).await.err();
        if failure.is_some() {
            missed.fetch_add(count as u64, Ordering::Relaxed);
        }
        if warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY)
            && let spans @ 1.. = missed.swap(0, Ordering::Relaxed)
        {
            let why =
                failure.as_deref().unwrap_or("the collector did not keep up; sample fewer traces");
            tracing::warn!(spans, "spans were dropped: {why}");
            warned_at = Some(Instant::now());
        }
        if queue.len() < BATCH && !queue.is_closed() {
            sleep(LINGER).await;
        }
    }
}

/// Follows OpenTelemetry's conventions for messaging. They keep the kind `Producer` for a span whose context
/// goes into the record, and there the application's stays.
fn describe(Span { sent, start, end }: Span, scope: &InstrumentationScope) -> SpanData {
    let Sent { parent: (trace, parent), state, topic, partition, id, value_bytes } = sent;
    let (own, state) = (fastrand::u64(1..).into(), state.parse().unwrap_or_default());
    SpanData {
        span_context: SpanContext::new(trace, own, TraceFlags::SAMPLED, false, state),
        parent_span_id: parent,
        parent_span_is_remote: true,
        span_kind: SpanKind::Client,
        name: format!("send {topic}").into(),
        start_time: start,
        end_time: end,
        attributes: vec![
            KeyValue::new("messaging.system", "kafka"),
            KeyValue::new("messaging.operation.name", "send"),
            KeyValue::new("messaging.operation.type", "send"),
            KeyValue::new("messaging.destination.name", topic),
            KeyValue::new("messaging.destination.partition.id", partition.to_string()),
            KeyValue::new("messaging.message.id", id),
            KeyValue::new("messaging.message.body.size", value_bytes as i64),
        ],
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope: scope.clone(),
    }
}

fn resource(owner: &Owner, instance: &str) -> Resource {
    let own = [
        ("service.name", PROGRAM),
        ("service.version", VERSION),
        ("service.instance.id", instance),
        ("outbox.pipeline.name", &owner.name),
        ("outbox.pipeline.namespace", &owner.namespace),
    ];
    Resource::builder()
        .with_attributes(own.map(|(key, value)| KeyValue::new(key, value.to_owned())))
        // The environment has the last word.
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(
            variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)),
        )
        .build()
}
