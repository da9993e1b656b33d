//! Expired rows go once every pipeline has delivered them, and no recovery misses one in silence.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::{dated::*, roles::maintain, stage::*};

#[tokio::test]
async fn drops_that_fail_stop_neither_creation_nor_other_drops() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.stop(stage.stream().await?).await?;
        stage.add_partitions([-6, -5, -1]).await?;
        stage.migrate(&format!("CREATE VIEW audit AS TABLE {}", partition(-6))).await?;

        stage.spec(json!({"outbox": {"partitions": {"ahead": "9d"}, "retention": "1d"}}));
        let relay = stage.start()?;
        let message = says(&relay, Reason::RetentionFailed, &format!("reach {}", day(10))).await?;
        assert_names(&message, "other objects depend on it");
        stage.loses(&partition(-5)).await?;
        assert!(stage.has(&partition(-6)).await? && stage.has(&partition(-1)).await?);
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn with_kafka_down_undelivered_partitions_stay_and_our_drops_halt_no_recovery() -> Result<()>
{
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let lane = stage.kafka_lane().await?;
        let relay = stage.stream().await?;
        stage.add_partitions([-6, -5]).await?;
        stage.write_on([-6, -5], 10).await?;
        stage.checkpointed().await?;
        stage.stop(relay).await?;

        lane.block();
        stage.write_on([-6], 1).await?;
        stage.spec(json!({"outbox": {"retention": "1d"}}));
        let relay = stage.start()?;
        says(&relay, Reason::RetentionHeld, "shop/orders to deliver").await?;
        stage.loses(&partition(-5)).await?;
        assert_eq!(stage.rows(&partition(-6)).await?, 11);
        relay.kill().await?;

        // The checkpoint still lists the partition that is gone.
        stage.postgres.until(&slot_is("NOT active")).await?;
        stage.postgres.drop_slot(SLOT).await?;
        lane.heal();
        let _relay = stage.stream().await?;
        stage.loses(&partition(-6)).await?;
        assert_eq!(stage.recovered().await?, 1);
        stage.delivered_and_removed(21).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_late_insert_keeps_its_expired_partition_until_it_is_delivered() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::bare(version, json!({})).await?;
        let lane = stage.kafka_lane().await?;
        stage.migrate(&own_table("outbox_events", "timestamptz")).await?;
        stage.add_partitions([-5]).await?;
        stage.stop(stage.stream().await?).await?;

        // It commits at the worst moment: as soon as a drop waits for it, or else after one has given way.
        lane.block();
        let writer = stage.postgres.client().await?;
        writer.batch_execute(&format!("BEGIN; {}", insert(&stage.outbox, [-5], 1))).await?;
        stage.spec(json!({"outbox": {"retention": "1d"}}));
        let relay = stage.start()?;
        let commit = "DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted)
                AND NOT EXISTS (SELECT FROM outbox_operator.upkeep) LOOP PERFORM pg_sleep(0.005); END LOOP; END $$;
            COMMIT";
        tokio::time::timeout(DEADLINE, writer.batch_execute(commit)).await??;

        says(&relay, Reason::RetentionHeld, "shop/orders to deliver").await?;
        assert_eq!(stage.rows(&partition(-5)).await?, 1);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn strays_are_deleted_once_they_are_expired_and_delivered() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.spec(json!({"outbox": {"retention": "1d"}}));
        let relay = stage.stream().await?;
        stage.write_on([-5, 0, 99], 10).await?;

        stage.postgres.until("SELECT count(*) = 10 FROM outbox_events_default").await?;
        says(&relay, Reason::StrayRows, "removed as they expire").await?;
        stage.delivered_and_removed(10).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_flat_table_is_cleaned_in_small_batches_under_a_publication_of_deletes() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        let outbox = json!({"retention": "1d", "existingRows": "Publish"});
        stage.spec(json!({"postgres": {"adopt": true}, "outbox": outbox}));
        let migration = format!(
            "CREATE PUBLICATION {SLOT} FOR TABLE outbox_events;
             ALTER TABLE outbox_events DROP CONSTRAINT outbox_events_pkey;
             CREATE TABLE batches (size bigint);
             CREATE FUNCTION count_batch() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO public.batches SELECT count(*) FROM gone; RETURN NULL; END';
             CREATE TRIGGER count_batch AFTER DELETE ON outbox_events REFERENCING OLD TABLE AS gone
                EXECUTE FUNCTION count_batch();"
        );
        stage.migrate(&migration).await?;
        // The expired rows lie on both sides of more than one stride of others.
        stage.write_on([-5], 1500).await?;
        stage.write_padded(1500, 1500).await?;
        stage.write_on([-5], 1500).await?;

        let relay = stage.stream().await?;
        says(&relay, Reason::RetentionFailed, "REPLICA IDENTITY FULL").await?;
        stage.migrate("ALTER TABLE outbox_events REPLICA IDENTITY FULL").await?;
        says(&relay, Reason::RetentionCurrent, "").await?;

        stage.postgres.until("SELECT count(*) = 1500 FROM outbox_events").await?;
        assert_eq!(stage.postgres.value::<i64>("SELECT max(size) FROM batches").await?, 1000);
        stage.delivered_and_removed(3000).await?.exactly_once()
    })
    .await
}

