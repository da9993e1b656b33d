//! How fast each reader gets a backlog into Kafka, and at what cost.

use std::{process::Stdio, time::Instant};

use anyhow::{Result, ensure};
use outbox_tests::*;
use serde_json::json;

use crate::{
    gauges::{self, Pace},
    readers::{self, *},
    rig::{Bench, PADDING, PUBLICATION, Rig},
};

/// The benchmark's payload in each type of schema. `jsonb` has `rank` first, so the binary ones must reorder it.
const SCHEMAS: [(&str, &str, &str); 3] = [
    (
        AVRO,
        "AVRO",
        r#"{"type": "record", "name": "Created",
            "fields": [{"name": "padding", "type": ["null", "string"]}, {"name": "rank", "type": "long"}]}"#,
    ),
    (
        PROTOBUF,
        "PROTOBUF",
        r#"syntax = "proto3"; message Created { string padding = 1; int64 rank = 2; }"#,
    ),
    (
        JSON_SCHEMA,
        "JSON",
        r#"{"type": "object", "properties": {"padding": {"type": "string"}, "rank": {"type": "integer"}},
            "additionalProperties": false}"#,
    ),
];

struct Backlog<'a> {
    rig: Rig<'a>,
    count: u32,
    /// Ends the names of its measures.
    name: String,
}

pub async fn compare(bench: &Bench) -> Result<()> {
    let mut peers = Peer::both(bench, Tuning::Throughput).await?;
    peers.extend(Peer::wanted(bench, SMALL, Tuning::Memory).await?);
    for batch in [1, 100] {
        let rig = Rig::with_backlog(bench, bench.events, batch, PADDING).await?;
        let backlog = Backlog { rig, count: bench.events, name: batch.to_string() };
        for peer in peers.iter().filter(|_| batch == 1) {
            // It warms the broker too.
            backlog.by_peer(peer).await?;
        }
        for _ in 0..bench.runs {
            for subject in
                [RELAY, EXACTLY_ONCE, TLS, REREAD].into_iter().filter(|it| bench.wants(it))
            {
                backlog.note(subject, backlog.by_relay(subject).await?);
            }
            for peer in &peers {
                backlog.note(peer.subject, backlog.by_peer(peer).await?);
            }
            backlog.without_kafka().await?;
        }
    }
    Ok(())
}

pub async fn scale(bench: &Bench) -> Result<()> {
    let (small, large) = (bench.events / 4, bench.events / 400);
    for (count, padding) in
        [(small, PADDING), (10 * small, PADDING), (large, 100_000), (10 * large, 100_000)]
    {
        let rig = Rig::with_backlog(bench, count, 1, padding).await?;
        let backlog = Backlog { rig, count, name: "scale".into() };
        let size = if padding == PADDING { "500 B" } else { "100 kB" };
        for _ in 0..bench.runs {
            backlog.note(&format!("{size}, {count} events"), backlog.by_relay(RELAY).await?);
        }
    }
    Ok(())
}

pub async fn encoded(bench: &Bench) -> Result<()> {
    let registry = Registry::shared().await?;
    for (_, kind, schema) in SCHEMAS {
        registry.register(kind, (kind, schema), &[]).await?;
    }
    let rig = Rig::with_backlog(bench, bench.events, 100, PADDING).await?;
    let backlog = Backlog { rig, count: bench.events, name: "schemas".into() };
    // It warms the broker.
    backlog.by_relay(RELAY).await?;
    for _ in 0..bench.runs {
        backlog.note(RELAY, backlog.by_relay(RELAY).await?);
        for (subject, kind, _) in SCHEMAS.into_iter().filter(|it| bench.wants(it.0)) {
            backlog.note(subject, backlog.with_schema(registry, kind).await?);
        }
    }
    Ok(())
}

