//! The relay and its peers, each with its settings.

use anyhow::Result;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::rig::{Bench, PUBLICATION, Rig};

pub const RELAY: &str = "outbox-relay";
pub const EXACTLY_ONCE: &str = "outbox-relay, ExactlyOnce";
pub const TLS: &str = "outbox-relay, TLS to both";
pub const REREAD: &str = "outbox-relay, after a lost slot";
pub const AVRO: &str = "outbox-relay, Avro";
pub const PROTOBUF: &str = "outbox-relay, Protobuf";
pub const JSON_SCHEMA: &str = "outbox-relay, JSON Schema";
pub const DEFAULT: &str = "Debezium, defaults";
pub const TUNED: &str = "Debezium, tuned";
pub const SMALL: &str = "Debezium, tuned for memory";
pub const RECVLOGICAL: &str = "pg_recvlogical";
pub const BROKER: &str = "No relay: the writer produces";
pub const SERVER: &str = "PostgreSQL decoding alone";

/// The pipeline of one of the relay's subjects, on a slot that it has not made.
pub fn pipeline(rig: &Rig<'_>, subject: &str, slot: &str) -> Result<Manifest> {
    let manifest = rig.manifest.clone().patch(json!({
        "metadata": {"name": slot},
        "spec": {"postgres": {"slot": slot, "adopt": true}},
    }));
    let trust = json!({"ca": [{"secretName": "ca"}]});
    Ok(match subject {
        EXACTLY_ONCE => manifest.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}})),
        TLS => manifest
            .secret("shop-app", "uri", &rig.postgres.uri())
            .secret("ca", "ca.crt", &rig.bench.tls.authority.certificate()?)
            .spec(json!({
                "postgres": {"tls": trust},
                "kafka": {"tls": trust, "bootstrapServers": {"value": rig.bench.tls.bootstrap}},
            })),
        _ => manifest,
    })
}

#[derive(Clone, Copy)]
pub enum Tuning {
    Defaults,
    Throughput,
    Latency,
    Memory,
}

impl Tuning {
    /// A worker that is not yet started.
    pub async fn worker(self, kafka: &Kafka) -> Result<Debezium> {
        let settings = |linger| {
            [
                ("producer.linger.ms", linger),
                ("producer.batch.size", "262144"),
                ("producer.enable.idempotence", "true"),
                ("producer.max.in.flight.requests.per.connection", "5"),
            ]
        };
        let jvm = ["-Xms512m", "-Xmx512m", "-XX:+UseParallelGC"];
        match self {
            // Those of connect-standalone.sh.
            Self::Defaults => {
                let jvm = ["-Xms256m", "-Xmx2g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"];
                Debezium::with_settings(kafka, &[], &jvm).await
            }
            Self::Throughput => Debezium::with_settings(kafka, &settings("10"), &jvm).await,
            Self::Latency => Debezium::with_settings(kafka, &settings("0"), &jvm).await,
            Self::Memory => {
                let jvm = [
                    "-Xms32m",
                    "-Xmx96m",
                    "-Xss512k",
                    "-XX:+UseSerialGC",
                    "-XX:TieredStopAtLevel=1",
                ];
                let settings =
                    [&settings("10")[..], &[("producer.buffer.memory", "8388608")]].concat();
                Debezium::with_settings(kafka, &settings, &jvm).await
            }
        }
    }

    /// Gives the same topic, key, value and headers as the relay's defaults.
    pub fn connector(self, rig: &Rig<'_>, slot: &str) -> Value {
        let mut connector = json!({
            "name": slot,
            "slot.name": slot,
            "topic.prefix": slot,
            "database.sslmode": "disable",
            "publication.name": PUBLICATION,
            "publication.autocreate.mode": "disabled",
            "table.include.list": "public.outbox_events",
            "snapshot.mode": "no_data",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "transforms.outbox.table.fields.additional.placement": "event_type:header:eventType",
        });
        let tuned = |poll_millis: &str| {
            json!({
                "max.batch.size": "8192",
                "max.queue.size": "32768",
                "poll.interval.ms": poll_millis,
                "extended.headers.enabled": "false",
                "column.exclude.list": r"public\.outbox_events\.(created_at|headers|traceparent|seq|tx)",
            })
        };
        match self {
            Self::Defaults => {}
            Self::Throughput => json_patch::merge(&mut connector, &tuned("5")),
            Self::Latency => json_patch::merge(&mut connector, &tuned("1")),
            Self::Memory => {
                json_patch::merge(&mut connector, &tuned("5"));
                json_patch::merge(
                    &mut connector,
                    &json!({"max.batch.size": "1024", "max.queue.size": "4096"}),
                );
            }
        }
        Debezium::connector(&rig.postgres, connector)
    }
}

/// A worker that lives through all runs, so that its JVM is warm.
pub struct Peer {
    pub subject: &'static str,
    pub tuning: Tuning,
    pub worker: Debezium,
}

impl Peer {
    /// One with defaults and one with `tuning`, as far as they are wanted.
    pub async fn both(bench: &Bench, tuning: Tuning) -> Result<Vec<Self>> {
        let defaults = Self::wanted(bench, DEFAULT, Tuning::Defaults).await?;
        Ok(defaults.into_iter().chain(Self::wanted(bench, TUNED, tuning).await?).collect())
    }

    pub async fn wanted(
        bench: &Bench,
        subject: &'static str,
        tuning: Tuning,
    ) -> Result<Option<Self>> {
        if !bench.wants(subject) {
            return Ok(None);
        }
        let mut worker = tuning.worker(&bench.kafka).await?;
        worker.start(&[])?;
        Ok(Some(Self { subject, tuning, worker }))
    }

    pub async fn read(&self, rig: &Rig<'_>, slot: &str) -> Result<()> {
        self.worker.add(&self.tuning.connector(rig, slot)).await
    }
}
