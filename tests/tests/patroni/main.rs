//! Switchovers under real Patroni, with each way of telling it about the slot.

mod cluster;

use anyhow::Result;
use outbox_tests::*;
use serde_json::json;

use crate::cluster::Cluster;

const SLOT: &str = "orders";

/// Patroni drops any slot that it has not been told of.
async fn cluster_that_ignores_the_slot() -> Result<Cluster> {
    Cluster::start(json!({"ignore_slots": [{"name": SLOT}]})).await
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

/// Only once the slot exists: Patroni would otherwise make it, and it would not be the pipeline's own.
async fn make_the_slot_permanent(cluster: &Cluster) -> Result<()> {
    let slot = json!({"type": "logical", "database": "app", "plugin": "pgoutput"});
    cluster.configure(json!({"ignore_slots": null, "slots": {SLOT: slot}})).await?;
    cluster.until_replica_has(SLOT).await
}
