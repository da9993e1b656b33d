//! What a large recovery takes: time, the relay's memory and the database's disk.

use std::time::Instant;

use anyhow::{Result, ensure};
use outbox_tests::*;

use crate::{
    gauges,
    readers::{self, REREAD},
    rig::{Bench, Rig},
};

/// Makes a row of about 250 bytes. The shorter the rows, the more the sorting counts.
pub const PADDING: u32 = 50;
pub const TEMPORARY_BYTES: &str = "SELECT temp_bytes FROM pg_stat_database WHERE datname = 'app'";

pub async fn measure(bench: &Bench) -> Result<()> {
    for (count, batch, subject) in [
        (1_000_000, 1, "1 million rows, 1 a transaction"),
        (1_000_000, 100, "1 million rows, 100 a transaction"),
        (10_000_000, 100, "10 million rows, 100 a transaction"),
    ] {
        if !bench.wants(subject) {
            continue;
        }
        let rig = Rig::with_backlog(bench, count, batch, PADDING).await?;
        let topic = rig.outbox.topic();
        for _ in 0..if count > 1_000_000 { 1 } else { bench.runs } {
            let (slot, before) =
                (rig.lose_slot().await?, rig.postgres.value::<i64>(TEMPORARY_BYTES).await?);
            let (began, relay) =
                (Instant::now(), Relay::start(&readers::pipeline(&rig, REREAD, &slot))?);
            gauges::pace(&rig, count, relay.process().id()).await?;
            bench.note(
                "recovery rate",
                subject,
                (f64::from(count) / began.elapsed().as_secs_f64()).round(),
            );
            bench.note("recovery memory", subject, gauges::peak_mebibytes(relay.process().id())?);
            relay.ready().await?;
            relay.terminate().await?;
            ensure!(bench.kafka.count(&topic).await? == count as usize, "events were repeated");
            rig.clean_up(&slot).await?;
            let scratch = rig.postgres.value::<i64>(TEMPORARY_BYTES).await? - before;
            bench.note("recovery scratch", subject, (scratch >> 20) as f64);
        }
    }
    Ok(())
}