/// A flat table with the pipeline `orders`, and a stopped one named `audit` that has a topic of its own.
async fn with_stopped_sibling(version: u32, state_schema: &str) -> Result<(Stage, Manifest)> {
    let mut stage = Stage::new(version, Table::Own).await?;
    stage.recover_gaps();
    stage.spec(json!({"outbox": {"existingRows": "Publish"}}));
    stage.write_on([-5], 10).await?;
    let topic = unique("audit");
    stage.kafka.create_topic(&topic, 1, &[]).await?;
    let spec = json!({"postgres": {"stateSchema": state_schema}, "record": {"topic": topic}});
    let audit = stage.sibling("audit", spec);
    let relay = Relay::start(&audit)?;
    relay.ready().await?;
    relay.terminate().await?;
    stage.spec(json!({"outbox": {"retention": "1d"}}));
    Ok((stage, audit))
}

/// What deleting the pipeline `audit` does.
async fn release(stage: &Stage, state_schema: &str) -> Result<()> {
    stage
        .postgres
        .until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'audit'")
        .await?;
    stage.postgres.drop_slot("audit").await?;
    let release = format!(
        "UPDATE {state_schema}.pipelines SET released = true, writer = pg_current_xact_id()::xid
         WHERE slot = 'audit'; DROP PUBLICATION audit"
    );
    stage.migrate(&release).await
}

