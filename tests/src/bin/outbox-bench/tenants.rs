//! What many tables on one slot cost, against one.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outbox_tests::*;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    gauges::{self, Tap, millis, precise_cpu_seconds},
    rig::{Bench, PADDING, Rig},
};

/// Longer than the pause between two looks at all tables.
const IDLE: Duration = Duration::from_secs(70);
const EVENTS_PER_TRANSACTION: u32 = 10;

pub async fn measure(bench: &Bench) -> Result<()> {
    for (count, subject) in [(1, "1 table"), (1000, "1000 tables")] {
        if bench.wants(subject) {
            run(bench, count, subject).await?;
        }
    }
    Ok(())
}

async fn run(bench: &Bench, count: u32, subject: &str) -> Result<()> {
    let rig = Rig::new(bench).await?;
    let Rig { postgres, outbox, .. } = &rig;
    let client = postgres.client().await?;
    postgres.drop_slot("base").await?;
    let table = |number: u32| Outbox { table: format!("tenant_{number}.outbox"), ..outbox.clone() };
    for number in 0..count {
        client.batch_execute(&format!("CREATE SCHEMA tenant_{number}")).await?;
        table(number).create_plain_table(&client).await?;
    }
    let manifest = rig.manifest.clone().patch(json!({
        "metadata": {"name": "tenants"},
        "spec": {
            "postgres": {"slot": "tenants", "publication": "tenants"},
            "outbox": {"table": null, "create": false, "tables": ["tenant_*.outbox"]},
        },
    }));
    let (began, relay) = (Instant::now(), Relay::start(&manifest)?);
    eventually("all tables are streamed", 10 * DEADLINE, || async {
        let status = relay.status().await?;
        ensure!(
            status.activity.flowing
                && status.tables.is_some_and(|it| it.streamed == i64::from(count))
        );
        Ok(())
    })
    .await?;
    bench.note("tenants first start", subject, began.elapsed().as_secs_f64());
    let inspected =
        "SELECT count(*) FROM outbox_operator.upkeep WHERE slot ^@ 'tenants inspection'";
    eventually("each table has had its first pass", 10 * DEADLINE, || async {
        ensure!(postgres.value::<i64>(inspected).await? == i64::from(count));
        Ok(())
    })
    .await?;
    postgres.execute("ANALYZE").await?;
    sleep(IDLE / 4).await;
    let backends = "SELECT ARRAY(SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'outbox-relay%')";
    let pids: Vec<i32> = postgres.value(backends).await?;
    let before = precise_cpu_seconds(&pids)?;
    sleep(IDLE).await;
    bench.note(
        "tenants idle",
        subject,
        (precise_cpu_seconds(&pids)? - before) * 100.0 / IDLE.as_secs_f64(),
    );
    let tap = Tap::new(&bench.kafka, &outbox.topic()).await?;
    for number in (count..).take(bench.runs) {
        client.batch_execute(&format!("BEGIN; CREATE SCHEMA tenant_{number}")).await?;
        table(number).create_plain_table(&client).await?;
        let id = table(number).insert(&client, "new").await?;
        client.batch_execute("COMMIT").await?;
        let began = Instant::now();
        bench.note("tenants join", subject, (tap.arrival(&id).await? - began).as_secs_f64());
    }
    relay.terminate().await?;

    for _ in 0..bench.runs {
        let (id, began) = (table(0).insert(&client, "first").await?, Instant::now());
        let relay = Relay::start(&manifest)?;
        bench.note("tenants start", subject, millis(tap.arrival(&id).await? - began));
        relay.terminate().await?;
    }
    drop(tap);

    let write = format!(
        "DO $$ BEGIN FOR n IN 1..{} LOOP
            EXECUTE format('INSERT INTO tenant_%s.outbox (id, aggregate_type, aggregate_id, event_type, payload)
                SELECT gen_random_uuid(), $1, $2 || n, ''Created'', jsonb_build_object(''padding'', repeat(''x'', {PADDING}))
                FROM generate_series(1, {EVENTS_PER_TRANSACTION}) n', n % {count}) USING '{}', n::text;
            COMMIT;
         END LOOP; END $$",
        bench.events / EVENTS_PER_TRANSACTION,
        outbox.aggregate_type
    );
    for _ in 0..bench.runs {
        bench.kafka.delete_topic(&outbox.topic()).await?;
        bench.kafka.create_topic(&outbox.topic(), crate::rig::PARTITIONS, &[]).await?;
        postgres.execute(&write).await?;
        postgres.execute("CHECKPOINT").await?;
        let relay = Relay::start(&manifest)?;
        let pace = gauges::pace(&rig, bench.events, relay.process().id()).await?;
        bench.note("tenants rate", subject, pace.per_second.round());
        bench.note("tenants memory", subject, gauges::peak_mebibytes(relay.process().id())?);
        relay.terminate().await?;
        ensure!(
            bench.kafka.count(&outbox.topic()).await? == bench.events as usize,
            "events were repeated"
        );
    }
    Ok(())
}
