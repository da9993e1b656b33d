//! What one call of PostgreSQL's SQL interface to a slot costs at worst. docs/internals/reading.md has the conclusion.

use std::time::Instant;

use anyhow::Result;

use crate::{
    gauges::{millis, wal_bytes},
    recovery::TEMPORARY_BYTES,
    rig::{Bench, PADDING, PUBLICATION, Rig},
};

/// Counts the first `changes` of a slot, or all.
pub fn peek(slot: &str, changes: Option<u32>) -> String {
    let changes = changes.map_or("NULL".into(), |count| count.to_string());
    format!(
        "SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
            '{slot}', NULL, {changes}, 'proto_version', '1', 'publication_names', '{PUBLICATION}')"
    )
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let rig = Rig::new(bench).await?;
    let (postgres, client) = (&rig.postgres, rig.postgres.client().await?);
    let advance = "SELECT pg_replication_slot_advance('base', pg_current_wal_flush_lsn())";

    let before = wal_bytes(&client).await?;
    let insert = "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
        SELECT 'a', 'b', 'c', to_jsonb(repeat('x', 1000000)) FROM generate_series(1, 500)";
    client.batch_execute(insert).await?;
    let wal = wal_bytes(&client).await? - before;
    bench.note(
        "query",
        "WAL of a transaction with 500 compressible payloads, MiB",
        wal / f64::from(1 << 20),
    );
    postgres.execute(&peek("base", Some(1))).await?;
    postgres.until(&format!("SELECT ({TEMPORARY_BYTES}) > 0")).await?;
    let file = postgres.value::<i64>(TEMPORARY_BYTES).await? >> 20;
    bench.note("query", "Temporary file of a call for its first change, MiB", file as f64);

    let long = postgres.client().await?;
    long.batch_execute("BEGIN; CREATE TABLE held ()").await?;
    client.batch_execute(&rig.writing(bench.events, 100, PADDING)).await?;
    postgres.execute(advance).await?;
    client.batch_execute(&rig.writing(1000, 100, PADDING)).await?;
    let began = Instant::now();
    postgres.execute(&peek("base", None)).await?;
    let subject = format!(
        "A call for 1,000 events while a transaction from {} events ago is open, ms",
        bench.events
    );
    bench.note("query", &subject, millis(began.elapsed()));
    Ok(())
}
