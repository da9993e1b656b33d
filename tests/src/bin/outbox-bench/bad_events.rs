//! How fast events that Kafka refuses are parked, and how many good ones that repeats.

use std::time::Instant;

use anyhow::{Result, ensure};
use outbox_tests::*;
use serde_json::json;

use crate::{
    readers::{self, RELAY},
    rig::{Bench, Rig},
};

const EVENTS: u32 = 200_000;
const BAD: u32 = 2000;

pub async fn measure(bench: &Bench) -> Result<()> {
    for (flaw, limit, padding, hours_ahead) in [
        ("too large", "20000", 30_000, 0),
        ("too large by default", "1048588", 1_100_000, 0),
        ("2 h ahead", "1048588", 450, 2),
    ] {
        let subjects = [false, true].map(|recovers| {
            (format!("{flaw}, {}", if recovers { "recovering" } else { "streaming" }), recovers)
        });
        if !subjects.iter().any(|(subject, _)| bench.wants(subject)) {
            continue;
        }
        let rig = Rig::new(bench).await?;
        let write = format!(
            "DO $$ BEGIN FOR batch IN 1..{BAD} LOOP
                INSERT INTO outbox_events (created_at, aggregate_type, aggregate_id, event_type, payload)
                SELECT now() + interval '{hours_ahead} h' * (n = 50)::int, '{}', batch % 97 || '-' || n, 'Created',
                    jsonb_build_object('padding', repeat('x', CASE n WHEN 50 THEN {padding} ELSE 450 END))
                FROM generate_series(1, {EVENTS} / {BAD}) n;
                COMMIT;
             END LOOP; END $$",
            rig.outbox.aggregate_type
        );
        rig.postgres.execute(&write).await?;
        let (topic, client) = (rig.outbox.topic(), rig.postgres.superuser().await?);
        for (subject, recovers) in subjects.iter().filter(|(it, _)| bench.wants(it)) {
            bench.kafka.configure_topic(&topic, "max.message.bytes", limit).await?;
            let slot = if *recovers { rig.lose_slot().await? } else { rig.copy_slot().await? };
            let spec = json!({"delivery": {"onBadEvent": "DeadLetter"}, "record": {"timestampColumn": "created_at"}});
            let manifest = readers::pipeline(&rig, RELAY, &slot).spec(spec);
            let (began, relay) = (Instant::now(), Relay::start(&manifest)?);
            let parked =
                format!("SELECT count(*) FROM outbox_operator.dead_letters WHERE slot = '{slot}'");
            eventually("all are parked", 5 * DEADLINE, || async {
                let count: i64 = client.query_one(&parked, &[]).await?.try_get(0)?;
                ensure!(count == i64::from(BAD), "{count} are");
                Ok(())
            })
            .await?;
            bench.note(
                "parking rate",
                subject,
                (f64::from(BAD) / began.elapsed().as_secs_f64()).round(),
            );
            relay.measures("events_total", |count| count >= f64::from(EVENTS - BAD)).await?;
            relay.ready().await?;
            relay.terminate().await?;
            let repeats = bench.kafka.count(&topic).await? as f64 / f64::from(EVENTS - BAD) - 1.0;
            bench.note("parking repeats", subject, 100.0 * repeats);
            rig.clean_up(&slot).await?;
        }
    }
    Ok(())
}