impl Backlog<'_> {
    fn note(&self, subject: &str, (pace, memory): (Pace, f64)) {
        let Self { rig, name, .. } = self;
        rig.bench.note(&format!("rate {name}"), subject, pace.per_second.round());
        rig.bench.note(&format!("cpu {name}"), subject, pace.cpu_seconds_per_million);
        rig.bench.note(&format!("memory {name}"), subject, memory);
    }

    async fn watch(&self, pid: i32) -> Result<(Pace, f64)> {
        let pace =
            gauges::pace(&self.rig.bench.kafka, &self.rig.outbox.topic(), self.count, pid).await?;
        Ok((pace, gauges::peak_mebibytes(pid)?))
    }

    async fn by_relay(&self, subject: &str) -> Result<(Pace, f64)> {
        let rig = &self.rig;
        let slot = if subject == REREAD { rig.lose_slot().await? } else { rig.copy_slot().await? };
        let (began, relay) =
            (Instant::now(), Relay::start(&readers::pipeline(rig, subject, &slot)?)?);
        let mut figures = self.watch(relay.process().id()).await?;
        if subject == REREAD {
            // The new slot, the proof and the survey all come before the first record.
            figures.0.per_second = f64::from(self.count) / began.elapsed().as_secs_f64();
        }
        rig.check().await?.exactly_once()?;
        relay.terminate().await?;
        rig.clean_up(&slot).await?;
        Ok(figures)
    }

    /// The checker reads only JSON, so the records are counted.
    async fn with_schema(&self, registry: &Registry, subject: &str) -> Result<(Pace, f64)> {
        let (rig, slot) = (&self.rig, self.rig.copy_slot().await?);
        let relay = Relay::start(&readers::pipeline(rig, RELAY, &slot)?.spec(json!({
            "record": {"schema": {"subject": subject}},
            "kafka": {"schemaRegistry": {"url": {"value": registry.url()}}},
        })))?;
        let figures = self.watch(relay.process().id()).await?;
        relay.terminate().await?;
        let count = rig.bench.kafka.count(&rig.outbox.topic()).await?;
        ensure!(count == self.count as usize, "{count} records for {} events", self.count);
        rig.clean_up(&slot).await?;
        Ok(figures)
    }

    async fn by_peer(&self, peer: &Peer) -> Result<(Pace, f64)> {
        let slot = self.rig.copy_slot().await?;
        peer.read(&self.rig, &slot).await?;
        let figures = self.watch(peer.worker.process()?.id()).await?;
        peer.worker.remove(&slot).await?;
        self.rig.clean_up(&slot).await?;
        Ok(figures)
    }

    async fn without_kafka(&self) -> Result<()> {
        let Rig { bench, postgres, .. } = &self.rig;
        for subject in [RECVLOGICAL, SERVER].into_iter().filter(|it| bench.wants(it)) {
            let slot = self.rig.copy_slot().await?;
            let end: String = postgres.value("SELECT pg_current_wal_flush_lsn()::text").await?;
            let began = Instant::now();
            if subject == SERVER {
                let peek = format!(
                    "SET work_mem = '1GB'; SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
                        '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', '{PUBLICATION}')"
                );
                postgres.execute(&peek).await?;
            } else {
                let mut command = postgres.program(RECVLOGICAL);
                command.args([
                    "--start",
                    "--no-loop",
                    "--file=-",
                    "--slot",
                    &slot,
                    "--endpos",
                    &end,
                ]);
                command.args([
                    "-o",
                    "proto_version=1",
                    "-o",
                    &format!("publication_names={PUBLICATION}"),
                ]);
                command.arg(format!("--dbname={}?sslmode=disable", postgres.uri()));
                let status =
                    tokio::process::Command::from(command).stdout(Stdio::null()).status().await?;
                ensure!(status.success(), "pg_recvlogical ended with {status}");
            }
            let rate = f64::from(self.count) / began.elapsed().as_secs_f64();
            bench.note(&format!("rate {}", self.name), subject, rate.round());
            self.rig.clean_up(&slot).await?;
        }
        Ok(())
    }
}
