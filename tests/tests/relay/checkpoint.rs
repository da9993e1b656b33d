//! The pipeline's row never claims more than Kafka has, and the slot never more than the row.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;

use crate::stage::*;

#[tokio::test]
async fn the_checkpoint_and_the_slot_catch_up_on_an_idle_database() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let _relay = stage.stream().await?;

        stage.write(10).await?;
        let position = stage.postgres.wal_position().await?;
        // A rollback leaves WAL that nothing flushes, so the stream stays short of the insert position.
        stage.postgres.execute("BEGIN; CREATE TABLE undone (); ROLLBACK").await?;

        stage.checkpointed().await?;
        stage.postgres.until(&slot_is(&format!("confirmed_flush_lsn >= '{position}'"))).await?;
        stage.report().await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn the_slot_is_never_ahead_of_the_row() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (relay, client) = (stage.stream().await?, stage.postgres.superuser().await?);
    let writers = stage.load();

    let mut positions = Vec::new();
    let (slot, row) =
        (slot_is("confirmed_flush_lsn::text"), row_has("delivered >= $1::text::pg_lsn"));
    while positions.len() < scale(4, 60) {
        writers.commit_more(1).await?;
        let confirmed: String = client.query_one(&slot, &[]).await?.get(0);
        let covered: bool = client.query_one(&row, &[&confirmed]).await?.get(0);
        assert!(covered, "the slot is at {confirmed}, past the row");
        positions.push(confirmed);
        positions.dedup();
        assert!(writers.committed() < scale(5000, 50_000), "the slot does not move");
    }

    writers.stop().await?;
    stage.flows(&relay).await?.exactly_once()
}

/// A copy of the slot that outran the standby's row would look as if someone else had moved it.
#[tokio::test]
async fn the_slot_is_never_ahead_of_the_row_that_a_standby_has() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let mut standby = stage.standby("b", SlotSync::On).await?;
        stage.postgres.set("synchronized_standby_slots", "b").await?;
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;

        // The stream ends here, and later heartbeats store a position that the standby never learns.
        standby.stop().await?;
        stage.heartbeats(2).await?;
        let confirmed: String = stage.postgres.value(&slot_is("confirmed_flush_lsn::text")).await?;
        relay.kill().await?;
        stage.fail_over_to_stopped(&mut standby).await?;

        let covered = row_has(&format!("delivered >= '{confirmed}'"));
        assert!(stage.postgres.value::<bool>(&covered).await?, "the slot was at {confirmed}");
        stage.flows(&stage.start()?).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn the_checkpoint_does_not_pass_events_that_kafka_lacks() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    lane.block();
    stage.write(100).await?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    stage.heartbeats(1).await?;
    stage.stop(relay).await?;
    stage.postgres.drop_slot(SLOT).await?;
    lane.heal();

    stage.flows(&stage.start()?).await?.at_least_once()
}

/// A snapshot lists no subtransactions, so a row written under a savepoint can look visible in it.
async fn transactions_open_at_the_checkpoint_are_recovered(table: Table) -> Result<()> {
    on_each_postgres(async |version| {
        let settings = [("max_prepared_transactions", "1")];
        let mut stage = Stage::with_settings(version, table, &settings).await?;
        stage.postgres.age().await?;
        stage.recover_gaps();
        let relay = stage.stream().await?;
        let (open, prepared) =
            (stage.postgres.superuser().await?, stage.postgres.superuser().await?);

        open.batch_execute("BEGIN; SAVEPOINT event").await?;
        stage.outbox.insert(&open, "savepoint").await?;
        open.batch_execute("RELEASE event").await?;
        prepared.batch_execute("BEGIN").await?;
        stage.outbox.insert(&prepared, "prepared").await?;
        prepared.batch_execute("PREPARE TRANSACTION 'event'").await?;
        stage.write(10).await?;
        stage.checkpointed().await?;

        stage.stop(relay).await?;
        open.batch_execute("COMMIT").await?;
        prepared.batch_execute("COMMIT PREPARED 'event'").await?;
        stage.postgres.drop_slot(SLOT).await?;
        stage.postgres.execute("VACUUM FREEZE outbox_events").await?;

        let report = stage.flows(&stage.start()?).await?;
        match table {
            // Its `tx` column tells exactly which rows the snapshot saw.
            Table::Created => report.exactly_once(),
            Table::Own => report.at_least_once(),
        }
    })
    .await
}

#[tokio::test]
async fn transactions_open_at_the_checkpoint_are_recovered_by_the_tx_column() -> Result<()> {
    transactions_open_at_the_checkpoint_are_recovered(Table::Created).await
}

#[tokio::test]
async fn transactions_open_at_the_checkpoint_are_recovered_by_xmin() -> Result<()> {
    transactions_open_at_the_checkpoint_are_recovered(Table::Own).await
}
