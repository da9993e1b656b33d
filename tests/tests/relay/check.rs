//! `outbox-relay check` says whether `run` could stream, and changes nothing.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Runs `check`, which must exit with `code`, and returns what it printed.
async fn check(stage: &Stage, code: i32) -> Result<String> {
    let finished = Relay::check(&stage.manifest).await?;
    assert_eq!(finished.status.code(), Some(code), "{finished:?}");
    assert!(!format!("{finished:?}").contains(Postgres::PASSWORD));
    Ok(finished.stdout)
}

#[tokio::test]
async fn it_shows_the_sql_that_run_would_execute_and_leaves_a_running_pipeline_alone() -> Result<()>
{
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;

    let output = check(&stage, 0).await?;
    assert_names(&output, "CREATE TABLE");
    assert_names(&output, "CREATE PUBLICATION");
    let untouched = "SELECT to_regclass('outbox_events') IS NULL
                        AND to_regnamespace('outbox_operator') IS NULL
                        AND NOT EXISTS (SELECT FROM pg_publication)
                        AND NOT EXISTS (SELECT FROM pg_replication_slots)";
    assert!(stage.postgres.value::<bool>(untouched).await?);

    let relay = stage.stream().await?;
    let sender: i32 = stage.postgres.value(&slot_is("active_pid")).await?;
    assert!(!check(&stage, 0).await?.contains("CREATE PUBLICATION"));
    assert_eq!(stage.postgres.value::<i32>(&slot_is("active_pid")).await?, sender);
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn it_lists_every_problem_at_once() -> Result<()> {
    let settings = [("wal_level", "replica")];
    let mut stage = Stage::with_settings(NEWEST_POSTGRES, Table::Own, &settings).await?;
    stage.postgres.execute("ALTER ROLE app NOREPLICATION").await?;
    stage.spec(json!({"record": {"key": "$(customer)"}}));
    let lane = stage.kafka_lane().await?;
    lane.block();

    let output = check(&stage, 1).await?;
    for reason in [
        Reason::WalLevelNotLogical,
        Reason::ReplicationDenied,
        Reason::ColumnMissing,
        Reason::KafkaUnreachable,
    ] {
        assert_names(&output, reason);
    }
    assert_names(&output, Reason::WalLevelNotLogical.remedy());
    Ok(())
}

#[tokio::test]
async fn it_fails_on_a_gap_that_would_halt_and_on_an_unreachable_database() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;

    stage.postgres.drop_slot(SLOT).await?;
    assert_names(&check(&stage, 1).await?, Reason::GapHalted);

    stage.postgres.stop().await?;
    assert_names(&check(&stage, 1).await?, Reason::DatabaseUnreachable);
    Ok(())
}

#[tokio::test]
async fn a_misspelt_field_fails_both_check_and_run() -> Result<()> {
    let (postgres, kafka) = (Port::reserve()?, Port::reserve()?);
    let manifest =
        Manifest::new(&Postgres::uri_at(&[postgres.address()]), &kafka.address().to_string())
            .spec(json!({"outbox": {"existingRow": "Skip"}}));

    let Finished { status, stdout, stderr } = Relay::check(&manifest).await?;
    assert!(!status.success());
    assert_names(&(stdout + &stderr), "existingRow");

    let relay = Relay::start(&manifest)?;
    assert!(!relay.exited().await?.success());
    assert_names(&relay.log(), "existingRow");
    Ok(())
}

#[tokio::test]
async fn a_read_only_role_is_named_by_both_and_run_goes_on_once_it_may_write() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.postgres.execute("ALTER ROLE app SET default_transaction_read_only = on").await?;
    assert_names(&check(&stage, 1).await?, "default_transaction_read_only is on");
    let relay = stage.start()?;
    assert_names(
        &relay.stopped_by(Reason::DatabaseReadOnly).await?,
        "default_transaction_read_only",
    );

    stage.postgres.execute("ALTER ROLE app RESET default_transaction_read_only").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn it_fails_while_the_running_relay_stands_at_a_bad_event() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let _relay = stage.stream().await?;
    let odd = Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() };
    let bad = odd.insert(&stage.postgres.client().await?, "key").await?;
    stage.postgres.until(&row_has("report #>> '{activity,detail,reason}' = 'BadEvent'")).await?;
    assert_names(&check(&stage, 1).await?, bad);
    Ok(())
}
