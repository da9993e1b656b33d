//! From Debezium on Kafka Connect to a pipeline and back, under load, as docs/migration.md has it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use outbox_crds::Reason;
use outbox_postgres::teardown::Outcome;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::{roles::delete, stage::assert_names};

const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";

/// One connector, named as its slot, with a table and a topic of its own.
struct Route {
    outbox: Outbox,
    slot: &'static str,
    connector: Value,
}

impl Route {
    async fn new(
        postgres: &Postgres,
        kafka: &Kafka,
        slot: &'static str,
        patch: Value,
    ) -> Result<Self> {
        let outbox = Outbox { table: format!("{slot}_outbox"), ..Outbox::unique(slot) };
        outbox.create_plain_table(&postgres.client().await?).await?;
        kafka.create_topic(&outbox.topic(), 6, &[]).await?;
        let common = json!({
            "name": slot,
            "topic.prefix": slot,
            "table.include.list": format!("public.{}", outbox.table),
            "poll.interval.ms": 50,
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
            "transforms.outbox.table.field.event.key": "aggregate_id",
        });
        let mut connector = Debezium::connector(postgres, common);
        json_patch::merge(&mut connector, &patch);
        Ok(Self { outbox, slot, connector })
    }

    async fn ask(&self, debezium: &Debezium, method: &str, what: &str) -> Result<Value> {
        debezium.rest(method, &format!("{}/{what}", self.slot), Value::Null).await
    }

    /// Waits until Debezium, or else the relay, has sent an event that is written now.
    async fn flows(&self, postgres: &Postgres, kafka: &Kafka, by_debezium: bool) -> Result<()> {
        let id = self.outbox.insert(&postgres.client().await?, "probe").await?;
        eventually(&format!("{} has the event {id}", self.slot), DEADLINE, || async {
            let records = kafka.read(&self.outbox.topic()).await?;
            let is_it = |r: &Record| r.header("id") == Some(&id) && is_debeziums(r) == by_debezium;
            ensure!(records.iter().any(is_it), "it has {} others", records.len());
            Ok(())
        })
        .await
    }

    /// Waits until the topic has exactly the table's ids, and gives each one's records.
    async fn copies(&self, postgres: &Postgres, kafka: &Kafka) -> Result<Vec<Vec<Record>>> {
        let ids = format!("SELECT array_agg(id::text) FROM {}", self.outbox.table);
        let ids = BTreeSet::from_iter(postgres.value::<Vec<String>>(&ids).await?);
        eventually(&format!("{} has lost nothing", self.slot), DEADLINE, || async {
            let mut copies = BTreeMap::<String, Vec<Record>>::new();
            for record in kafka.read(&self.outbox.topic()).await? {
                copies
                    .entry(record.header("id").unwrap_or_default().into())
                    .or_default()
                    .push(record);
            }
            ensure!(copies.keys().eq(&ids), "it has {} ids for {}", copies.len(), ids.len());
            Ok(copies.into_values().collect())
        })
        .await
    }
}

fn is_debeziums(record: &Record) -> bool {
    record.header("__debezium.context.connectorName").is_some()
}

/// What must not depend on who sent the record.
fn essence(record: &Record) -> Record {
    let mut record = Record { offset: 0, ..record.clone() };
    record.headers.retain(|(name, _)| !name.starts_with("__debezium.context."));
    Record { timestamp_ms: None, ..record }
}

async fn publications(postgres: &Postgres) -> Result<String> {
    let query = "SELECT coalesce(json_agg(json_build_array(p, p.xmin::text, ARRAY(
                     SELECT r::text FROM pg_publication_rel r WHERE prpubid = p.oid ORDER BY 1))
                     ORDER BY p.oid)::text, 'none')
                 FROM pg_publication p";
    postgres.value(query).await
}

