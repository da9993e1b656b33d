//! How fast each reader gets a backlog into Kafka, and at what cost.

use std::{process::Stdio, time::Instant};

use anyhow::{Result, ensure};
use outbox_tests::*;

use crate::{
    gauges::{self, Pace},
    readers::{self, *},
    rig::{Bench, PADDING, PUBLICATION, Rig},
};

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
