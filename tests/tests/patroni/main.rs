//! Switchovers under real Patroni, with each way of telling it about the slot.

mod cluster;

use anyhow::{Result, ensure};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::cluster::Cluster;

const SLOT: &str = "orders";

/// Before PostgreSQL 17, Patroni drops any slot that it has not been told of, and it is Patroni that copies one.
async fn cluster_that_ignores_the_slot() -> Result<Cluster> {
    Cluster::start(14, json!({"ignore_slots": [{"name": SLOT}]})).await
}

async fn start_relay(cluster: &Cluster, kafka: &Kafka, on_gap: &str) -> Result<Relay> {
    let manifest = Manifest::new(&cluster.uri(), &kafka.bootstrap())
        .spec(json!({"postgres": {"slot": SLOT}, "delivery": {"onGap": on_gap}}));
    let relay = Relay::start(&manifest)?;
    relay.ready().await?;
    Ok(relay)
}

async fn switch_over_and_back(cluster: &mut Cluster, writers: Writers) -> Result<()> {
    for _ in 0..2 {
        writers.commit_more(100).await?;
        cluster.switch_over().await?;
    }
    writers.commit_more(100).await?;
    writers.stop().await.map(drop)
}

#[tokio::test]
async fn writers_follow_patroni_with_no_relay() -> Result<()> {
    let mut cluster = cluster_that_ignores_the_slot().await?;
    let (outbox, client) = (Outbox::unique("orders"), cluster.client().await?);
    outbox.create_plain_table(&client).await?;
    client
        .execute("SELECT pg_create_logical_replication_slot($1, 'pgoutput')::text", &[&SLOT])
        .await?;
    let writers = Workload::steady().start(&outbox, &cluster.uri());
    make_the_slot_permanent(&cluster).await?;

    switch_over_and_back(&mut cluster, writers).await?;

    let timeline = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)::int";
    assert_eq!(cluster.client().await?.query_one(timeline, &[]).await?.get::<_, i32>(0), 3);
    Ok(())
}

#[tokio::test]
async fn with_no_copy_of_the_slot_the_table_is_read_again() -> Result<()> {
    let (mut cluster, kafka) = (cluster_that_ignores_the_slot().await?, Kafka::shared().await?);
    let (outbox, _relay) =
        (Outbox::unique("orders"), start_relay(&cluster, &kafka, "Recover").await?);
    let writers = Workload::steady().start(&outbox, &cluster.uri());

    switch_over_and_back(&mut cluster, writers).await?;

    outbox.delivered(&cluster.client().await?, &kafka).await?.at_least_once()
}

#[tokio::test]
async fn a_permanent_slot_carries_the_stream_with_no_gap() -> Result<()> {
    let (mut cluster, kafka) = (cluster_that_ignores_the_slot().await?, Kafka::shared().await?);
    let (outbox, _relay) = (Outbox::unique("orders"), start_relay(&cluster, &kafka, "Halt").await?);
    let writers = Workload::steady().start(&outbox, &cluster.uri());
    make_the_slot_permanent(&cluster).await?;

    switch_over_and_back(&mut cluster, writers).await?;

    outbox.delivered(&cluster.client().await?, &kafka).await?.at_least_once()
}

/// Patroni neither drops nor copies a failover slot.
#[tokio::test]
async fn a_failover_slot_outlasts_its_relay_and_with_no_copy_the_table_is_read_again() -> Result<()>
{
    let (mut cluster, kafka) =
        (Cluster::start(NEWEST_POSTGRES, json!({})).await?, Kafka::shared().await?);
    start_relay(&cluster, &kafka, "Halt").await?.terminate().await?;
    // Patroni has been over the slots once it has dropped this one.
    let client = cluster.client().await?;
    client
        .batch_execute("SELECT pg_create_logical_replication_slot('unknown', 'pgoutput')")
        .await?;
    // It looks again when it has made a slot.
    cluster.configure(json!({"slots": {"spare": {"type": "physical"}}})).await?;
    eventually("only the pipeline's slot is left", DEADLINE, || async {
        let names = "SELECT slot_name::text FROM pg_replication_slots WHERE plugin IS NOT NULL";
        ensure!(client.query_one(names, &[]).await?.get::<_, &str>(0) == SLOT, "it is another");
        Ok(())
    })
    .await?;
    let (outbox, _relay) =
        (Outbox::unique("orders"), start_relay(&cluster, &kafka, "Recover").await?);
    let writers = Workload::steady().start(&outbox, &cluster.uri());

    switch_over_and_back(&mut cluster, writers).await?;

    outbox.delivered(&cluster.client().await?, &kafka).await?.at_least_once()
}

#[tokio::test]
async fn a_synchronized_slot_carries_the_stream_with_no_gap() -> Result<()> {
    let parameters = json!({"sync_replication_slots": "on", "hot_standby_feedback": "on"});
    let configuration = json!({"postgresql": {"use_slots": true, "parameters": parameters}});
    let (mut cluster, kafka) =
        (Cluster::start(NEWEST_POSTGRES, configuration).await?, Kafka::shared().await?);
    let (outbox, relay) = (Outbox::unique("orders"), start_relay(&cluster, &kafka, "Halt").await?);
    let writers = Workload::steady().start(&outbox, &cluster.uri());

    for has_made_the_slot in [true, false] {
        cluster.until_replica_has_synchronized(SLOT).await?;
        relay.reports(ConditionType::FailoverSafe, Reason::SlotCopiesReady).await?;
        cluster.switch_over().await?;
        writers.commit_more(100).await?;
        // A slot that began as a copy becomes one again.
        if has_made_the_slot {
            relay.reports(ConditionType::FailoverSafe, Reason::LeftoverSlot).await?;
            cluster.drop_slot_on_replica(SLOT).await?;
        }
    }

    writers.stop().await?;
    outbox.delivered(&cluster.client().await?, &kafka).await?.at_least_once()
}

/// Only once the slot exists: Patroni would otherwise make it, and it would not be the pipeline's own.
async fn make_the_slot_permanent(cluster: &Cluster) -> Result<()> {
    let slot = json!({"type": "logical", "database": "app", "plugin": "pgoutput"});
    cluster.configure(json!({"ignore_slots": null, "slots": {SLOT: slot}})).await?;
    cluster.until_replica_has(SLOT).await
}
