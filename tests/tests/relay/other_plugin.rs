//! The way over from a slot of another plugin loses nothing, with the SQL of docs/migration.md.
//! `test_decoding` stands in for `decoderbufs`, and a query of the slot for the connector.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// The blocks of SQL in that section: the publication, the marker, the wait and the swap.
fn documented_steps() -> Result<[String; 4]> {
    let page = fs::read_to_string(tools::repository().join("docs/migration.md"))?;
    let section = page.split("\n## ").find(|it| it.starts_with("A slot of another plugin"));
    let blocks = section.context("the section is gone")?.split("```sql").skip(1);
    let steps = blocks.filter_map(|block| block.split("```").next());
    let steps = steps.map(|sql| sql.replace("public.outbox", "public.outbox_events"));
    Vec::from_iter(steps).try_into().ok().context("the section has other steps")
}

/// Reads and confirms the old slot, and gives the ids of its events.
async fn run_the_connector(stage: &Stage) -> Result<Vec<String>> {
    // Only what is flushed is decoded.
    stage.postgres.execute("CHECKPOINT").await?;
    let query = r"SELECT ARRAY(SELECT substring(data FROM ' id\[uuid\]:''([^'']+)')
        FROM pg_logical_slot_get_changes('debezium', NULL, NULL)
        WHERE data LIKE 'table public.outbox_events: INSERT%')";
    stage.postgres.value(query).await
}

async fn each_event_is_sent_once(version: u32) -> Result<()> {
    let [publish, mark, has_passed, swap] = documented_steps()?;
    let mut stage = Stage::new(version, Table::Own).await?;
    let connector = Debezium::connector(
        &stage.postgres,
        json!({
            "plugin.name": null,
            "table.include.list": "public.outbox_events",
            "snapshot.mode": "no_data",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
            "transforms.outbox.table.field.event.key": "aggregate_id",
        }),
    );
    stage.manifest =
        Manifest::import(&connector, &["--bootstrap-servers", &stage.kafka.bootstrap()]).await?;
    stage.migrate("SELECT pg_create_logical_replication_slot('debezium', 'test_decoding')").await?;
    stage.write(5).await?;

    let early = stage.start()?;
    assert_names(&early.stopped_by(Reason::SlotUnusable).await?, "#a-slot-of-another-plugin");
    early.terminate().await?;
    stage.migrate(&swap).await.expect_err("there is no marker");

    // pgoutput could not decode this event, which is older than the publication and commits after it.
    let writer = stage.postgres.client().await?;
    writer.batch_execute("BEGIN").await?;
    stage.outbox.insert(&writer, "before the publication").await?;
    stage.migrate(&publish).await?;
    let mut sent = run_the_connector(&stage).await?;
    let commit = async {
        let waits =
            "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted";
        stage.postgres.until(waits).await?;
        Ok(writer.batch_execute("COMMIT").await?)
    };
    tokio::try_join!(stage.migrate(&mark), commit)?;
    assert!(!stage.postgres.value::<bool>(&has_passed).await?);
    let refusal = stage.migrate(&swap).await.expect_err("the connector is behind the marker");
    assert_names(&format!("{refusal:#}"), "has not passed");

    let load = Workload::steady().start(&stage.outbox, &stage.postgres.uri());
    writer.batch_execute("BEGIN").await?;
    let spanning = stage.outbox.insert(&writer, "across the swap").await?;
    load.commit_more(20).await?;
    sent.extend(run_the_connector(&stage).await?);
    assert!(stage.postgres.value::<bool>(&has_passed).await?);
    load.commit_more(20).await?;
    stage.migrate(&swap).await?;
    writer.batch_execute("COMMIT").await?;

    let relay = stage.start()?;
    relay.ready().await?;
    load.commit_more(20).await?;
    load.stop().await?;
    let all: Vec<String> =
        stage.postgres.value("SELECT array_agg(id::text) FROM outbox_events").await?;
    let left = BTreeSet::from_iter(all.iter().filter(|id| !sent.contains(id)).map(String::as_str));
    assert!(left.contains(spanning.as_str()));
    eventually("Kafka has just what the connector left", DEADLINE, || async {
        let records = stage.records().await?;
        let ids = BTreeSet::from_iter(records.iter().filter_map(|record| record.header("id")));
        ensure!(ids == left, "it has {} ids for {}", ids.len(), left.len());
        Ok(())
    })
    .await?;
    assert_eq!(stage.postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 1);
    Ok(())
}

#[tokio::test]
async fn each_event_is_sent_once_on_the_oldest_postgres() -> Result<()> {
    each_event_is_sent_once(14).await
}

#[tokio::test]
async fn each_event_is_sent_once_on_the_newest_postgres() -> Result<()> {
    each_event_is_sent_once(NEWEST_POSTGRES).await
}