#[tokio::test]
async fn a_stopped_pipeline_holds_its_rows_and_once_deleted_halts_if_it_comes_back() -> Result<()> {
    on_each_postgres(async |version| {
        let (stage, audit) = with_stopped_sibling(version, "outbox_operator").await?;
        stage.write_on([-5], 5).await?;
        let relay = stage.stream().await?;
        says(&relay, Reason::RetentionHeld, "waits for shop/audit to deliver").await?;
        assert_eq!(stage.rows("outbox_events").await?, 5);

        release(&stage, "outbox_operator").await?;
        stage.postgres.until("SELECT count(*) = 0 FROM outbox_events").await?;
        let message = Relay::start(&audit)?.stopped_by(Reason::GapHalted).await?;
        assert_names(&message, "retention has removed rows");
        stage.delivered_and_removed(15).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_pipeline_of_a_newer_format_holds_even_the_rows_that_it_has_delivered() -> Result<()> {
    let (stage, _) = with_stopped_sibling(NEWEST_POSTGRES, "outbox_operator").await?;
    let newer = "UPDATE outbox_operator.pipelines SET format_version = format_version + 1,
        writer = pg_current_xact_id()::xid";
    stage.migrate(newer).await?;
    let relay = stage.stream().await?;
    says(&relay, Reason::RetentionHeld, "waits for shop/audit to have a checkpoint").await?;
    assert_eq!(stage.rows("outbox_events").await?, 10);
    Ok(())
}

#[tokio::test]
async fn a_pipeline_on_one_partition_holds_the_retention_of_the_whole_table() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stop(stage.stream().await?).await?;
    let topic = unique("audit");
    stage.kafka.create_topic(&topic, 1, &[]).await?;
    let outbox = json!({"table": "outbox_events_default", "create": false});
    let spec =
        json!({"outbox": outbox, "record": {"topic": topic}, "delivery": {"onGap": "Recover"}});
    let audit = stage.sibling("audit", spec);
    let relay = Relay::start(&audit)?;
    relay.ready().await?;
    relay.terminate().await?;

    stage.write_on([-5], 5).await?;
    stage.spec(json!({"outbox": {"retention": "1d"}}));
    let relay = stage.stream().await?;
    says(&relay, Reason::RetentionHeld, "waits for shop/audit to deliver").await?;
    assert_eq!(stage.rows("outbox_events").await?, 5);

    release(&stage, "outbox_operator").await?;
    stage.postgres.until("SELECT count(*) = 0 FROM outbox_events").await?;
    let message = Relay::start(&audit)?.stopped_by(Reason::GapHalted).await?;
    assert_names(&message, "retention has removed rows");
    Ok(())
}

#[tokio::test]
async fn a_deleted_pipeline_resumes_if_retention_took_only_what_it_had_delivered() -> Result<()> {
    on_each_postgres(async |version| {
        let (stage, audit) = with_stopped_sibling(version, "outbox_operator").await?;
        release(&stage, "outbox_operator").await?;
        stage.write(5).await?;
        let _relay = stage.stream().await?;
        stage.postgres.until("SELECT count(*) = 5 FROM outbox_events").await?;

        let resumed = Relay::start(&audit)?;
        resumed.ready().await?;
        let topic = audit.pipeline["spec"]["record"]["topic"].as_str().unwrap();
        assert_eq!(stage.kafka.count(topic).await?, 15);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_pipeline_of_another_state_schema_holds_everything_and_is_named() -> Result<()> {
    on_each_postgres(async |version| {
        let (stage, audit) = with_stopped_sibling(version, "other_team").await?;
        stage.write_on([-5], 5).await?;
        let relay = stage.stream().await?;
        says(&relay, Reason::RetentionHeld, r#"publications ["audit"]"#).await?;
        assert_eq!(stage.rows("outbox_events").await?, 15);

        release(&stage, "other_team").await?;
        stage.postgres.until("SELECT count(*) = 0 FROM outbox_events").await?;
        let message = Relay::start(&audit)?.stopped_by(Reason::GapHalted).await?;
        assert_names(&message, "another stateSchema");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn after_a_restore_from_a_dump_retention_waits_for_the_recovery_and_starts_afresh()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({"outbox": {"retention": "1d"}}));
    // The old server's transactions will all lie in the new one's future.
    let spend_ids =
        "DO $$ BEGIN FOR n IN 1..5000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$";
    stage.postgres.execute(spend_ids).await?;
    let relay = stage.stream().await?;
    stage.write_on([-5], 10).await?;
    stage.postgres.until("SELECT count(*) = 0 FROM outbox_events").await?;
    stage.stop(relay).await?;
    stage.add_partitions([-5]).await?;
    stage.write_on([-5], 10).await?;
    let dump = stage.postgres.dump().await?;
    stage.postgres.restore_dump(&dump).await?;

    let relay = stage.start()?;
    let gap = relay.halted().await?;
    says(&relay, Reason::RetentionHeld, "to have a checkpoint").await?;
    assert_eq!(stage.rows("outbox_events").await?, 10);
    stage.task("recover", &gap).await?;
    stage.loses(&partition(-5)).await?;

    stage.stop(relay).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let _relay = stage.stream().await?;
    stage.delivered_and_removed(20).await?.exactly_once()
}

#[tokio::test]
async fn rows_that_look_old_and_delivered_stay_until_they_are() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let lane = stage.kafka_lane().await?;
        let relay = stage.stream().await?;
        // The checkpoint sees the rows of a table that is no partition yet.
        stage.migrate("CREATE TABLE archive (LIKE outbox_events INCLUDING ALL)").await?;
        stage
            .migrate(&insert(&Outbox { table: "archive".into(), ..stage.outbox.clone() }, [-7], 3))
            .await?;
        stage.migrate("ALTER TABLE archive ALTER seq DROP IDENTITY").await?;
        stage.add_partitions([-6, -5]).await?;
        stage.stop(relay).await?;

        lane.block();
        let attach =
            format!("ALTER TABLE outbox_events ATTACH PARTITION archive {}", bounds(-7, -6));
        stage.migrate(&attach).await?;
        stage.migrate("ALTER TABLE outbox_events ALTER tx SET DEFAULT '3'").await?;
        stage.write_on([-6], 2).await?;
        stage.spec(json!({"outbox": {"retention": "1d"}}));
        // The operator's pass, with no relay to notice anything.
        eventually("the empty partition is dropped", DEADLINE, || async {
            maintain(&stage.manifest).await?;
            anyhow::ensure!(!stage.has(&partition(-5)).await?, "it is there");
            Ok(())
        })
        .await?;
        assert_eq!(stage.rows("outbox_events").await?, 5);

        lane.heal();
        let relay = stage.start()?;
        stage.task("recover", &relay.halted().await?).await?;
        stage.loses("archive").await?;
        stage.loses(&partition(-6)).await?;
        assert_eq!(stage.flows(&relay).await?.phantom.len(), 5);
        Ok(())
    })
    .await
}
