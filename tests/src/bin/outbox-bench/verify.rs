//! What `verify` takes for a backlog that was just drained: time, the relay's memory and the database's disk.

use std::time::Instant;

use anyhow::{Result, ensure};
use outbox_tests::*;

use crate::{
    gauges,
    recovery::{PADDING, TEMPORARY_BYTES},
    rig::{Bench, Rig},
};

pub async fn measure(bench: &Bench, millions: u32, runs: usize) -> Result<()> {
    let (count, subject) = (millions * 1_000_000, &format!("{millions} million events"));
    let rig = Rig::with_backlog(bench, count, 100, PADDING).await?;
    let (began, relay) = (Instant::now(), Relay::start(&rig.manifest)?);
    gauges::pace(&rig, count, relay.process().id()).await?;
    let drain = began.elapsed();
    relay.terminate().await?;
    for run in 0..runs {
        let relay = Relay::start(&rig.manifest)?;
        relay.ready().await?;
        let before: i64 = rig.postgres.value(TEMPORARY_BYTES).await?;
        let task = format!(
            r#"INSERT INTO outbox_operator.tasks (slot, name, action)
                   VALUES ('base', '{run}', '{{"verify": {{"from": "1970-01-01T00:00:00Z"}}}}')"#
        );
        rig.postgres.execute(&task).await?;
        let has = |what| format!("SELECT {what} FROM outbox_operator.tasks WHERE name = '{run}'");
        // An idle relay looks for tasks every 5 s.
        rig.postgres.until(&has("phase <> 'Pending'")).await?;
        let (began, client) = (Instant::now(), rig.postgres.superuser().await?);
        eventually("verify has ended", 60 * DEADLINE, || async {
            ensure!(
                client.query_one(&has("phase <> 'Running'"), &[]).await?.get::<_, bool>(0),
                "it runs"
            );
            Ok(())
        })
        .await?;
        let (time, message) =
            (began.elapsed(), rig.postgres.value::<String>(&has("message")).await?);
        ensure!(
            message.contains(&format!(" {count}\n")) && message.contains("has all of these"),
            "{message}"
        );
        bench.note("verify rate", subject, (f64::from(count) / time.as_secs_f64()).round());
        bench.note("verify share", subject, (100.0 * drain.div_duration_f64(time)).round());
        bench.note("verify memory", subject, gauges::peak_mebibytes(relay.process().id())?);
        relay.terminate().await?;
        let scratch = rig.postgres.value::<i64>(TEMPORARY_BYTES).await? - before;
        bench.note("verify scratch", subject, (scratch >> 20) as f64);
    }
    rig.clean_up("base").await
}
