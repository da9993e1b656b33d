//! The harness's own servers do what the other tests rely on.

use std::time::Duration;

use anyhow::{Context, Result};
use outbox_tests::*;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tokio::time::timeout;

/// Long enough to see that something does not happen. A slow machine cannot fail such a check.
const A_MOMENT: Duration = Duration::from_millis(500);

async fn rows(server: &Postgres) -> Result<i64> {
    let client = server.client().await?;
    Ok(client.query_one("SELECT count(*) FROM outbox_events", &[]).await?.get(0))
}

#[tokio::test]
async fn writers_follow_a_switchover_and_a_failover() -> Result<()> {
    on_each_postgres(async |version| {
        let sync = if version >= 17 { SlotSync::On } else { SlotSync::Off };
        let mut a = Postgres::start(version, &[]).await?;
        let outbox = Outbox::unique("orders");
        outbox.create_plain_table(&a.client().await?).await?;
        let mut b = a.standby("b", sync).await?;
        let uri = Postgres::uri_at(&[a.address(), b.address()]);
        let writers = Workload::steady().start(&outbox, &uri);
        writers.commit_more(10).await?;

        a.switch_over(&b, "a", sync).await?;
        writers.commit_more(10).await?;
        a.caught_up_with(&b).await?;
        b.crash().await?;
        a.promote().await?;
        let before = rows(&a).await?;
        writers.commit_more(20).await?;

        assert!(writers.reconnects() >= 2);
        writers.stop().await?;
        assert!(rows(&a).await? > before);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_backup_and_a_dump_bring_back_their_rows() -> Result<()> {
    let mut server = Postgres::start(18, &[]).await?;
    let (outbox, client) = (Outbox::unique("orders"), server.client().await?);
    outbox.create_plain_table(&client).await?;
    outbox.insert_many(&client, 5, 2, 10).await?;
    let backup = server.backup().await?;
    outbox.copy(&client, "a \"key\"", 2).await?;
    let dump = server.dump().await?;

    server.restore(&backup).await?;
    assert_eq!(rows(&server).await?, 5);
    server.restore_dump(&dump).await?;
    assert_eq!(rows(&server).await?, 7);
    Ok(())
}

#[tokio::test]
async fn a_server_can_demand_a_client_certificate() -> Result<()> {
    let server = Postgres::start(18, &[]).await?;
    let authority = Authority::new("test")?;
    server.enable_tls(&authority.server(&[&host().to_string()])?, &authority).await?;
    server.set_hba("hostssl all app all cert").await?;
    let refusal = format!("{:#}", server.client().await.unwrap_err());
    assert!(refusal.contains("no pg_hba.conf entry"), "{refusal}");

    let (files, identity) = (Scratch::new("tls")?, authority.client("app")?);
    let output = server
        .program("psql")
        .env("PGSSLMODE", "verify-full")
        .env("PGSSLROOTCERT", files.write("ca", authority.certificate()?)?)
        .env("PGSSLCERT", files.write("certificate", identity.certificate)?)
        .env("PGSSLKEY", files.write("key", identity.key)?)
        .args(["-XAtc", "SELECT rolsuper, rolreplication FROM pg_roles WHERE rolname = user"])
        .arg(server.uri())
        .output()?;
    assert_eq!(output.stdout, b"f|t\n", "{output:?}");
    Ok(())
}

#[tokio::test]
async fn pgbouncer_shares_one_backend_between_clients() -> Result<()> {
    let server = Postgres::start(18, &[]).await?;
    let pooler = PgBouncer::start(&server).await?;
    let (first, second) = (connect(&pooler.uri()).await?, connect(&pooler.uri()).await?);
    eventually("both clients meet one backend", DEADLINE, || async {
        let backend = "SELECT pg_backend_pid()";
        let one: i32 = first.query_typed(backend, &[]).await?[0].get(0);
        let other: i32 = second.query_typed(backend, &[]).await?[0].get(0);
        anyhow::ensure!(one == other, "{one} and {other}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_proxy_freezes_throttles_blocks_and_moves() -> Result<()> {
    let (a, b) = (Postgres::start(18, &[]).await?, Postgres::start(18, &[]).await?);
    let proxy = Proxy::start(a.address())?;
    let uri = Postgres::uri_at(&[proxy.address()]);
    let client = connect(&uri).await?;

    proxy.freeze();
    assert!(timeout(A_MOMENT, client.batch_execute("SELECT 1")).await.is_err());
    proxy.heal();
    proxy.throttle(1000);
    assert!(timeout(A_MOMENT, client.batch_execute("SELECT repeat('x', 500000)")).await.is_err());
    proxy.heal();
    client.batch_execute("SELECT 1").await?;

    proxy.freeze_after(1);
    client.batch_execute("SELECT 1").await?;
    assert!(timeout(A_MOMENT, client.batch_execute("SELECT 1")).await.is_err());
    proxy.frozen().await?;

    proxy.block();
    assert!(client.batch_execute("SELECT 1").await.is_err());
    assert!(connect(&uri).await.is_err());
    proxy.move_to(b.address());
    proxy.heal();
    let row = connect(&uri).await?.query_one("SELECT inet_server_port()", &[]).await?;
    assert_eq!(row.get::<_, i32>(0), i32::from(b.address().port()));
    Ok(())
}

fn producer(bootstrap: &str) -> Result<FutureProducer> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap).set("partitioner", "murmur2_random");
    Ok(config.set("enable.idempotence", "true").set("linger.ms", "0").create()?)
}

async fn send(producer: &FutureProducer, topic: &str, [id, key, value]: [&str; 3]) -> Result<()> {
    let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
    let record = FutureRecord::to(topic).key(key).payload(value).headers(headers);
    producer.send(record, DEADLINE).await.map_err(|(error, _)| error)?;
    Ok(())
}

#[tokio::test]
async fn a_blocked_lane_stops_only_its_own_clients() -> Result<()> {
    let kafka = Kafka::shared().await?;
    let (lane, topic) = (kafka.lane().await?, unique("lane"));
    kafka.create_topic(&topic, 1, &[]).await?;
    let (on_lane, direct) = (producer(&lane.bootstrap())?, producer(&kafka.bootstrap())?);
    send(&on_lane, &topic, ["1", "key", "before"]).await?;

    lane.block();
    assert!(timeout(A_MOMENT, send(&on_lane, &topic, ["3", "key", "held"])).await.is_err());
    send(&direct, &topic, ["2", "key", "direct"]).await?;
    lane.heal();

    let records = kafka.wait_for(&topic, 3).await?;
    let values: Vec<_> = records.iter().filter_map(Record::value_text).collect();
    assert_eq!(values, ["before", "direct", "held"]);
    kafka.delete_topic(&topic).await?;
    assert_eq!(kafka.read(&topic).await?, []);
    Ok(())
}

#[tokio::test]
async fn the_checker_follows_a_workload_into_kafka() -> Result<()> {
    let (server, kafka) = (Postgres::start(18, &[]).await?, Kafka::shared().await?);
    let (outbox, client) = (Outbox::unique("orders"), server.client().await?);
    outbox.create_plain_table(&client).await?;
    kafka.create_topic(&outbox.topic(), 3, &[]).await?;
    let workload = Workload { transactions: 30, ..Workload::default() };
    assert!(workload.start(&outbox, &server.uri()).finish().await? >= 30);
    let report = outbox.check(&client, &kafka).await?;
    assert_eq!(report.missing.len(), report.committed);

    let producer = producer(&kafka.bootstrap())?;
    let query = "SELECT id::text, aggregate_id, payload::text FROM outbox_events ORDER BY seq";
    for row in client.query(query, &[]).await? {
        send(&producer, &outbox.topic(), [0, 1, 2].map(|column| row.get(column))).await?;
    }
    outbox.delivered(&client, &kafka).await?.exactly_once()?;

    let records = kafka.read(&outbox.topic()).await?;
    let key = |record: &Record| record.key_text().map(String::from).context("no key");
    let keys = records.iter().map(key).collect::<Result<Vec<_>>>()?;
    let java = kafka.java_partitions(&keys, 3).await?;
    assert!(records.iter().zip(&keys).all(|(record, key)| java[key] == record.partition));
    Ok(())
}

#[tokio::test]
async fn a_private_broker_keeps_its_records_through_a_kill() -> Result<()> {
    let mut kafka = Kafka::private(&[("num.partitions", "2")]).await?;
    send(&producer(&kafka.bootstrap())?, "kept", ["1", "key", "value"]).await?;
    kafka.kill()?;
    kafka.start_again().await?;
    assert_eq!(kafka.wait_for("kept", 1).await?[0].header("id"), Some("1"));
    assert_eq!(kafka.end_offsets("kept").await?.len(), 2);
    Ok(())
}
