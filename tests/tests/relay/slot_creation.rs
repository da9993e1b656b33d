//! PostgreSQL can miss DDL that commits while it makes a slot, and then decodes as if that never happened.

use anyhow::Result;
use outbox_tests::*;
use tokio_postgres::Client;

use crate::stage::*;

async fn begin_writing(stage: &Stage) -> Result<(Client, String)> {
    let client = stage.postgres.client().await?;
    client.batch_execute("BEGIN; SELECT pg_current_xact_id()").await?;
    let pid: i32 = client.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
    let blocks = format!(
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE {pid} = ANY (pg_blocking_pids(pid)))"
    );
    Ok((client, blocks))
}

/// A new slot waits twice for the transactions that are open. `ddl` commits in the first wait, behind an older
/// transaction, and a write in the second fixes the slot's view of the catalog.
async fn recover_across(stage: &Stage, ddl: &str) -> Result<Relay> {
    stage.stream_and_stop().await?;
    stage
        .postgres
        .execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
        .await?;
    let (first, first_blocks) = begin_writing(stage).await?;
    let relay = stage.start()?;
    stage.postgres.until(&first_blocks).await?;
    let (second, second_blocks) = begin_writing(stage).await?;
    stage.migrate(ddl).await?;
    first.batch_execute("COMMIT").await?;
    stage.postgres.until(&second_blocks).await?;
    stage.write(1).await?;
    second.batch_execute("COMMIT").await?;
    relay.ready().await?;
    Ok(relay)
}

#[tokio::test]
async fn a_slot_that_cannot_decode_a_new_table_is_replaced() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let relay = recover_across(&stage, "CREATE TABLE unrelated (n int)").await?;

        stage.migrate("INSERT INTO unrelated VALUES (1)").await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_partition_that_is_attached_meanwhile_is_streamed() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        stage.stream_and_stop().await?;
        stage.migrate("CREATE TABLE past (LIKE outbox_events INCLUDING ALL EXCLUDING IDENTITY)").await?;
        let attach = "ALTER TABLE outbox_events ATTACH PARTITION past FOR VALUES FROM ('2001-01-01') TO ('2002-01-01')";
        let relay = recover_across(&stage, attach).await?;

        let insert = format!(
            "INSERT INTO outbox_events (created_at, aggregate_type, aggregate_id, event_type, payload)
             VALUES ('2001-06-01', '{}', 'key', 'Backdated', '{{}}')",
            stage.outbox.aggregate_type
        );
        stage.migrate(&insert).await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}
