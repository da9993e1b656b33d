//! The series of each pipeline. Every scrape makes them afresh from the pipelines that the watches hold,
//! so none outlives its pipeline, and a replica that stands by has none.

use std::{
    collections::HashMap,
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::{Resource, ResourceExt, runtime::reflector::Store};
use outbox_crds::{Problem, Reason, status::PipelineStatus};
use outbox_postgres::stats::Stats;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};

use crate::{conditions, pipeline::Guarded};

/// How long figures last when reconciles hang, or fail before they reach the database.
const FRESH_FOR: Duration = Duration::from_secs(60);

type Read = fn(&Stats) -> Option<i64>;

const FIGURES: [(&str, &str, Read); 12] = [
    ("pipeline_slot_active", "1 if a process reads the slot.", |it| Some(it.slot?.active.into())),
    ("pipeline_slot_lag_bytes", "WAL past the slot's confirmed position.", |it| {
        Some(it.slot?.lag_bytes)
    }),
    ("pipeline_wal_retained_bytes", "WAL that the slot keeps.", |it| Some(it.slot?.retained_bytes)),
    ("pipeline_wal_headroom_bytes", "WAL that may be written before the slot can be lost.", |it| {
        it.slot?.headroom_bytes
    }),
    ("pipeline_dead_letters", "Parked events, counted up to 10,000.", |it| it.dead_letters),
    ("pipeline_partition_horizon_timestamp_seconds", "The first time with no partition.", |it| {
        Some(it.partitions?.horizon.as_second())
    }),
    ("pipeline_partition_ahead_seconds", "How far ahead partitions should reach.", |it| {
        Some(it.partitions?.ahead_seconds)
    }),
    ("pipeline_tables_streamed", "Tables of outbox.tables that are streamed.", |it| {
        Some(it.tables?.0)
    }),
    ("pipeline_tables_waiting", "Tables of outbox.tables that are not streamed.", |it| {
        Some(it.tables?.1)
    }),
    ("pipeline_verified_until_timestamp_seconds", "The end of the last verified range.", |it| {
        Some(it.verify?.until.as_second())
    }),
    ("pipeline_verify_findings", "Missing, altered and phantom events in that range.", |it| {
        Some(it.verify?.standing)
    }),
    ("pipeline_verify_unjudged", "Events and records in it that could not be judged.", |it| {
        Some(it.verify?.unjudged)
    }),
];

#[derive(Debug, Default)]
pub struct Pipelines(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    /// One for each watched namespace.
    stores: Vec<Store<Guarded>>,
    /// By UID, with when they were read.
    stats: HashMap<Option<String>, (Stats, Instant)>,
}

impl Pipelines {
    pub fn follow(&self, store: Store<Guarded>) {
        self.known().stores.push(store);
    }

