//! How fast each reader gets a backlog into Kafka, and at what cost.

use std::{net::SocketAddr, time::Instant};

use anyhow::{Result, ensure};
use outbox_tests::*;
use serde_json::json;

use crate::{
    gauges::{self, Pace},
    network::Link,
    query,
    readers::{self, *},
    rig::{Bench, PADDING, Rig},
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

/// Commits transactions to a table that is no outbox, with nine times the WAL of `count` events.
const WRITE_OTHERS: &str = "
    CREATE TABLE ledger (account int, amount bigint, note text);
    CREATE PROCEDURE write_others(count int) LANGUAGE plpgsql AS $$
    BEGIN
        FOR done IN 1..count LOOP
            INSERT INTO ledger SELECT n, done, repeat('x', 900) FROM generate_series(1, 10) n;
            COMMIT;
        END LOOP;
    END $$";
/// The busy database has events and other writes in this many turns.
const TURNS: u32 = 500;
const WARMING_DRAINS: u32 = 4;

struct Backlog<'a> {
    rig: Rig<'a>,
    count: u32,
    /// Ends the names of its measures.
    name: String,
    /// Where the readers reach the database.
    address: SocketAddr,
}

/// The main case, and then the relay beside tuned Debezium in the others.
pub async fn compare(bench: &Bench) -> Result<()> {
    let mut peers = Peer::both(bench, Tuning::Throughput).await?;
    peers.extend(Peer::wanted(bench, SMALL, Tuning::Memory).await?);
    let tuned = peers.iter().find(|peer| peer.subject == TUNED);
    for (turn, batch) in bench.rows.iter().copied().enumerate() {
        let rig = Rig::with_backlog(bench, bench.events, batch, PADDING).await?;
        let mut backlog = Backlog::new(rig, bench.events, &batch.to_string());
        // The small heap is there for its memory, which one kind of backlog shows.
        let peers = Vec::from_iter(peers.iter().filter(|peer| peer.subject != SMALL || turn == 0));
        for peer in peers.iter().filter(|_| turn == 0) {
            backlog.by_peer(peer).await?;
        }
        if turn == 0 {
            backlog.warm_up(tuned).await?;
        }
        for _ in (0..bench.runs).filter(|_| bench.wants_case(MAIN_CASE)) {
            for subject in [RELAY, EXACTLY_ONCE, REREAD].into_iter().filter(|it| bench.wants(it)) {
                backlog.note(subject, backlog.by_relay(subject).await?);
            }
            for peer in &peers {
                backlog.note(peer.subject, backlog.by_peer(peer).await?);
            }
            backlog.without_kafka().await?;
        }

        let near = backlog.address;
        let at = |link: Link| SocketAddr::from((link.address(), near.port()));
        let sidecar = Proxy::start(at(Link::REGION))?;
        for (case, address) in
            [(ZONE, at(Link::ZONE)), (REGION, at(Link::REGION)), (SIDECAR, sidecar.address())]
        {
            backlog.address = address;
            backlog.duel(case, batch, tuned).await?;
        }
        if bench.wants_case(STANDBY) {
            let _standby = backlog.rig.postgres.standby("b", SlotSync::Off).await?;
            nix::unistd::sync();
            backlog.address = near;
            backlog.duel(STANDBY, batch, tuned).await?;
        }
        drop(backlog);
        if bench.wants_case(BUSY) {
            Backlog::among_other_writes(bench, batch).await?.duel(BUSY, batch, tuned).await?;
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
        let backlog = Backlog::new(rig, count, "scale");
        let size = if padding == PADDING { "500 B" } else { "100 kB" };
        backlog.note(&format!("{size}, {count} events"), backlog.by_relay(RELAY).await?);
    }
    Ok(())
}

pub async fn encoded(bench: &Bench) -> Result<()> {
    let registry = Registry::shared().await?;
    for (_, kind, schema) in SCHEMAS {
        registry.register(kind, (kind, schema), &[]).await?;
    }
    let rig = Rig::with_backlog(bench, bench.events, 100, PADDING).await?;
    let backlog = Backlog::new(rig, bench.events, "schemas");
    backlog.warm_up(None).await?;
    for _ in 0..bench.runs {
        backlog.note(RELAY, backlog.by_relay(RELAY).await?);
        for (subject, kind, _) in SCHEMAS.into_iter().filter(|it| bench.wants(it.0)) {
            backlog.note(subject, backlog.with_schema(registry, kind).await?);
        }
    }
    Ok(())
}

impl<'a> Backlog<'a> {
    fn new(rig: Rig<'a>, count: u32, name: &str) -> Self {
        Self { address: rig.postgres.address(), rig, count, name: name.into() }
    }

    async fn among_other_writes(bench: &'a Bench, batch: u32) -> Result<Self> {
        let (rig, each) = (Rig::new(bench).await?, bench.events / 3 / TURNS / batch * batch);
        let client = rig.postgres.client().await?;
        client.batch_execute(WRITE_OTHERS).await?;
        let (mut of_events, mut of_others) = (0.0, 0.0);
        for _ in 0..TURNS {
            for (statement, bytes) in [
                (rig.writing(each, batch, PADDING), &mut of_events),
                (format!("CALL write_others({each})"), &mut of_others),
            ] {
                *bytes -= gauges::wal_bytes(&client).await?;
                client.batch_execute(&statement).await?;
                *bytes += gauges::wal_bytes(&client).await?;
            }
        }
        bench.note("busy share", &batch.to_string(), 100.0 * of_others / (of_events + of_others));
        rig.settle().await?;
        Ok(Self::new(rig, each * TURNS, ""))
    }

    /// Until the broker and `peer` have compiled their paths, their compilers take processor time from whoever reads.
    async fn warm_up(&self, peer: Option<&Peer>) -> Result<()> {
        for _ in 0..WARMING_DRAINS {
            self.by_relay(RELAY).await?;
            if let Some(peer) = peer {
                self.by_peer(peer).await?;
            }
        }
        Ok(())
    }

    /// The relay and `peer` in turn, under the name of the `case`.
    async fn duel(&self, case: &str, batch: u32, peer: Option<&Peer>) -> Result<()> {
        let bench = self.rig.bench;
        let note = |subject: &str, (pace, _): (Pace, f64)| {
            bench.note(&format!("{subject} {batch}"), case, pace.per_second.round())
        };
        for _ in (0..bench.runs).filter(|_| bench.wants_case(case)) {
            note(RELAY, self.by_relay(RELAY).await?);
            if let Some(peer) = peer {
                note(TUNED, self.by_peer(peer).await?);
            }
        }
        Ok(())
    }

    fn note(&self, subject: &str, (pace, memory): (Pace, f64)) {
        let Self { rig, name, .. } = self;
        rig.bench.note(&format!("rate {name}"), subject, pace.per_second.round());
        rig.bench.note(&format!("cpu {name}"), subject, pace.cpu_micros_per_event[0]);
        rig.bench.note(&format!("database cpu {name}"), subject, pace.cpu_micros_per_event[1]);
        rig.bench.note(&format!("memory {name}"), subject, memory);
    }

    async fn watch(&self, pid: i32) -> Result<(Pace, f64)> {
        let pace = gauges::pace(&self.rig, self.count, pid).await?;
        Ok((pace, gauges::peak_mebibytes(pid)?))
    }

    async fn by_relay(&self, subject: &str) -> Result<(Pace, f64)> {
        let rig = &self.rig;
        let slot = if subject == REREAD { rig.lose_slot().await? } else { rig.copy_slot().await? };
        let manifest = readers::pipeline(rig, subject, &slot).secret(
            "shop-app",
            "uri",
            &Postgres::uri_at(&[self.address]),
        );
        let (began, relay) = (Instant::now(), Relay::start(&manifest)?);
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
        let relay = Relay::start(&readers::pipeline(rig, RELAY, &slot).spec(json!({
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
        peer.read_at(&self.rig, &slot, self.address).await?;
        let figures = self.watch(peer.worker.process()?.id()).await?;
        peer.worker.remove(&slot).await?;
        self.rig.clean_up(&slot).await?;
        Ok(figures)
    }

    async fn without_kafka(&self) -> Result<()> {
        let Rig { bench, postgres, .. } = &self.rig;
        if !bench.wants(SERVER) {
            return Ok(());
        }
        let (slot, began) = (self.rig.copy_slot().await?, Instant::now());
        let peek = format!("SET work_mem = '1GB'; {}", query::peek(&slot, None));
        postgres.execute(&peek).await?;
        let rate = f64::from(self.count) / began.elapsed().as_secs_f64();
        bench.note(&format!("rate {}", self.name), SERVER, rate.round());
        self.rig.clean_up(&slot).await
    }
}
