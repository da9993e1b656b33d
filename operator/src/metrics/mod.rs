//! `/metrics`: this replica's own work, and on the leader every pipeline.

mod pipelines;

use std::{sync::Arc, time::Instant};

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use kube::Resource;
use outbox_crds::{OutboxPipeline, OutboxTask};
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use self::pipelines::Pipelines;
use crate::reconcile;

type Labels<const N: usize> = [(&'static str, String); N];

const SUCCESS: &str = "success";
const CONFLICT: &str = "conflict";
const ERROR: &str = "error";
/// In seconds, up to the time limit of a reconcile.
const BUCKETS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

pub struct Metrics {
    registry: Registry,
    passes: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram, fn() -> Histogram>,
    pub leader: Gauge,
    pub pipelines: Arc<Pipelines>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("outbox"),
            passes: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            leader: Gauge::default(),
            pipelines: Arc::default(),
        };
        let Self { registry, passes, durations, leader, pipelines } = &mut metrics;
        registry.register("operator_leader", "1 if this replica leads", leader.clone());
        registry.register("operator_reconciles", "Passes over a resource", passes.clone());
        let help = "How long a pass over a resource took";
        registry.register("operator_reconcile_duration_seconds", help, durations.clone());
        registry.register_collector(Box::new(pipelines.clone()));
        // A counter that first appears at 1 shows no increase.
        for kind in [OutboxPipeline::kind(&()), OutboxTask::kind(&())] {
            drop(durations.get_or_create(&[("kind", kind.to_string())]));
            for result in [SUCCESS, CONFLICT, ERROR] {
                let labels = [("kind", kind.to_string()), ("result", result.into())];
                drop(passes.get_or_create(&labels));
            }
        }
        metrics
    }
}

impl Metrics {
    /// Counts and times a reconcile of a `K`.
    pub async fn count<K: Resource<DynamicType = ()>, T>(
        self: Arc<Self>,
        reconcile: impl Future<Output = Result<T, reconcile::Error>>,
    ) -> Result<T, reconcile::Error> {
        let began = Instant::now();
        let outcome = reconcile.await;
        let result = match &outcome {
            Ok(_) => SUCCESS,
            Err(error) if error.is_conflict() => CONFLICT,
            Err(_) => ERROR,
        };
        let kind = ("kind", K::kind(&()).into_owned());
        self.passes.get_or_create(&[kind.clone(), ("result", result.into())]).inc();
        self.durations.get_or_create(&[kind]).observe(began.elapsed().as_secs_f64());
        outcome
    }

    pub fn respond(&self) -> Response {
        let mut text = String::new();
        match prometheus_text::encode(&mut text, &self.registry) {
            Ok(()) => {
                ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response()
            }
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}
