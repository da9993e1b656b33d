//! A slot that was made for two-phase decoding is refused, and the remedy loses nothing.

use anyhow::{Context, Result};
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

async fn adopting(max_prepared_transactions: &str) -> Result<Stage> {
    let settings = [("max_prepared_transactions", max_prepared_transactions)];
    let mut stage = Stage::with_settings(NEWEST_POSTGRES, Table::Own, &settings).await?;
    stage.spec(json!({"postgres": {"adopt": true}}));
    stage.migrate(&format!("CREATE PUBLICATION {SLOT} FOR TABLE outbox_events")).await?;
    let slot =
        format!("SELECT pg_create_logical_replication_slot('{SLOT}', 'pgoutput', false, true)");
    stage.migrate(&slot).await?;
    Ok(stage)
}

async fn prepare_two(stage: &Stage) -> Result<()> {
    let client = stage.postgres.client().await?;
    for name in ["kept", "undone"] {
        client.batch_execute("BEGIN").await?;
        stage.outbox.insert(&client, name).await?;
        client.batch_execute(&format!("PREPARE TRANSACTION '{name}'")).await?;
    }
    Ok(())
}

async fn follow_the_remedy(stage: &Stage) -> Result<()> {
    let relay = stage.start()?;
    let message = relay.stopped_by(Reason::SlotUnusable).await?;
    stage.stop(relay).await?;
    stage.migrate(message.split_once("run: ").context(message.clone())?.1).await?;

    let relay = stage.stream().await?;
    stage.postgres.execute("ROLLBACK PREPARED 'undone'").await?;
    stage.postgres.execute("COMMIT PREPARED 'kept'").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn it_is_not_adopted_past_a_prepared_transaction() -> Result<()> {
    let stage = adopting("2").await?;
    prepare_two(&stage).await?;
    // As its last reader has left it.
    stage
        .migrate(&format!("SELECT pg_replication_slot_advance('{SLOT}', pg_current_wal_lsn())"))
        .await?;
    stage.write(3).await?;
    follow_the_remedy(&stage).await
}

#[tokio::test]
async fn one_that_was_adopted_streams_until_an_event_is_prepared() -> Result<()> {
    let mut stage = adopting("0").await?;
    stage.stream_and_stop().await?;
    stage.postgres.set("max_prepared_transactions", "2").await?;
    stage.postgres.restart().await?;
    prepare_two(&stage).await?;
    follow_the_remedy(&stage).await
}
