//! The relay holds up neither a shutdown of PostgreSQL nor the application's commits.

use anyhow::Result;
use outbox_crds::{Reason, status::Role};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn postgres_shuts_down_while_the_relay_is_idle() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;

        stage.shut_down().await?;
        relay.stopped_by(Reason::DatabaseUnreachable).await?;
        stage.postgres.start_again().await?;

        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn postgres_shuts_down_while_kafka_is_down_and_events_are_in_flight() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let lane = stage.kafka_lane().await?;
        let relay = stage.stream().await?;

        // A few events, and then so many that the relay must stop reading.
        for count in [10, scale(400, 4000)] {
            stage.flows(&relay).await?;
            lane.freeze();
            stage.write_padded(count, 100_000).await?;
            stage.shut_down().await?;
            stage.postgres.start_again().await?;
            lane.cut();
            lane.heal();
        }

        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_relay_that_cannot_drain_still_exits_and_loses_nothing() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;

    // The producer's threads are still reconnecting as the process exits, and must not crash it.
    for _ in 0..scale(1, 30) {
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;

        lane.block();
        stage.write(100).await?;
        let position = stage.postgres.wal_position().await?;
        stage
            .postgres
            .until(&format!("SELECT sent_lsn >= '{position}' FROM pg_stat_replication"))
            .await?;
        relay.terminate().await?;
        lane.heal();
    }

    stage.flows(&stage.start()?).await?.at_least_once()
}

#[tokio::test]
async fn the_relay_refuses_to_count_as_a_synchronous_standby() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let _standby = stage.standby("b", SlotSync::Off).await?;
        let relay = stage.stream().await?;

        stage.postgres.set("synchronous_standby_names", "ANY 1 (*)").await?;
        let message = relay.stopped_by(Reason::SynchronousStandby).await?;
        assert_names(&message, "synchronous_standby_names");
        let only_the_standby = "SELECT array_agg(application_name) = '{b}' FROM pg_stat_replication
                                WHERE state <> 'startup'";
        stage.postgres.until(only_the_standby).await?;
        stage.write(10).await?;

        stage.postgres.set("synchronous_standby_names", "b").await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn heartbeats_do_not_wait_for_a_synchronous_standby() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
    let relay = stage.stream().await?;
    stage.postgres.execute("ALTER ROLE postgres SET synchronous_commit = local").await?;

    stage.postgres.set("synchronous_standby_names", "absent").await?;
    stage.write(10).await?;
    stage.checkpointed().await?;

    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_smart_shutdown_ends_once_the_application_has_left_and_its_last_event_is_delivered()
-> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let (leader, follower) = (stage.stream().await?, stage.start()?);
        follower.role(Role::Follower).await?;
        let application = stage.postgres.client().await?;

        stage.postgres.stop_when_unused()?;
        eventually("no connection is taken", DEADLINE, || async {
            anyhow::ensure!(stage.postgres.client().await.is_err(), "one is");
            Ok(())
        })
        .await?;
        stage.outbox.insert(&application, "key").await?;
        stage.outbox.delivered(&application, &stage.kafka).await?;
        drop(application);
        stage.postgres.stopped(DEADLINE / 3).await?;

        stage.postgres.start_again().await?;
        // Either may win the lease.
        drop(follower);
        stage.flows(&leader).await?.at_least_once()
    })
    .await
}