#[tokio::test]
async fn one_pipeline_takes_over_the_tables_of_a_pattern_and_resends_nothing() -> Result<()> {
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::shared())?;
    let (postgres, kafka) = (&postgres, &kafka);
    let shared = json!({
        "name": "shards", "slot.name": "shards", "publication.autocreate.mode": "filtered",
        "table.include.list": r"public\.shard.*_outbox",
    });
    let route = async |name| Route::new(postgres, kafka, name, shared.clone()).await;
    let routes = [route("shard1").await?, route("shard2").await?];
    for route in &routes {
        route.outbox.insert_many(&postgres.client().await?, 20, 5, 0).await?;
    }
    let settings = [("offset.flush.interval.ms", "500")];
    let mut debezium = Debezium::with_settings(kafka, &settings, tools::QUICK_JVM).await?;
    debezium.start(&[&routes[0].connector])?;
    debezium.streams(postgres, "shards").await?;
    let loads =
        routes.each_ref().map(|route| Workload::steady().start(&route.outbox, &postgres.uri()));
    for route in &routes {
        route.flows(postgres, kafka, true).await?;
    }
    let connector = debezium.rest("GET", "shards", Value::Null).await?;
    debezium.stop().await?;
    loads[0].commit_more(30).await?;

    let imported =
        Manifest::imported_text(&connector, &["--bootstrap-servers", &kafka.bootstrap()]).await?;
    let relay = Relay::start_from(&imported)?;
    for load in loads {
        load.commit_more(30).await?;
        load.stop().await?;
    }
    for route in &routes {
        route.flows(postgres, kafka, false).await?;
        for copies in route.copies(postgres, kafka).await? {
            let is_old = copies[0].key_text().is_some_and(|key| key.starts_with("bulk"));
            assert!(!is_old || copies.iter().all(is_debeziums), "a row from before was sent again");
            assert!(copies.iter().all(|copy| essence(copy) == essence(&copies[0])));
        }
    }
    assert_eq!(postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 1);

    let late = route("shard3").await?;
    late.outbox.insert(&postgres.client().await?, "early").await?;
    relay.ready().await?;
    late.copies(postgres, kafka).await.map(drop)
}

