//! How closely the slot follows Kafka while a backlog is drained.

use std::time::{Duration, Instant};

use anyhow::Result;
use outbox_tests::*;

use crate::{
    gauges::EndOffsets,
    readers::{self, EXACTLY_ONCE, RELAY},
    rig::{Bench, PADDING, Rig, by_lane},
};

/// The backlog is written in this many parts, with a record of the running transactions after each.
const PARTS: u32 = 40;
/// A server writes that record this often, and `restart_lsn` can move only from one to another.
const SECONDS_PER_PART: f64 = 15.0;
/// Makes the drain last for half a minute, which is 20 times as fast as the backlog is taken to have been written.
const LINK_BYTES_PER_EVENT: u32 = 20;

pub async fn measure(bench: &Bench) -> Result<()> {
    let rig = Rig::new(bench).await?;
    let start = rig.postgres.wal_position().await?;
    for _ in 0..PARTS {
        rig.postgres.execute(&rig.writing(bench.events / PARTS, 100, PADDING)).await?;
        rig.postgres.execute("SELECT pg_log_standby_snapshot()").await?;
    }
    let (end, total) = (rig.postgres.wal_position().await?, f64::from(bench.events));
    let (client, lane) = (rig.postgres.superuser().await?, bench.kafka.lane().await?);
    lane.throttle(bench.events * LINK_BYTES_PER_EVENT);
    for subject in [RELAY, EXACTLY_ONCE].into_iter().filter(|it| bench.wants(it)) {
        let (slot, ends) =
            (rig.copy_slot().await?, EndOffsets::new(&bench.kafka, &rig.outbox.topic())?);
        let relay = Relay::start(&readers::pipeline(&rig, subject, &slot).spec(by_lane(&lane)))?;
        let share = |column| {
            format!("greatest(({column} - '{start}') / ('{end}'::pg_lsn - '{start}'), 0)::float8")
        };
        let shares = format!(
            "SELECT {}, {} FROM pg_replication_slots WHERE slot_name = '{slot}'",
            share("confirmed_flush_lsn"),
            share("restart_lsn")
        );
        // When Kafka had which share of the backlog.
        let mut history: Vec<(Instant, f64)> = Vec::new();
        let (mut confirmed_lag, mut restart_lag) = (Duration::ZERO, 0.0_f64);
        while history.last().is_none_or(|(_, sent)| *sent < 1.0) {
            tokio::time::sleep(Duration::from_millis(100)).await;
            history.push((Instant::now(), ends.read().await? / total));
            let row = client.query_one(&shares, &[]).await?;
            let (confirmed, restart): (f64, f64) = (row.try_get(0)?, row.try_get(1)?);
            let passed_at = history.iter().find(|(_, sent)| *sent > confirmed);
            confirmed_lag =
                confirmed_lag.max(passed_at.map_or(Duration::ZERO, |(at, _)| at.elapsed()));
            restart_lag =
                restart_lag.max((confirmed - restart) * f64::from(PARTS) * SECONDS_PER_PART);
        }
        bench.note("wal confirmed", subject, confirmed_lag.as_secs_f64());
        bench.note("wal restart", subject, restart_lag);
        relay.terminate().await?;
        rig.clean_up(&slot).await?;
    }
    Ok(())
}
