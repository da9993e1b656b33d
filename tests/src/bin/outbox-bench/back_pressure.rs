//! How much of a quota or a slow link the relay uses.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use outbox_tests::*;
use serde_json::json;

use crate::rig::{Bench, PADDING, Rig, by_lane};

const BYTES_PER_SECOND: u32 = 100_000;
/// A quota lets a first burst through, so that is left out.
const SETTLING: Duration = Duration::from_secs(20);
const SPAN: Duration = Duration::from_secs(100);

pub async fn measure(bench: &Bench) -> Result<()> {
    let cases = ["AtLeastOnce", "ExactlyOnce"]
        .map(|guarantee| [(guarantee, true), (guarantee, false)])
        .concat();
    // They wait nearly all of the time, so they can run together.
    try_join_all(cases.iter().map(|(guarantee, by_quota)| run(bench, guarantee, *by_quota)))
        .await?;
    Ok(())
}

async fn run(bench: &Bench, guarantee: &str, by_quota: bool) -> Result<()> {
    let subject =
        format!("`{guarantee}` behind a {}", if by_quota { "quota" } else { "slow link" });
    if !bench.wants(&subject) {
        return Ok(());
    }
    let (rig, client_id) = (Rig::with_backlog(bench, 40_000, 1, PADDING).await?, unique("client"));
    let lane = bench.kafka.lane().await?;
    match by_quota {
        true => bench.kafka.set_quota(&client_id, Some(BYTES_PER_SECOND)).await?,
        false => lane.throttle(BYTES_PER_SECOND),
    }
    let relay = Relay::start(&rig.manifest.clone().spec(by_lane(&lane)).spec(json!({
        "kafka": {"producer": {"client.id": client_id}},
        "delivery": {"guarantee": guarantee},
    })))?;
    relay.ready().await?;
    let (began, mut first, mut last, mut was_ready, mut falls) =
        (Instant::now(), None, None, true, 0);
    while began.elapsed() < SETTLING + SPAN {
        tokio::time::sleep(Duration::from_millis(250)).await;
        let is_ready = relay.status().await?.activity.flowing;
        falls += u32::from(std::mem::replace(&mut was_ready, is_ready) && !is_ready);
        let bytes = relay.metric("event_bytes_total").await?;
        if began.elapsed() >= SETTLING && last.is_none_or(|(_, before)| before != bytes) {
            // The first that counts is a rise, as the last is.
            first = first.or(last.map(|_| (Instant::now(), bytes)));
            last = Some((Instant::now(), bytes));
        }
    }
    let rate =
        first.zip(last).map_or(0.0, |(from, to)| (to.1 - from.1) / (to.0 - from.0).as_secs_f64());
    bench.note("allowed share", &subject, 100.0 * rate / f64::from(BYTES_PER_SECOND));
    bench.note("not ready", &subject, falls.into());
    relay.kill().await
}
