//! From a bare database to the first slot, and what may stand in the way.

use anyhow::{Result, ensure};
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn a_wal_level_that_is_not_logical_is_waited_out() -> Result<()> {
    let settings = [("wal_level", "replica")];
    let mut stage = Stage::with_settings(NEWEST_POSTGRES, Table::Created, &settings).await?;

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::WalLevelNotLogical).await?, "wal_level");

    stage.postgres.set("wal_level", "logical").await?;
    stage.postgres.restart().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn each_missing_privilege_is_named_and_waited_for() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.postgres.execute("REVOKE CREATE ON DATABASE app FROM app").await?;

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::PrivilegeMissing).await?, "app");
    relay.terminate().await?;

    let trade = "GRANT CREATE ON DATABASE app TO app; ALTER TABLE outbox_events OWNER TO postgres";
    stage.postgres.execute(trade).await?;
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::PrivilegeMissing).await?, "outbox_events");

    stage.postgres.execute("ALTER TABLE outbox_events OWNER TO app").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_table_that_comes_later_with_rows_in_it_is_delivered_whole() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"outbox": {"create": false}}));

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::TableMissing).await?, "outbox_events");

    let mut client = stage.postgres.client().await?;
    let migration = client.transaction().await?;
    stage.outbox.create_plain_table(&migration).await?;
    stage.outbox.insert_many(&migration, 20, 8, 0).await?;
    migration.commit().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn an_unlogged_table_and_a_missing_column_are_named_and_waited_for() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.migrate("ALTER TABLE outbox_events SET UNLOGGED").await?;

    let relay = stage.start()?;
    relay.stopped_by(Reason::TableUnsupported).await?;
    stage.migrate("ALTER TABLE outbox_events SET LOGGED, DROP payload").await?;
    assert_names(&relay.stopped_by(Reason::ColumnMissing).await?, "payload");

    stage.migrate("ALTER TABLE outbox_events ADD payload jsonb").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn existing_rows_stall_until_the_spec_says_to_publish_them() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.write(200).await?;

        let relay = stage.start()?;
        assert_names(&relay.stopped_by(Reason::ExistingRows).await?, "existingRows");
        relay.terminate().await?;
        assert_eq!(stage.records().await?, []);

        // The rows that are read and those that are streamed must meet with no gap and no overlap.
        let writers = stage.load();
        writers.commit_more(10).await?;
        stage.spec(json!({"outbox": {"existingRows": "Publish"}}));
        let relay = stage.stream().await?;
        writers.commit_more(10).await?;
        writers.stop().await?;

        let report = stage.flows(&relay).await?;
        assert_eq!(stage.recovered().await?, 0);
        report.exactly_once()
    })
    .await
}

#[tokio::test]
async fn skipped_rows_stay_skipped_through_a_recovery() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.recover_gaps();
    stage.spec(json!({"outbox": {"existingRows": "Skip"}}));
    stage.write(20).await?;
    stage.stop(stage.stream().await?).await?;

    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = stage.stream().await?;

    // Any of them that had been sent would now be a phantom.
    stage.migrate("DELETE FROM outbox_events WHERE seq <= 20").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn an_open_transaction_holds_up_a_new_pipeline_and_no_other() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let running = stage.stream().await?;
        let payments = Outbox { table: "payments".into(), ..Outbox::unique("payments") };
        let manifest = stage.manifest.clone().patch(json!({
            "metadata": {"name": "payments"},
            "spec": {
                "postgres": {"slot": "payments", "publication": "payments"},
                "outbox": {"table": "payments"},
            },
        }));
        let blocker = stage.postgres.client().await?;
        blocker.batch_execute("BEGIN; CREATE TABLE unrelated ()").await?;
        let pid: i32 = blocker.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);

        let relay = Relay::start(&manifest)?;
        assert_names(&relay.stopped_by(Reason::SlotCreationBlocked).await?, pid);
        stage.flows(&running).await?.exactly_once()?;

        // A backend that waits to make a slot does not notice that its client has gone.
        relay.kill().await?;
        let no_orphan =
            "SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'walsender'";
        stage.postgres.until(no_orphan).await?;

        let relay = Relay::start(&manifest)?;
        relay.stopped_by(Reason::SlotCreationBlocked).await?;
        payments.insert(&blocker, "key").await?;
        blocker.batch_execute("COMMIT").await?;
        relay.ready().await?;
        payments.delivered(&blocker, &stage.kafka).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_relay_killed_again_and_again_while_it_provisions_under_load_loses_nothing() -> Result<()>
{
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.spec(json!({"outbox": {"existingRows": "Publish"}}));
        let workload = Workload { writers: 1, ..Workload::steady() };
        let writers = workload.start(&stage.outbox, &stage.postgres.uri());

        let (relay, _proxy) = kill_ever_later(&mut stage).await?;

        writers.stop().await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_relay_killed_again_and_again_while_it_makes_the_table_ends_up_streaming() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (relay, _proxy) = kill_ever_later(&mut stage).await?;
    stage.flows(&relay).await?.exactly_once()
}

/// Kills one relay after another, each a few more requests into its work, until one gets to stream.
async fn kill_ever_later(stage: &mut Stage) -> Result<(Relay, Proxy)> {
    let proxy = stage.postgres_proxy()?;
    let mut requests = 0;
    loop {
        requests += fastrand::u32(1..=scale(10, 1));
        ensure!(requests < 2000, "no relay got to stream");
        eprintln!("===== killing after {requests} requests");
        proxy.freeze_after(requests);
        let relay = stage.start()?;
        tokio::select! {
            frozen = proxy.frozen() => frozen?,
            ready = relay.ready() => {
                ready?;
                proxy.heal();
                return Ok((relay, proxy));
            }
        }
        relay.kill().await?;
        proxy.cut();
        proxy.heal();
        let all_gone =
            "SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'outbox-relay%'";
        stage.postgres.until(all_gone).await?;
    }
}
