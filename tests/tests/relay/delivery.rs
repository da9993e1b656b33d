//! What is committed reaches Kafka, whatever happens to the relay or the broker.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::Role;
use outbox_tests::*;

use crate::stage::*;

#[tokio::test]
async fn the_smallest_pipeline_delivers_a_workload() -> Result<()> {
    on_each_postgres(async |version| {
        let (postgres, kafka) = (Postgres::start(version, &[]).await?, Kafka::shared().await?);
        let outbox = Outbox::unique("orders");
        let relay = Relay::start(&Manifest::new(&postgres.uri(), &kafka.bootstrap()))?;
        relay.ready().await?;
        assert_eq!(relay.get("/healthz").await?.0, 200);
        assert_eq!(relay.get("/readyz").await?.0, 200);

        Workload::default().start(&outbox, &postgres.uri()).finish().await?;

        let slot: String =
            postgres.value("SELECT slot_name::text FROM pg_replication_slots").await?;
        assert!(slot.starts_with("outbox_shop_orders_"), "{slot}");
        outbox.delivered(&postgres.client().await?, &kafka).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn events_that_kafka_never_acknowledged_outlive_a_killed_relay() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    lane.block();
    stage.write(100).await?;
    // Keepalives now carry positions beyond the events.
    stage.postgres.write_wal("app", 2).await?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    stage.heartbeats(1).await?;
    relay.kill().await?;
    assert_eq!(stage.report().await?.missing.len(), 100);
    lane.heal();

    stage.flows(&stage.start()?).await?.at_least_once()
}

#[tokio::test]
async fn restarts_between_overlapping_transactions_lose_nothing() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (outbox, quick) = (&stage.outbox, stage.postgres.client().await?);
    let mut slow = stage.postgres.client().await?;
    let mut relay = stage.stream().await?;

    for round in 0..scale(10, 100) {
        let spanning = slow.transaction().await?;
        outbox.insert(&spanning, "spanning").await?;
        outbox.insert(&quick, "quick").await?;
        outbox.copy(&quick, "copied", 3).await?;
        match round % 3 {
            0 => relay.kill().await?,
            1 => relay.terminate().await?,
            _ => {
                stage.delivered().await?;
                relay.terminate().await?;
            }
        }
        outbox.insert(&quick, "quick").await?;
        relay = stage.stream().await?;
        outbox.copy(&spanning, "spanning", 2).await?;
        spanning.commit().await?;
    }

    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn ten_rolling_updates_under_load_repeat_nothing() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let mut leader = stage.stream().await?;
    let writers = stage.load();

    for _ in 0..10 {
        let next = stage.start()?;
        next.role(Role::Follower).await?;
        writers.commit_more(10).await?;
        leader.terminate().await?;
        next.ready().await?;
        leader = next;
    }

    writers.stop().await?;
    stage.flows(&leader).await?.exactly_once()
}

#[tokio::test]
async fn a_huge_transaction_passes_a_slow_broker_in_flat_memory() -> Result<()> {
    let settings = [("wal_sender_timeout", "5s")];
    let mut stage = Stage::with_settings(NEWEST_POSTGRES, Table::Created, &settings).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    lane.throttle(10 << 20);

    // At either size it is more than the relay may hold.
    let (count, bytes) = scale((30_000, 3000), (1_000_000, 100));
    let mut client = stage.postgres.client().await?;
    let twin = client.transaction().await?;
    stage.outbox.insert_many(&twin, count, 8, bytes).await?;
    twin.rollback().await?;
    stage.write_padded(count, bytes).await?;

    let deadline = scale(3, 20) * DEADLINE;
    let report = stage.outbox.delivered_within(&client, &stage.kafka, deadline).await?;
    let peak = relay.peak_memory()?;
    assert!(peak < MEMORY_LIMIT, "{peak} bytes were resident");
    assert!(!stage.postgres.log().contains("due to replication timeout"));
    report.at_least_once()
}

#[tokio::test]
async fn keys_land_where_the_java_producer_puts_them() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.outbox = Outbox::unique("wide");
    stage.kafka.create_topic(&stage.outbox.topic(), 12, &[]).await?;
    let _relay = stage.stream().await?;

    // The hash treats the last one to three bytes apart, and bytes above 127 are negative in Java.
    let keys: Vec<_> =
        (0..1000).map(|n| format!("{n}{}", ["", "-a", "é", "注文"][n % 4])).collect();
    let mut client = stage.postgres.client().await?;
    let transaction = client.transaction().await?;
    for key in &keys {
        stage.outbox.insert(&transaction, key).await?;
    }
    transaction.commit().await?;

    let java = stage.kafka.java_partitions(&keys, 12).await?;
    let report = stage.delivered().await?;
    for record in stage.records().await? {
        let key = record.key_text().unwrap_or_default();
        assert_eq!(Some(&record.partition), java.get(key), "the partition of {key:?}");
    }
    report.exactly_once()
}

#[tokio::test]
async fn delivery_resumes_after_the_broker_is_killed_under_load() -> Result<()> {
    let postgres = Postgres::start(NEWEST_POSTGRES, &[]).await?;
    let mut stage = Stage::on(postgres, Kafka::private(&[]).await?, Table::Created).await?;
    let relay = stage.stream().await?;
    let writers = stage.load();
    stage.kafka.wait_for(&stage.outbox.topic(), 20).await?;

    stage.kafka.kill()?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    writers.stop().await?;
    stage.kafka.start_again().await?;

    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
#[ignore = "waits until the relay gives up on a producer, in make test-long"]
async fn delivery_resumes_after_the_broker_has_listed_no_brokers() -> Result<()> {
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::private(&[]))?;
    let mut stage = Stage::on(postgres, kafka, Table::Created).await?;
    let relay = stage.stream().await?;
    stage.flows(&relay).await?.exactly_once()?;

    stage.kafka.unregister().await?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    let writers = stage.load();
    writers.commit_more(20).await?;
    writers.stop().await?;
    stage.kafka.crash(0).await?;

    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn a_crash_of_postgres_under_load_is_no_gap() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let relay = stage.stream().await?;
        let writers = stage.load();
        writers.commit_more(20).await?;
        stage.checkpointed().await?;

        // The slot falls back to where it was last saved.
        stage.postgres.crash().await?;
        stage.postgres.start_again().await?;
        writers.commit_more(20).await?;

        writers.stop().await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}