#[tokio::test]
async fn a_pipeline_takes_over_from_debezium_and_hands_back() -> Result<()> {
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::shared())?;
    let (postgres, kafka) = (&postgres, &kafka);
    // Debezium's default publication is FOR ALL TABLES, which takes a superuser.
    postgres.execute("ALTER ROLE app SUPERUSER; CREATE TABLE beats (n int PRIMARY KEY)").await?;
    let plain = Route::new(postgres, kafka, "debezium", json!({})).await?;
    let rich = json!({
        "slot.name": "filtered",
        "publication.name": "filtered",
        "publication.autocreate.mode": "filtered",
        "table.include.list": r"public\.(filtered_outbox|beats)",
        "heartbeat.action.query": "DELETE FROM beats",
        // The slot stays where it began, so the relay repeats each record, and the two can be compared.
        "lsn.flush.mode": "manual",
        "key.converter": JSON,
        "value.converter": JSON,
        "transforms.outbox.table.fields.additional.placement":
            "event_type:header:type,created_at:header,seq:envelope",
    });
    let rich = Route::new(postgres, kafka, "filtered", rich).await?;
    let routes = [&plain, &rich];

    plain.outbox.insert_many(&postgres.client().await?, 20, 5, 0).await?;
    // Debezium confirms the slot when the worker stores its offsets.
    let settings = [("offset.flush.interval.ms", "500")];
    let mut debezium = Debezium::with_settings(kafka, &settings, tools::QUICK_JVM).await?;
    debezium.start(&routes.map(|route| &route.connector))?;
    for route in routes {
        debezium.streams(postgres, route.slot).await?;
    }
    let published = publications(postgres).await?;
    assert_names(&published, r#""puballtables":true"#);
    let loads = routes.map(|route| Workload::steady().start(&route.outbox, &postgres.uri()));
    let more = async || loads[0].commit_more(30).await.and(loads[1].commit_more(30).await);
    more().await?;
    for route in routes {
        route.flows(postgres, kafka, true).await?;
    }

    let flags = ["--bootstrap-servers", &kafka.bootstrap()];
    let start = async |route: &Route| {
        let connector = debezium.rest("GET", route.slot, Value::Null).await?;
        Relay::start_from(&Manifest::imported_text(&connector, &flags).await?)
    };
    let early = start(&plain).await?;
    early.stopped_by(Reason::SlotInUse).await?;
    plain.flows(postgres, kafka, true).await?;
    for route in routes {
        route.ask(&debezium, "PUT", "stop").await?;
    }
    postgres
        .until(&format!(
            "SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{}'",
            rich.slot
        ))
        .await?;
    let stopped: String = postgres.value("SELECT pg_current_wal_lsn()::text").await?;
    more().await?;
    let relays = [early, start(&rich).await?];
    for (route, relay) in routes.iter().zip(&relays) {
        relay.ready().await?;
        route.flows(postgres, kafka, false).await?;
    }
    // As after any real use, the slots no longer have the WAL at Debezium's offsets.
    let moved = format!("SELECT bool_and(restart_lsn > '{stopped}') FROM pg_replication_slots");
    postgres.checkpoint_until(&moved).await?;

    for (route, relay) in routes.iter().zip(&relays) {
        relay.terminate().await?;
        let manifest = Manifest::import(&route.connector, &flags).await?;
        assert_eq!(delete(&manifest).await?, Outcome::Retained { slot_left: true });
    }
    assert_eq!(publications(postgres).await?, published);
    more().await?;
    for route in routes {
        route.ask(&debezium, "DELETE", "offsets").await?;
        let mut config = route.ask(&debezium, "GET", "config").await?;
        config["snapshot.mode"] = "no_data".into();
        debezium.rest("PUT", &format!("{}/config", route.slot), config).await?;
        route.ask(&debezium, "PUT", "resume").await?;
    }
    for route in routes {
        debezium.streams(postgres, route.slot).await?;
        route.flows(postgres, kafka, true).await?;
    }
    for load in loads {
        load.stop().await?;
    }

    let mut compared = 0;
    for route in routes {
        let mut partitions = BTreeMap::new();
        for copies in route.copies(postgres, kafka).await? {
            let first = essence(&copies[0]);
            assert_eq!(
                *partitions.entry(first.key.clone()).or_insert(first.partition),
                first.partition
            );
            copies.iter().for_each(|copy| assert_eq!(essence(copy), first));
            compared +=
                usize::from(copies.iter().any(is_debeziums) && !copies.iter().all(is_debeziums));
        }
    }
    assert!(compared >= 30, "only {compared} events were sent by both");
    plain.outbox.check(&postgres.client().await?, kafka).await?.at_least_once()?;

    // A second takeover finds that someone else has moved the slot.
    debezium.stop().await?;
    let manifest = Manifest::import(&plain.connector, &flags).await?;
    let relay = Relay::start(&manifest)?;
    let accepted = Relay::task(&manifest, &["accept-gap", "--gap", &relay.halted().await?]).await?;
    assert!(accepted.status.success(), "{accepted:?}");
    plain.flows(postgres, kafka, false).await?;
    relay.terminate().await?;

    // Even with Delete, only the slot goes.
    let published = publications(postgres).await?;
    for route in routes {
        let manifest = Manifest::import(&route.connector, &flags).await?;
        let manifest = manifest.spec(json!({"deletionPolicy": "Delete"}));
        assert_eq!(delete(&manifest).await?, Outcome::Removed);
    }
    assert!(postgres.value::<bool>("SELECT count(*) = 0 FROM pg_replication_slots").await?);
    assert_eq!(publications(postgres).await?, published);
    Ok(())
}
