//! How long events wait when a relay starts, is replaced, or loses its primary.

use std::time::Instant;

use anyhow::Result;
use outbox_crds::status::Role;
use outbox_tests::*;
use serde_json::json;

use crate::{
    gauges::{Tap, millis},
    readers::*,
    rig::{Bench, Rig},
};

async fn write(rig: &Rig<'_>) -> Result<String> {
    rig.outbox.insert(&rig.postgres.superuser().await?, "key").await
}

/// From the start of the process to the arrival of an event that was waiting.
pub async fn start(bench: &Bench) -> Result<()> {
    for subject in [RELAY, EXACTLY_ONCE].into_iter().filter(|it| bench.wants(it)) {
        let rig = Rig::new(bench).await?;
        let manifest = pipeline(&rig, subject, &rig.copy_slot().await?);
        let tap = Tap::new(&bench.kafka, &rig.outbox.topic()).await?;
        // The first makes the pipeline's row.
        for run in 0..=bench.runs {
            let (id, began) = (write(&rig).await?, Instant::now());
            let relay = Relay::start(&manifest)?;
            let waited = tap.arrival(&id).await? - began;
            relay.terminate().await?;
            if run > 0 {
                bench.note("start", subject, millis(waited));
            }
        }
        rig.check().await?.exactly_once()?;
    }
    if bench.wants(TUNED) {
        let rig = Rig::new(bench).await?;
        let tap = Tap::new(&bench.kafka, &rig.outbox.topic()).await?;
        let mut worker = Tuning::Latency.worker(bench).await?;
        for run in 0..=bench.runs {
            let (id, began) = (write(&rig).await?, Instant::now());
            worker.start(&[&Tuning::Latency.connector(&rig, "base")])?;
            let waited = tap.arrival(&id).await? - began;
            worker.stop().await?;
            if run > 0 {
                bench.note("start", TUNED, millis(waited));
            }
        }
    }
    Ok(())
}

pub async fn measure(bench: &Bench) -> Result<()> {
    takeovers(bench).await?;
    for _ in 0..bench.runs {
        failover(bench, "A failover, with a synchronized slot", SlotSync::On).await?;
        failover(bench, "A failover, recovered from the table", SlotSync::Off).await?;
    }
    Ok(())
}

/// From the signal to the arrival of an event that only the standby can send.
async fn takeovers(bench: &Bench) -> Result<()> {
    let rig = Rig::new(bench).await?;
    let tap = Tap::new(&bench.kafka, &rig.outbox.topic()).await?;
    let mut leader = Relay::start(&rig.manifest)?;
    for fate in ["stopped", "killed", "frozen"].repeat(bench.runs) {
        leader.ready().await?;
        let standby = Relay::start(&rig.manifest)?;
        standby.role(Role::Follower).await?;
        tap.arrival(&write(&rig).await?).await?;
        let began = Instant::now();
        match fate {
            "stopped" => leader.terminate().await?,
            "killed" => leader.kill().await?,
            _ => leader.freeze()?,
        }
        let waited = tap.arrival(&write(&rig).await?).await? - began;
        bench.note("handover", &format!("The leader is {fate}"), millis(waited));
        leader = standby;
    }
    rig.check().await?.at_least_once()
}

/// From the end of the promotion to the arrival of the new primary's first event.
async fn failover(bench: &Bench, subject: &str, sync: SlotSync) -> Result<()> {
    let mut rig = Rig::new(bench).await?;
    let is_synced = matches!(sync, SlotSync::On);
    let standby = rig.postgres.standby("b", sync).await?;
    let uri = Postgres::uri_at(&[rig.postgres.address(), standby.address()]);
    let on_gap = if is_synced { "Halt" } else { "Recover" };
    let manifest = rig.manifest.clone().secret("shop-app", "uri", &uri);
    // No standby follows the new primary here, and by default its first event would wait 10 s for one.
    let spec = json!({"postgres": {"standbys": {"wait": "Never"}}, "delivery": {"onGap": on_gap}});
    let relay = Relay::start(&manifest.spec(spec))?;
    let tap = Tap::new(&bench.kafka, &rig.outbox.topic()).await?;
    tap.arrival(&write(&rig).await?).await?;
    if is_synced {
        standby.has_copy_of("base", &rig.postgres).await?;
    }
    standby.caught_up_with(&rig.postgres).await?;

    rig.postgres.crash().await?;
    standby.promote().await?;
    let began = Instant::now();
    rig.postgres = standby;
    bench.note("handover", subject, millis(tap.arrival(&write(&rig).await?).await? - began));
    relay.terminate().await?;
    rig.check().await?.at_least_once()
}
