//! Where reading the table again cannot be trusted, the pipeline halts until a task says how to go on.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::ConditionType;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn a_table_of_the_application_halts_by_default_and_a_recover_task_runs_once() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.spec(json!({"delivery": null}));
        stage.stream_and_stop().await?;
        stage.write(100).await?;
        stage.postgres.drop_slot(SLOT).await?;

        let relay = stage.start()?;
        let gap = relay.halted().await?;
        let message = relay.stopped_by(Reason::GapHalted).await?;
        assert_names(&message, format!("recover --gap {gap}"));
        relay.reports(ConditionType::WalHealthy, Reason::NoSlot).await?;
        let mistaken = Relay::task(&stage.manifest, &["recover", "--gap", "0badc0de"]).await?;
        assert_eq!(mistaken.status.code(), Some(1), "{mistaken:?}");
        assert_eq!(stage.report().await?.missing.len(), 100);

        stage.task("recover", &gap).await?;
        stage.report().await?.at_least_once()?;
        let recovered = stage.recovered().await?;
        stage.task("recover", &gap).await?;

        let report = stage.flows(&relay).await?;
        assert_eq!(stage.recovered().await?, recovered);
        assert_eq!(relay.status().await?.gap, None);
        report.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_created_table_recovers_by_default() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"delivery": null}));
    stage.stream_and_stop().await?;
    stage.write(10).await?;
    stage.postgres.drop_slot(SLOT).await?;

    stage.flows(&stage.start()?).await?.at_least_once()
}

#[tokio::test]
async fn an_accepted_gap_stays_unsent_and_does_not_excuse_the_next() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.stop(stage.stream().await?).await?;
    stage.write(20).await?;
    stage.postgres.drop_slot(SLOT).await?;

    let relay = stage.start()?;
    let accepted = relay.halted().await?;
    stage.task("accept-gap", &accepted).await?;
    relay.ready().await?;
    stage.stop(relay).await?;

    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = stage.start()?;
    let next = relay.halted().await?;
    assert_ne!(next, accepted);
    stage.task("accept-gap", &accepted).await?;
    stage.task("recover", &next).await?;

    // Any of them that had been sent would now be a phantom.
    stage.migrate("DELETE FROM outbox_events WHERE seq <= 20").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_halt_keeps_the_old_slot_and_the_checkpoint_through_restarts() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;
    stage.write(100).await?;
    stage
        .postgres
        .execute(&slot_is("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"))
        .await?;
    let positions = format!(
        "SELECT ({}) || ' ' || ({})",
        slot_is("confirmed_flush_lsn"),
        row_has("delivered || ' ' || snapshot")
    );
    let before: String = stage.postgres.value(&positions).await?;

    let relay = stage.start()?;
    let gap = relay.halted().await?;
    stage.heartbeats(1).await?;
    relay.terminate().await?;
    let relay = stage.start()?;
    assert_eq!(relay.halted().await?, gap);
    relay.terminate().await?;
    assert_eq!(stage.postgres.value::<String>(&positions).await?, before);

    // Changing the policy is another way on.
    stage.recover_gaps();
    stage.flows(&stage.start()?).await?.at_least_once()
}

#[tokio::test]
async fn a_restore_from_a_dump_halts_and_a_recover_task_delivers() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        // The new server's transactions will all look older than the checkpoint, and so delivered.
        let spend_ids = "DO $$ BEGIN FOR n IN 1..500 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$";
        stage.postgres.execute(spend_ids).await?;
        stage.stream_and_stop().await?;
        stage.write(100).await?;

        let dump = stage.postgres.dump().await?;
        stage.postgres.restore_dump(&dump).await?;
        stage.write(10).await?;

        // The relay's own writes to the row must not make its checkpoint look sound again.
        let relay = stage.start()?;
        relay.halted().await?;
        relay.terminate().await?;
        let relay = stage.start()?;
        let gap = relay.halted().await?;
        assert_names(&relay.stopped_by(Reason::GapHalted).await?, "restored from a dump");
        assert_eq!(stage.report().await?.missing.len(), 110);

        stage.task("recover", &gap).await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_table_renamed_and_made_again_halts() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.recover_gaps();
        let relay = stage.stream().await?;

        // The publication follows the old table, and no row of its own changes.
        let swap = "ALTER TABLE outbox_events RENAME TO retired;
                    CREATE TABLE outbox_events (LIKE retired INCLUDING ALL)";
        stage.migrate(swap).await?;
        stage.write(10).await?;

        stage.task("recover", &relay.halted().await?).await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn either_task_delivers_what_only_the_slot_holds() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Own).await?;
        let mut relay = stage.stream().await?;

        for task in ["accept-gap", "recover"] {
            stage.stop(relay).await?;
            let id = stage.outbox.insert(&stage.postgres.client().await?, task).await?;
            let replace = "ALTER TABLE outbox_events RENAME TO retired;
                           CREATE TABLE outbox_events (LIKE retired INCLUDING ALL); DROP TABLE retired";
            stage.migrate(replace).await?;

            relay = stage.start()?;
            let gap = relay.halted().await?;
            stage.task(task, &gap).await?;
            let report = stage.flows(&relay).await?;
            assert!(report.phantom.contains(&id), "{task} lost {id}: {report:?}");
        }
        assert_eq!(stage.postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 1);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_recovery_halts_only_after_tries_that_get_no_further() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.recover_gaps();
    let lane = stage.kafka_lane().await?;
    stage.stop(stage.stream().await?).await?;
    stage.write_padded(3000, 1000).await?;
    stage.postgres.drop_slot(SLOT).await?;

    lane.throttle(200_000);
    let (relay, done) = (stage.start()?, "coalesce((recovery #>> '{scan,cursor,rows}')::int, 0)");
    let cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE backend_type = 'walsender'";
    for _ in 0..6 {
        let before: i32 = stage.postgres.value(&row_has(done)).await?;
        stage.postgres.until(&row_has(&format!("{done} > {before} + 40"))).await?;
        stage.postgres.execute(cut).await?;
    }
    assert!(!relay.log().contains("GapHalted"));

    let fail = "ALTER FUNCTION pg_relation_filenode RENAME TO broken";
    stage.postgres.execute(fail).await?;
    let gap = relay.halted().await?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "failed again and again");

    stage.postgres.execute("ALTER FUNCTION broken RENAME TO pg_relation_filenode").await?;
    lane.heal();
    stage.task("recover", &gap).await?;
    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn a_partition_that_someone_removed_halts_a_recovery() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.stop(stage.stream().await?).await?;
    stage.write(10).await?;

    drop_partition_in_use(&stage).await?;
    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;

    let relay = stage.start()?;
    let gap = relay.halted().await?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "partition");
    stage.task("recover", &gap).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_partition_that_someone_removed_is_no_gap_while_the_slot_is_whole() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stop(stage.stream().await?).await?;
    stage.write(10).await?;

    drop_partition_in_use(&stage).await?;

    let mut report = stage.flows(&stage.start()?).await?;
    // The slot still had the rows that the table no longer has.
    assert_eq!(std::mem::take(&mut report.phantom).len(), 10);
    report.exactly_once()
}

async fn drop_partition_in_use(stage: &Stage) -> Result<()> {
    let find = "SELECT tableoid::regclass::text FROM outbox_events LIMIT 1";
    let partition: String = stage.postgres.value(find).await?;
    stage.migrate(&format!("DROP TABLE {partition}")).await
}
