//! Whether the memory of one relay process levels off, while it has to make its connections and producers anew.

use std::time::{Duration, Instant};

use anyhow::Result;
use outbox_tests::*;
use serde_json::json;

use crate::{
    gauges::anonymous_mebibytes,
    rig::{Bench, PADDING, Rig, by_lane},
};

const MINUTES: u64 = 60;
const NOTED_EVERY_MINUTES: u64 = 10;
const PAUSE: Duration = Duration::from_secs(4);
const END_SESSIONS: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name LIKE 'outbox-relay%'";

pub async fn measure(bench: &Bench) -> Result<()> {
    let (rig, lane) = (Rig::new(bench).await?, bench.kafka.lane().await?);
    bench.kafka.configure_topic(&rig.outbox.topic(), "max.message.bytes", "300000").await?;
    let relay = Relay::start(&rig.manifest.clone().spec(by_lane(&lane)).spec(json!({
        "delivery": {"guarantee": "ExactlyOnce", "onBadEvent": "DeadLetter"},
    })))?;
    let (began, mut minute, mut highest) = (Instant::now(), 1, 0.0_f64);
    for turn in 0_u32.. {
        relay.ready().await?;
        rig.postgres.execute(&rig.writing(500, 10, PADDING)).await?;
        match turn % 4 {
            0 => rig.postgres.execute(END_SESSIONS).await?,
            1 => lane.cut(),
            2 => rig.postgres.drop_slot("base").await?,
            _ => rig.postgres.execute(&rig.writing(1, 1, 400_000)).await?,
        }
        rig.postgres.execute(&rig.writing(500, 10, PADDING)).await?;
        tokio::time::sleep(PAUSE).await;
        highest = highest.max(anonymous_mebibytes(relay.process().id())?);
        if began.elapsed().as_secs() >= 60 * minute {
            eprintln!("minute {minute}: {highest:.1} MiB after {turn} faults");
            if minute.is_multiple_of(NOTED_EVERY_MINUTES) {
                let subject =
                    format!("Highest in the {NOTED_EVERY_MINUTES} minutes up to minute {minute}");
                bench.note("churn memory", &subject, std::mem::take(&mut highest));
            }
            minute += 1;
        }
        if minute > MINUTES {
            break;
        }
    }
    relay.terminate().await
}
