//! The relay and its peers, each with its settings.

use std::net::SocketAddr;

use anyhow::Result;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::rig::{Bench, PUBLICATION, Rig};

pub const RELAY: &str = "outbox-relay";
pub const EXACTLY_ONCE: &str = "outbox-relay, ExactlyOnce";
pub const REREAD: &str = "outbox-relay, after a lost slot";
pub const AVRO: &str = "outbox-relay, Avro";
pub const PROTOBUF: &str = "outbox-relay, Protobuf";
pub const JSON_SCHEMA: &str = "outbox-relay, JSON Schema";
pub const DEFAULT: &str = "Debezium, defaults";
pub const TUNED: &str = "Debezium, tuned";
pub const SMALL: &str = "Debezium, tuned for memory";
pub const BROKER: &str = "No relay: the writer produces";
pub const TRANSACTIONAL: &str = "No relay: the writer produces in transactions";
pub const SERVER: &str = "PostgreSQL decoding alone";

pub const MAIN_CASE: &str = "The main case";
pub const ZONE: &str = "A round trip of 2 ms";
pub const REGION: &str = "A round trip of 20 ms";
pub const SIDECAR: &str = "A round trip of 20 ms, behind a sidecar proxy";
pub const STANDBY: &str = "With a standby";
pub const BUSY: &str = "The WAL is 90% other tables";

/// The pipeline of one of the relay's subjects, on a slot that it has not made.
pub fn pipeline(rig: &Rig<'_>, subject: &str, slot: &str) -> Manifest {
    let manifest = rig.manifest.clone().patch(json!({
        "metadata": {"name": slot},
        "spec": {"postgres": {"slot": slot, "adopt": true}},
    }));
    match subject {
        EXACTLY_ONCE => manifest.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}})),
        _ => manifest,
    }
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
    pub async fn worker(self, bench: &Bench) -> Result<Debezium> {
        let authority = bench.authority.path().to_string_lossy();
        let mut settings = vec![
            ("producer.bootstrap.servers", bench.tls.bootstrap.as_str()),
            ("producer.security.protocol", "SSL"),
            ("producer.ssl.truststore.type", "PEM"),
            ("producer.ssl.truststore.location", &authority),
        ];
        if !matches!(self, Self::Defaults) {
            settings.extend([
                ("producer.linger.ms", if matches!(self, Self::Latency) { "0" } else { "10" }),
                ("producer.batch.size", "262144"),
                ("producer.enable.idempotence", "true"),
                ("producer.max.in.flight.requests.per.connection", "5"),
            ]);
        }
        let jvm: &[&str] = match self {
            // Those of connect-standalone.sh.
            Self::Defaults => &["-Xms256m", "-Xmx2g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"],
            Self::Throughput | Self::Latency => &["-Xms512m", "-Xmx512m", "-XX:+UseParallelGC"],
            Self::Memory => {
                settings.push(("producer.buffer.memory", "8388608"));
                &["-Xms32m", "-Xmx96m", "-Xss512k", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
            }
        };
        Debezium::with_settings(&bench.kafka, &settings, jvm).await
    }

    /// Gives the same topic, key, value and headers as the relay's defaults.
    pub fn connector(self, rig: &Rig<'_>, slot: &str) -> Value {
        let mut connector = json!({
            "name": slot,
            "slot.name": slot,
            "topic.prefix": slot,
            "database.sslmode": "verify-full",
            "database.sslrootcert": rig.bench.authority.path(),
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
        let mut worker = tuning.worker(bench).await?;
        worker.start(&[])?;
        Ok(Some(Self { subject, tuning, worker }))
    }

    pub async fn read(&self, rig: &Rig<'_>, slot: &str) -> Result<()> {
        self.read_at(rig, slot, rig.postgres.address()).await
    }

    pub async fn read_at(&self, rig: &Rig<'_>, slot: &str, address: SocketAddr) -> Result<()> {
        let mut connector = self.tuning.connector(rig, slot);
        json_patch::merge(
            &mut connector,
            &json!({"database.hostname": address.ip(), "database.port": address.port()}),
        );
        self.worker.add(&connector).await
    }
}
