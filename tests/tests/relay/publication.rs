//! PostgreSQL says nothing when a changed publication leaves rows out. The relay notices anyway.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

const DROP: &str = "DROP PUBLICATION orders";
const REMOVE_TABLE: &str = "ALTER PUBLICATION orders DROP TABLE outbox_events";
const ADD_TABLE: &str = "ALTER PUBLICATION orders ADD TABLE outbox_events";
const IS_WHOLE: &str =
    "SELECT pubinsert FROM pg_publication JOIN pg_publication_tables USING (pubname)
                        WHERE pubname = 'orders' AND tablename = 'outbox_events'";

#[tokio::test]
async fn damage_under_a_streaming_relay_is_repaired_and_its_rows_arrive() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let relay = stage.stream().await?;

        for damage in [DROP, REMOVE_TABLE] {
            eprintln!("===== {damage}");
            stage.migrate(damage).await?;
            stage.write(10).await?;
            stage.postgres.until(IS_WHOLE).await?;
            stage.delivered().await?;
            stage.flows(&relay).await?.at_least_once()?;
        }

        // Mended between two heartbeats. The later events must not overtake those that were left out.
        stage.migrate(REMOVE_TABLE).await?;
        stage.write(10).await?;
        // The relay may have been quicker.
        let mend = format!("DO $$ BEGIN {ADD_TABLE}; EXCEPTION WHEN duplicate_object OR unique_violation THEN END $$");
        stage.migrate(&mend).await?;
        stage.write(10).await?;
        stage.delivered().await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn rows_of_an_unlogged_partition_arrive_once_it_is_logged_whether_or_not_the_relay_saw_it()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    let relay = stage.stream().await?;
    stage.migrate("ALTER TABLE outbox_events ALTER created_at SET DEFAULT '2000-01-01'").await?;
    let (unlogged, logged) = (
        "ALTER TABLE outbox_events_default SET UNLOGGED",
        "ALTER TABLE outbox_events_default SET LOGGED",
    );

    stage.migrate(unlogged).await?;
    stage.write(10).await?;
    relay.stopped_by(Reason::TableUnsupported).await?;
    stage.heartbeats(2).await?;
    stage.migrate(logged).await?;
    stage.flows(&relay).await?.at_least_once()?;

    // In one transaction, so that no other session ever sees it unlogged.
    let client = stage.postgres.client().await?;
    client.batch_execute(&format!("BEGIN; {unlogged}")).await?;
    stage.outbox.insert(&client, "key").await?;
    client.batch_execute(&format!("{logged}; COMMIT")).await?;
    stage.delivered().await?.at_least_once()
}

#[tokio::test]
async fn damage_while_no_relay_runs_is_found_even_if_it_was_undone() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        stage.stream_and_stop().await?;

        let no_inserts = "ALTER PUBLICATION orders SET (publish = 'update')";
        for (damage, undo) in [
            (DROP, ""),
            (REMOVE_TABLE, ADD_TABLE),
            (no_inserts, ""),
            (no_inserts, "ALTER PUBLICATION orders SET (publish = 'insert')"),
            ("ALTER PUBLICATION orders SET (publish_via_partition_root = false)", ""),
        ] {
            eprintln!("===== {damage}; {undo}");
            stage.migrate(damage).await?;
            stage.write(10).await?;
            stage.migrate(undo).await?;
            let relay = stage.start()?;
            stage.flows(&relay).await?.at_least_once()?;
            stage.stop(relay).await?;
        }
        Ok(())
    })
    .await
}

/// A commit that waits for a synchronous standby is in force for decoding, and visible to no query.
#[tokio::test]
async fn no_checkpoint_passes_a_change_that_is_not_yet_visible() -> Result<()> {
    on_each_postgres(async |version| {
        let settings = [("synchronous_commit", "local"), ("synchronous_standby_names", "absent")];
        let mut stage = Stage::with_settings(version, Table::Created, &settings).await?;
        stage.recover_gaps();
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        let relay = stage.stream().await?;

        let damage = format!("SET synchronous_commit = on; {REMOVE_TABLE}");
        let meanwhile = async {
            let waits = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
            stage.postgres.until(waits).await?;
            stage.write(10).await?;
            stage.heartbeats(3).await?;
            stage.postgres.set("synchronous_standby_names", "").await
        };
        tokio::try_join!(stage.migrate(&damage), meanwhile)?;

        stage.delivered().await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_repair_leaves_the_gap_standing() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let relay = stage.stream().await?;

    let client = stage.postgres.client().await?;
    client.batch_execute(&format!("BEGIN; {REMOVE_TABLE}")).await?;
    stage.outbox.insert_many(&client, 10, 8, 0).await?;
    client.batch_execute("COMMIT").await?;
    let gap = relay.halted().await?;
    stage.postgres.until(IS_WHOLE).await?;
    relay.terminate().await?;

    let relay = stage.start()?;
    assert_eq!(relay.halted().await?, gap);
    stage.task("recover", &gap).await?;
    stage.flows(&relay).await?.at_least_once()
}
