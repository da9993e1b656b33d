//! An edit of the spec follows a table or a column to its new name, with no gap.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn a_table_is_followed_to_another_name_and_schema_and_can_still_be_recovered() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;
    stage.write(5).await?;
    stage
        .migrate(
            "CREATE SCHEMA shop; ALTER TABLE outbox_events RENAME TO events; ALTER TABLE events SET SCHEMA shop",
        )
        .await?;
    stage.outbox.table = "shop.events".into();
    stage.write(5).await?;
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::TableMoved).await?, "outbox.table");
    relay.terminate().await?;

    stage.spec(json!({"outbox": {"table": "shop.events"}}));
    let relay = stage.start()?;
    stage.flows(&relay).await?.exactly_once()?;
    assert_eq!(stage.recovered().await?, 0);

    stage.postgres.until("SELECT to_regclass('shop.events_journal') IS NOT NULL").await?;
    stage.heartbeats(1).await?;
    stage.checkpointed().await?;
    stage.stop(relay).await?;
    stage.write(3).await?;
    stage.postgres.drop_slot(SLOT).await?;
    stage.spec(json!({"delivery": null}));
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn events_that_are_in_flight_at_a_rename_are_not_sent_again() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    // The first event under the new name ends the stream, while Kafka has yet to answer for the earlier ones.
    lane.freeze();
    stage.write(5).await?;
    stage.migrate("ALTER TABLE outbox_events RENAME TO events").await?;
    stage.outbox.table = "events".into();
    stage.write(5).await?;
    stage.postgres.until(&slot_is("NOT active")).await?;
    lane.heal();
    relay.stopped_by(Reason::TableMoved).await?;
    relay.terminate().await?;

    stage.spec(json!({"outbox": {"table": "events"}}));
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn another_table_is_not_taken_for_the_renamed_one() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.stream_and_stop().await?;
    stage.write(5).await?;
    stage.migrate("CREATE TABLE other (LIKE outbox_events INCLUDING ALL)").await?;
    stage.spec(json!({"outbox": {"table": "other"}}));
    stage.start()?.halted().await.map(drop)
}

#[tokio::test]
async fn a_backlog_from_both_sides_of_a_renamed_column_drains() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.stream_and_stop().await?;
    stage.write(5).await?;
    stage
        .migrate(&format!(
            "ALTER TABLE outbox_events RENAME payload TO body;
             INSERT INTO outbox_events (id, aggregate_type, aggregate_id, event_type, body)
             VALUES (gen_random_uuid(), '{}', 'key', 'Created', '{{}}')",
            stage.outbox.aggregate_type
        ))
        .await?;
    stage.spec(json!({"record": {"valueColumn": "body"}}));
    let relay = stage.start()?;
    stage.kafka.wait_for(&stage.outbox.topic(), 16).await?;
    stage.stop(relay).await?;

    // The checker reads it under this name.
    stage.migrate("ALTER TABLE outbox_events RENAME body TO payload").await?;
    stage.report().await?.exactly_once()
}
