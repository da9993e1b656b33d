//! From the start of an insert to its arrival at a consumer, under a steady load.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use outbox_tests::*;
use tokio_postgres::{Client, Statement};

use crate::{
    gauges::{Tap, millis},
    readers::{self, *},
    rig::{Bench, PADDING, Rig},
    writers::{self, Produce},
};

const WRITERS: u32 = 4;
/// Until a JVM has compiled the paths that small batches take, its compiler has one of the cores.
pub const JVM_WARMING: Duration = Duration::from_secs(25);

pub async fn compare(bench: &Bench) -> Result<()> {
    let peers = Peer::both(bench, Tuning::Latency).await?;
    if !peers.is_empty() {
        let (count, rig) = (bench.events / 2, Rig::new(bench).await?);
        rig.postgres.execute(&rig.writing(count, 1, PADDING)).await?;
        for peer in &peers {
            let slot = rig.copy_slot().await?;
            peer.read(&rig, &slot).await?;
            crate::gauges::pace(&rig, count, peer.worker.process()?.id()).await?;
            peer.worker.remove(&slot).await?;
            rig.clean_up(&slot).await?;
        }
    }
    let bare = Rig::new(bench).await?;
    let writers =
        [(BROKER, writers::plain(&bare)?), (TRANSACTIONAL, writers::transactional(&bare)?)];
    for (_, produce) in &writers {
        warm(&bare, Some(produce), JVM_WARMING).await?;
    }
    let (mut relays, mut connectors) = (Vec::new(), Vec::new());
    for subject in [RELAY, EXACTLY_ONCE].into_iter().filter(|it| bench.wants(it)) {
        let rig = Rig::new(bench).await?;
        relays.push((subject, readers::pipeline(&rig, subject, &rig.copy_slot().await?), rig));
    }
    for peer in &peers {
        connectors.push((peer, Rig::new(bench).await?));
    }
    // They take turns, since the machine's speed drifts and the broker goes on warming.
    for run in 0..bench.runs {
        for (peer, rig) in &connectors {
            peer.read(rig, "base").await?;
            peer.worker.streams(&rig.postgres, "base").await?;
            if run == 0 && peer.subject == TUNED {
                warm(rig, None, JVM_WARMING).await?;
            }
            measure(rig, peer.subject, None).await?;
            peer.worker.remove("base").await?;
        }
        for (subject, manifest, rig) in &relays {
            let relay = Relay::start(manifest)?;
            relay.ready().await?;
            measure(rig, subject, None).await?;
            rig.check().await?.exactly_once()?;
            relay.terminate().await?;
        }
        for (subject, produce) in writers.iter().filter(|(subject, _)| bench.wants(subject)) {
            measure(&bare, subject, Some(produce)).await?;
        }
    }
    Ok(())
}

pub async fn warm(rig: &Rig<'_>, direct: Option<&Produce>, span: Duration) -> Result<Tap> {
    let tap = Tap::new(&rig.bench.kafka, &rig.outbox.topic()).await?;
    latencies(rig, &tap, direct, 2000, span).await?;
    Ok(tap)
}

async fn measure(rig: &Rig<'_>, subject: &str, direct: Option<&Produce>) -> Result<()> {
    let tap = warm(rig, direct, Duration::from_secs(3)).await?;
    // These are compared by their p99, which needs many events to be steady.
    let seconds = if [RELAY, BROKER, TUNED].contains(&subject) { [60, 20] } else { [10, 3] };
    for (rate, seconds) in [100, 2000].into_iter().zip(seconds) {
        let all = latencies(rig, &tap, direct, rate, Duration::from_secs(seconds)).await?;
        for percent in [50, 99] {
            let latency = millis(all[all.len() * percent / 100]);
            rig.bench.note(&format!("p{percent} {rate}"), subject, latency);
        }
    }
    Ok(())
}

/// In rising order.
pub async fn latencies(
    rig: &Rig<'_>,
    tap: &Tap,
    direct: Option<&Produce>,
    rate: u32,
    span: Duration,
) -> Result<Vec<Duration>> {
    // A backend's start and end take milliseconds of a core, so none falls among the events.
    let writers = try_join_all((0..WRITERS).map(|_| Writer::connect(rig, tap, direct))).await?;
    let writing = writers.iter().map(|writer| writer.write(f64::from(rate / WRITERS), span));
    let mut all = Vec::new();
    for (id, sent) in try_join_all(writing).await?.concat() {
        all.push(tap.arrival(&id).await? - sent);
    }
    all.sort();
    Ok(all)
}

struct Writer<'a> {
    client: Client,
    insert: Statement,
    direct: Option<&'a Produce>,
}

impl<'a> Writer<'a> {
    /// Also sends one event, for which the backend fills its caches.
    async fn connect(rig: &Rig<'_>, tap: &Tap, direct: Option<&'a Produce>) -> Result<Self> {
        let client = rig.postgres.client().await?;
        let insert = format!(
            "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
             VALUES ('{}', pg_backend_pid() || '-' || (random() * 100)::int, 'Created',
                jsonb_build_object('rank', nextval('ranks'), 'padding', repeat('x', {PADDING})))
             RETURNING id::text",
            rig.outbox.aggregate_type
        );
        let writer = Self { insert: client.prepare(&insert).await?, client, direct };
        tap.arrival(&writer.write_one().await?).await?;
        Ok(writer)
    }

    /// Gives the event's id.
    async fn write_one(&self) -> Result<String> {
        let id: String = self.client.query_one(&self.insert, &[]).await?.try_get(0)?;
        self.direct.map_or(Ok(()), |produce| produce(&id))?;
        Ok(id)
    }

    /// At random times, so that no reader's polling falls into step with them.
    async fn write(&self, rate: f64, span: Duration) -> Result<Vec<(String, Instant)>> {
        let (began, mut due, mut sent) = (Instant::now(), Duration::ZERO, Vec::new());
        while due < span {
            due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
            tokio::time::sleep_until((began + due).into()).await;
            let now = Instant::now();
            sent.push((self.write_one().await?, now));
        }
        Ok(sent)
    }
}