    /// Replaces all of a pipeline's figures.
    pub fn record(&self, pipeline: &Guarded, stats: Stats) {
        let mut known = self.known();
        // Only a new pipeline makes the map grow, so that is the time to drop the deleted ones.
        if known.stats.insert(pipeline.uid(), (stats, Instant::now())).is_none() {
            known.stats.retain(|_, (_, read)| read.elapsed() < FRESH_FOR);
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sights(&self, now: Instant) -> Vec<Scraped> {
        let known = self.known();
        let pipelines = known.stores.iter().flat_map(Store::state);
        let sights = pipelines.map(|pipeline| {
            let fresh =
                known.stats.get(&pipeline.uid()).filter(|(_, read)| now < *read + FRESH_FOR);
            Scraped::new(&pipeline, fresh.map(|(stats, _)| *stats).unwrap_or_default())
        });
        sights.collect()
    }
}

/// One pipeline at one scrape.
struct Scraped {
    labels: [(&'static str, String); 2],
    suspended: bool,
    /// In Unix seconds.
    forked_at: Option<i64>,
    /// The type, status and reason of each.
    conditions: Vec<[String; 3]>,
    stats: Stats,
}

impl Scraped {
    fn new(pipeline: &Guarded, stats: Stats) -> Self {
        let conditions = match &pipeline.0 {
            Ok(resource) => (resource.status.iter().flat_map(|status| &status.conditions))
                .map(|it| [it.type_.clone(), it.status.clone(), it.reason.clone()])
                .collect(),
            // Its status was not read either, and says this.
            Err(_) => (conditions::readiness(&Problem::new(Reason::InvalidSpec, "")).iter())
                .map(|it| {
                    [format!("{:?}", it.kind), format!("{:?}", it.status), it.reason.to_string()]
                })
                .collect(),
        };
        let status = pipeline.0.as_ref().ok().and_then(|resource| resource.status.as_ref());
        let fork = status.and_then(|status| status.last_fork.as_ref());
        let namespace = pipeline.meta().namespace.clone().unwrap_or_default();
        Self {
            labels: [("pipeline_namespace", namespace), ("pipeline", pipeline.name_any())],
            suspended: pipeline.0.as_ref().is_ok_and(|resource| resource.spec.suspend)
                || status.is_some_and(PipelineStatus::is_detached),
            forked_at: fork.and_then(|fork| fork.time.parse().ok()).map(Timestamp::as_second),
            conditions,
            stats,
        }
    }
}

impl Collector for Pipelines {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let sights = self.sights(Instant::now());
        let help = "1 for each condition in the pipeline's status.";
        let mut family =
            encoder.encode_descriptor("pipeline_condition", help, None, MetricType::Gauge)?;
        for scraped in &sights {
            for condition in &scraped.conditions {
                let own = ["type", "status", "reason"].into_iter().zip(condition.clone());
                let labels = Vec::from_iter(scraped.labels.iter().cloned().chain(own));
                family.encode_family(&labels)?.encode_gauge(&1_i64)?;
            }
        }
        let mut gauge = |name: &str, help: &str, read: &dyn Fn(&Scraped) -> Option<i64>| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            let mut present =
                sights.iter().filter_map(|scraped| Some((&scraped.labels, read(scraped)?)));
            present
                .try_for_each(|(labels, value)| family.encode_family(labels)?.encode_gauge(&value))
        };
        gauge("pipeline_suspended", "1 if spec.suspend is set, or it is detached.", &|it| {
            Some(it.suspended.into())
        })?;
        gauge("pipeline_last_fork_timestamp_seconds", "The time in status.lastFork.", &|it| {
            it.forked_at
        })?;
        FIGURES.iter().try_for_each(|(name, help, read)| gauge(name, help, &|it| read(&it.stats)))
    }
}

#[cfg(test)]
mod tests {
    use kube::runtime::{reflector, watcher::Event};
    use serde_json::json;

    use super::*;

    /// One that this version cannot read.
    fn pipeline(uid: &str) -> Guarded {
        let metadata = json!({"name": "orders", "namespace": "shop", "uid": uid});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"suspend": "?"}})).unwrap()
    }

    #[test]
    fn figures_go_when_they_are_old_or_of_a_namesake() {
        let (pipelines, (store, mut watch)) = (Pipelines::default(), reflector::store());
        pipelines.follow(store);
        let parked = |later| {
            let sights = pipelines.sights(Instant::now() + later);
            Vec::from_iter(sights.iter().map(|scraped| scraped.stats.dead_letters))
        };
        watch.apply_watcher_event(&Event::Apply(pipeline("1")));
        pipelines.record(&pipeline("1"), Stats { dead_letters: Some(3), ..Stats::default() });
        assert_eq!(parked(Duration::ZERO), [Some(3)]);
        assert_eq!(parked(FRESH_FOR), [None]);
        watch.apply_watcher_event(&Event::Apply(pipeline("2")));
        assert_eq!(parked(Duration::ZERO), [None]);
        watch.apply_watcher_event(&Event::Delete(pipeline("2")));
        assert!(parked(Duration::ZERO).is_empty());
    }

    #[test]
    fn an_unreadable_pipeline_is_stalled() {
        assert_eq!(
            Scraped::new(&pipeline("1"), Stats::default()).conditions,
            [["Ready", "False", "InvalidSpec"], ["Stalled", "True", "InvalidSpec"]]
        );
    }
}
