//! What the table and the relay ask of the database, and the write rate that the relay keeps up with.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::try_join_all;
use outbox_tests::*;
use tokio::time::sleep;

use crate::{
    gauges::{Tap, cpu_seconds, millis, precise_cpu_seconds, wal_bytes},
    rig::{Bench, PADDING, Rig},
};

const WRITERS: u32 = 2;
/// The events of one call.
const ROUND: u32 = 200;
const INSERTS: u32 = 50_000;
const IDLE: Duration = Duration::from_secs(15);

pub async fn measure(bench: &Bench) -> Result<()> {
    tables(bench).await?;
    let rig = Rig::new(bench).await?;
    let relay = Relay::start(&rig.manifest)?;
    relay.ready().await?;
    // The heartbeat is quick at first.
    sleep(IDLE / 3).await;
    for _ in 0..bench.runs {
        idle(&rig).await?;
    }
    for _ in 0..bench.runs {
        keep_up(&rig, "15,000 a second, 10 rows a transaction", 10, 15_000.0).await?;
        keep_up(&rig, "Flat out, 1 row a transaction", 1, f64::MAX).await?;
        keep_up(&rig, "Flat out, 100 rows a transaction", 100, f64::MAX).await?;
    }
    rig.check().await?.exactly_once()
}

async fn tables(bench: &Bench) -> Result<()> {
    for (subject, is_plain, has_journal) in [
        ("The table of `outbox.create`", false, true),
        ("The table of `outbox.create`, without its journal", false, false),
        ("A plain table with a uuid key", true, false),
    ] {
        let rig = Rig::new(bench).await?;
        let client = rig.postgres.client().await?;
        if !has_journal {
            client.batch_execute("DROP FUNCTION outbox_events_journal CASCADE").await?;
        }
        if is_plain {
            client.batch_execute("DROP TABLE outbox_events").await?;
            rig.outbox.create_plain_table(&client).await?;
        }
        let pid = client.query_one("SELECT pg_backend_pid()", &[]).await?.try_get(0)?;
        for _ in 0..bench.runs {
            for (batch, name) in [(1, "insert"), (100, "batch insert")] {
                let (cpu, wal) = (cpu_seconds(pid)?, wal_bytes(&client).await?);
                client.batch_execute(&rig.writing(INSERTS, batch, PADDING)).await?;
                let count = f64::from(INSERTS);
                bench.note(
                    &format!("{name} cpu"),
                    subject,
                    (cpu_seconds(pid)? - cpu) / count * 1e6,
                );
                bench.note(
                    &format!("{name} wal"),
                    subject,
                    (wal_bytes(&client).await? - wal) / count,
                );
            }
        }
    }
    Ok(())
}

async fn idle(rig: &Rig<'_>) -> Result<()> {
    let backends = "SELECT ARRAY(SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'outbox-relay%')";
    let pids: Vec<i32> = rig.postgres.value(backends).await?;
    let client = rig.postgres.superuser().await?;
    let cpu = || precise_cpu_seconds(&pids);
    let (cpu_before, wal) = (cpu()?, wal_bytes(&client).await?);
    sleep(IDLE).await;
    let seconds = IDLE.as_secs_f64();
    rig.bench.note("idle", "Database CPU, in % of a core", (cpu()? - cpu_before) * 100.0 / seconds);
    rig.bench.note("idle", "WAL, in bytes a second", (wal_bytes(&client).await? - wal) / seconds);
    Ok(())
}

/// Offers `rate` events a second for three seconds.
async fn keep_up(rig: &Rig<'_>, subject: &str, batch: u32, rate: f64) -> Result<()> {
    let statement = rig.writing(ROUND, batch, PADDING);
    let tap = Tap::new(&rig.bench.kafka, &rig.outbox.topic()).await?;
    let (began, written) = (Instant::now(), Cell::new(0.0));
    let write = |_| async {
        let client = rig.postgres.client().await?;
        while began.elapsed() < Duration::from_secs(3) {
            let due = written.replace(written.get() + f64::from(ROUND)) / rate;
            sleep(Duration::from_secs_f64(due).saturating_sub(began.elapsed())).await;
            client.batch_execute(&statement).await?;
        }
        anyhow::Ok(client)
    };
    let clients = try_join_all((0..WRITERS).map(write)).await?;
    let ended = Instant::now();
    let last = rig.outbox.insert(&clients[0], "last").await?;
    rig.bench.note("written", subject, (written.get() / (ended - began).as_secs_f64()).round());
    rig.bench.note("behind", subject, millis(tap.arrival(&last).await? - ended));
    Ok(())
}
