//! The slot keeps no more WAL than it must, and `WalHealthy` warns before PostgreSQL takes it.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::{ConditionStatus, ConditionType, RelayStatus};
use outbox_tests::*;
use serde_json::json;

use crate::{bad_events::payload_of, stage::*};

#[tokio::test]
async fn the_slot_follows_the_wal_while_the_outbox_is_quiet() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let (postgres, relay) = (&stage.postgres, stage.stream().await?);

        for (database, follower) in [("app", "confirmed_flush_lsn"), ("postgres", "restart_lsn")] {
            postgres.write_wal(database, scale(8, 1024)).await?;
            let head = postgres.wal_position().await?;
            postgres.checkpoint_until(&slot_is(&format!("{follower} >= '{head}'"))).await?;
        }

        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn wal_health_asks_for_a_cap_and_names_the_transaction_that_holds_wal_back() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (postgres, relay) = (&stage.postgres, stage.stream().await?);
    let uncapped = relay.reports(ConditionType::WalHealthy, Reason::WalUncapped).await?;
    assert_names(&uncapped.message, "max_slot_wal_keep_size");

    postgres.set("max_slot_wal_keep_size", "32MB").await?;
    let capped = relay.reports(ConditionType::WalHealthy, Reason::WalWithinLimits).await?;
    assert_eq!(capped.status, ConditionStatus::True);

    // The relay has confirmed everything, yet the slot cannot let go.
    let blocker = postgres.client().await?;
    blocker.batch_execute("BEGIN; CREATE TABLE unrelated ()").await?;
    let pid: i32 = blocker.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
    postgres.write_wal("app", 18).await?;
    let names_blocker = |status: &RelayStatus| {
        let blocker = format!("pid {pid} ");
        status.conditions.iter().find(|found| found.message.contains(&blocker)).cloned()
    };
    let warning = relay.until("it names the transaction", names_blocker).await?;
    assert_eq!(
        (warning.kind, warning.status, warning.reason),
        (ConditionType::WalHealthy, ConditionStatus::False, Reason::WalNearLimit)
    );

    blocker.batch_execute("COMMIT").await?;
    postgres.checkpoint_until(&slot_is("pg_current_wal_lsn() - restart_lsn < 8e6")).await?;
    relay.reports(ConditionType::WalHealthy, Reason::WalWithinLimits).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_warning_comes_before_the_cap_takes_the_slot_and_no_event_is_lost_after() -> Result<()> {
    on_each_postgres(async |version| {
        let settings = [("max_slot_wal_keep_size", "16MB")];
        let mut stage = Stage::with_settings(version, Table::Created, &settings).await?;
        stage.recover_gaps();
        let lane = stage.kafka_lane().await?;
        let (postgres, relay) = (&stage.postgres, stage.stream().await?);

        lane.block();
        stage.write(50).await?;
        postgres.write_wal("app", 9).await?;
        relay.reports(ConditionType::WalHealthy, Reason::WalNearLimit).await?;
        assert!(postgres.value::<bool>(&slot_is("wal_status <> 'lost'")).await?);

        relay.kill().await?;
        stage.write(50).await?;
        postgres.write_wal("app", 10).await?;
        postgres.checkpoint_until(&slot_is("wal_status = 'lost'")).await?;

        // A new slot would only pile up WAL again until Kafka answers.
        let relay = stage.start()?;
        relay.stopped_by(Reason::KafkaUnreachable).await?;
        relay.reports(ConditionType::WalHealthy, Reason::SlotLost).await?;
        lane.heal();

        let report = stage.flows(&relay).await?;
        assert_eq!(stage.recovered().await?, 100);
        report.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_warning_comes_before_the_idle_timeout_takes_the_slot() -> Result<()> {
    let settings = [("idle_replication_slot_timeout", "6s")];
    let mut stage = Stage::with_settings(18, Table::Created, &settings).await?;
    stage.recover_gaps();
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;

    lane.block();
    stage.write(50).await?;
    let warning = relay.reports(ConditionType::WalHealthy, Reason::SlotIdle).await?;
    assert_names(&warning.message, "idle_replication_slot_timeout");

    stage.postgres.checkpoint_until(&slot_is("invalidation_reason = 'idle_timeout'")).await?;
    lane.heal();
    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn a_backlog_is_confirmed_as_it_is_delivered_once_every_standby_has_the_row() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        let lane = stage.kafka_lane().await?;
        stage.stop(stage.stream().await?).await?;
        let postgres = &stage.postgres;
        postgres.execute("SELECT pg_create_physical_replication_slot('absent', true)").await?;
        stage.write_padded(500, 1000).await?;
        let early = postgres.wal_position().await?;
        for _ in 0..60 {
            stage.write_padded(500, 1000).await?;
        }

        lane.throttle(300_000);
        let relay = stage.start()?;
        postgres.until(&row_has(&format!("delivered >= '{early}'"))).await?;
        stage.heartbeats(2).await?;
        // That standby could come back with a copy of the slot, and without the row's last writes.
        assert!(
            postgres.value::<bool>(&slot_is(&format!("confirmed_flush_lsn < '{early}'"))).await?
        );
        postgres.drop_slot("absent").await?;
        postgres.until(&slot_is(&format!("confirmed_flush_lsn >= '{early}'"))).await?;
        assert!(stage.kafka.count(&stage.outbox.topic()).await? < 20_000, "the backlog has ended");

        lane.heal();
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_halted_pipeline_has_confirmed_what_came_before_and_decodes_nothing_again() -> Result<()>
{
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let (postgres, topic) = (&stage.postgres, stage.outbox.topic());
        stage.stream_and_stop().await?;
        postgres.write_wal("app", 10).await?;
        let before_bad = postgres.wal_position().await?;
        stage
            .outbox
            .insert_payload(&postgres.client().await?, "key", &payload_of(2_000_000))
            .await?;
        stage.write(8).await?;

        let relay = stage.start()?;
        relay.stopped_by(Reason::BadEvent).await?;
        postgres
            .until(&slot_is(&format!("confirmed_flush_lsn >= '{before_bad}' AND NOT active")))
            .await?;
        let streams = || postgres.log().matches("starting logical decoding").count();
        let before = streams();
        stage.heartbeats(3).await?;
        assert_eq!(streams(), before);

        stage.kafka.configure_topic(&topic, "max.message.bytes", "3000000").await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn passing_over_the_wal_of_other_tables_is_not_taken_for_a_lost_connection() -> Result<()> {
    // Before version 15 the server sends something for each transaction, which a link can slow down.
    let mut stage = Stage::new(14, Table::Created).await?;
    let proxy = stage.postgres_proxy()?;
    let relay = stage.stream().await?;
    proxy.block();
    relay.stopped_by(Reason::DatabaseUnreachable).await?;
    let others = "DO $$ BEGIN CREATE TABLE other (n int);
        FOR n IN 1..20000 LOOP INSERT INTO other VALUES (n); COMMIT; END LOOP; END $$";
    stage.postgres.execute(others).await?;
    proxy.heal();
    proxy.throttle(100_000);
    relay.stopped_by(Reason::CatchingUp).await?;
    proxy.heal();
    stage.flows(&relay).await?.exactly_once()
}
