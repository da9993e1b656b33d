//! From the start of an insert to its arrival at a consumer, under a steady load.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use outbox_tests::*;

use crate::{
    gauges::{Tap, millis},
    readers::{self, *},
    rig::{Bench, PADDING, Rig},
};

const WRITERS: u32 = 4;

pub async fn compare(bench: &Bench) -> Result<()> {
    let peers = Peer::both(bench, Tuning::Latency).await?;
    if !peers.is_empty() {
        let (count, rig) = (bench.events / 2, Rig::new(bench).await?);
        rig.postgres.execute(&rig.writing(count, 1, PADDING)).await?;
        for peer in &peers {
            let slot = rig.copy_slot().await?;
            peer.read(&rig, &slot).await?;
            crate::gauges::pace(
                &bench.kafka,
                &rig.outbox.topic(),
                count,
                peer.worker.process()?.id(),
            )
            .await?;
            peer.worker.remove(&slot).await?;
            rig.clean_up(&slot).await?;
        }
    }
    for subject in [RELAY, EXACTLY_ONCE].into_iter().filter(|it| bench.wants(it)) {
        let rig = Rig::new(bench).await?;
        let relay = Relay::start(&readers::pipeline(&rig, subject, &rig.copy_slot().await?)?)?;
        relay.ready().await?;
        measure(&rig, subject).await?;
        rig.check().await?.exactly_once()?;
    }
    for peer in &peers {
        let rig = Rig::new(bench).await?;
        peer.read(&rig, "base").await?;
        peer.worker.streams(&rig.postgres, "base").await?;
        measure(&rig, peer.subject).await?;
        peer.worker.remove("base").await?;
    }
    Ok(())
}

async fn measure(rig: &Rig<'_>, subject: &str) -> Result<()> {
    let tap = Tap::new(&rig.bench.kafka, &rig.outbox.topic()).await?;
    // The first seconds warm the connections and the paths that small batches take.
    latencies(rig, &tap, 2000, Duration::from_secs(5)).await?;
    for _ in 0..rig.bench.runs {
        for (rate, seconds) in [(100, 6), (2000, 3)] {
            let all = latencies(rig, &tap, rate, Duration::from_secs(seconds)).await?;
            for percent in [50, 99] {
                rig.bench.note(
                    &format!("p{percent} {rate}"),
                    subject,
                    millis(all[all.len() * percent / 100]),
                );
            }
        }
    }
    Ok(())
}

/// In rising order.
async fn latencies(rig: &Rig<'_>, tap: &Tap, rate: u32, span: Duration) -> Result<Vec<Duration>> {
    let writers = (0..WRITERS).map(|_| write(rig, f64::from(rate / WRITERS), span));
    let mut all = Vec::new();
    for (id, sent) in try_join_all(writers).await?.concat() {
        all.push(tap.arrival(&id).await? - sent);
    }
    all.sort();
    Ok(all)
}

/// At random times, so that no reader's polling falls into step with them.
async fn write(rig: &Rig<'_>, rate: f64, span: Duration) -> Result<Vec<(String, Instant)>> {
    let client = rig.postgres.client().await?;
    let insert = format!(
        "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
         VALUES ('{}', pg_backend_pid() || '-' || (random() * 100)::int, 'Created',
            jsonb_build_object('rank', nextval('ranks'), 'padding', repeat('x', {PADDING})))
         RETURNING id::text",
        rig.outbox.aggregate_type
    );
    let (insert, mut sent) = (client.prepare(&insert).await?, Vec::new());
    let (began, mut due) = (Instant::now(), Duration::ZERO);
    while due < span {
        due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
        tokio::time::sleep_until((began + due).into()).await;
        let now = Instant::now();
        sent.push((client.query_one(&insert, &[]).await?.try_get(0)?, now));
    }
    Ok(sent)
}
