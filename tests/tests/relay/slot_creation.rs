//! PostgreSQL can miss DDL that commits while it makes a slot, and then decodes as if that never happened.

use anyhow::Result;
use outbox_tests::*;
use serde_json::json;
use tokio_postgres::Client;

use crate::stage::*;

const PAST: &str = "CREATE TABLE past (LIKE outbox_events INCLUDING ALL EXCLUDING IDENTITY)";
const ATTACH: &str = "ALTER TABLE outbox_events ATTACH PARTITION past FOR VALUES FROM ('2001-01-01') TO ('2002-01-01')";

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
/// Gives the relay, and the transaction that the slot still waits for.
async fn begin_slot_across(stage: &Stage, ddl: &str) -> Result<(Relay, Client)> {
    let (first, first_blocks) = begin_writing(stage).await?;
    let relay = stage.start()?;
    stage.postgres.until(&first_blocks).await?;
    let (second, second_blocks) = begin_writing(stage).await?;
    stage.migrate(ddl).await?;
    first.batch_execute("COMMIT").await?;
    stage.postgres.until(&second_blocks).await?;
    stage.write(1).await?;
    Ok((relay, second))
}

async fn recover_across(stage: &Stage, ddl: &str) -> Result<Relay> {
    stage.stream_and_stop().await?;
    stage.postgres.drop_slot(SLOT).await?;
    let (relay, last) = begin_slot_across(stage, ddl).await?;
    last.batch_execute("COMMIT").await?;
    relay.ready().await?;
    Ok(relay)
}

#[tokio::test]
async fn delivery_outlasts_a_slot_that_fails_to_decode_a_new_table() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let relay = recover_across(&stage, "CREATE TABLE unrelated (n int)").await?;

        stage.migrate("INSERT INTO unrelated VALUES (1)").await?;
        relay.logged("could not map file").await?;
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
        stage.migrate(PAST).await?;
        let relay = recover_across(&stage, ATTACH).await?;

        the_past_is_streamed(&stage, &relay).await
    })
    .await
}

/// With a prefix the next try keeps the slot of the first, for the sake of its messages.
#[tokio::test]
async fn a_slot_is_not_kept_from_a_try_that_was_cut_short_before_it_was_checked() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.spec(json!({"outbox": {"messagePrefix": "outbox"}}));
        let lane = stage.kafka_lane().await?;
        lane.block();
        let relay = stage.start()?;
        stage.postgres.until("SELECT EXISTS (SELECT FROM pg_publication)").await?;
        relay.terminate().await?;
        lane.heal();
        stage.migrate(PAST).await?;

        let (relay, last) = begin_slot_across(&stage, ATTACH).await?;
        relay.freeze()?;
        last.batch_execute("COMMIT").await?;
        stage.postgres.until(&slot_is("confirmed_flush_lsn IS NOT NULL AND NOT active")).await?;
        relay.kill().await?;

        the_past_is_streamed(&stage, &stage.stream().await?).await
    })
    .await
}

async fn the_past_is_streamed(stage: &Stage, relay: &Relay) -> Result<()> {
    let insert = format!(
        "INSERT INTO outbox_events (created_at, aggregate_type, aggregate_id, event_type, payload)
         VALUES ('2001-06-01', '{}', 'key', 'Backdated', '{{}}')",
        stage.outbox.aggregate_type
    );
    stage.migrate(&insert).await?;
    stage.flows(relay).await?.at_least_once()
}
