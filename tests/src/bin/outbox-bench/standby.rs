//! What it costs to hold each event until a standby has it.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use outbox_tests::*;
use serde_json::json;

use crate::{
    gauges::{millis, precise_cpu_seconds},
    latency::{JVM_WARMING, latencies, warm},
    rig::{Bench, Rig},
};

const IDLE_CONNECTIONS: usize = 500;
const SPAN: Duration = Duration::from_secs(5);
/// The relay's backends other than the WAL sender, whose work does not depend on the wait.
const SESSIONS: &str = "SELECT ARRAY(SELECT pid FROM pg_stat_activity
    WHERE application_name LIKE 'outbox-relay%' AND backend_type = 'client backend')";

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut rig = Rig::new(bench).await?;
    rig.postgres.set("max_connections", &(IDLE_CONNECTIONS + 100).to_string()).await?;
    rig.postgres.restart().await?;
    let _standby = rig.postgres.standby("b", SlotSync::Off).await?;
    let mut idle = Vec::new();
    while idle.len() < IDLE_CONNECTIONS {
        idle.extend(try_join_all((0..10).map(|_| rig.postgres.client())).await?);
    }
    let subjects = [("`wait: Auto`", json!({})), ("`wait: Never`", json!({"wait": "Never"}))];
    let mut warming = JVM_WARMING;
    for _ in 0..bench.runs {
        for (subject, standbys) in subjects.iter().filter(|(subject, _)| bench.wants(subject)) {
            let spec = json!({"postgres": {"standbys": standbys}});
            let relay = Relay::start(&rig.manifest.clone().spec(spec))?;
            relay.ready().await?;
            let tap = warm(&rig, None, std::mem::replace(&mut warming, SPAN / 2)).await?;
            let pids: Vec<i32> = rig.postgres.value(SESSIONS).await?;
            for rate in [2000, 100] {
                let (began, before) = (Instant::now(), precise_cpu_seconds(&pids)?);
                let all = latencies(&rig, &tap, None, rate, SPAN).await?;
                let share = (precise_cpu_seconds(&pids)? - before) / began.elapsed().as_secs_f64();
                bench.note(&format!("standby cpu {rate}"), subject, share * 100.0);
                bench.note(&format!("standby p50 {rate}"), subject, millis(all[all.len() / 2]));
            }
            relay.terminate().await?;
        }
    }
    rig.check().await?.exactly_once()
}
