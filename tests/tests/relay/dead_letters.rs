//! A bad event is parked before anything passes it, and its neighbours arrive in order.

use anyhow::Result;
use outbox_crds::{RESEND_HEADER, Reason};
use outbox_tests::*;
use serde_json::json;

use crate::{bad_events::payload_of, dated::*, stage::*};

impl Stage {
    /// The ids of the parked events, oldest first.
    pub async fn dead_letters(&self) -> Result<Vec<String>> {
        self.postgres
            .value("SELECT ARRAY(SELECT id FROM outbox_operator.dead_letters ORDER BY seq)")
            .await
    }

    /// Waits for an event written now, and gives the report, in which exactly the `parked` may be missing.
    async fn all_but(&self, parked: &[String]) -> Result<Report> {
        self.write(1).await?;
        let mut report = eventually("all else is delivered", DEADLINE, || async {
            let report = self.report().await?;
            anyhow::ensure!(report.missing.iter().all(|id| parked.contains(id)), "{report:?}");
            Ok(report)
        })
        .await?;
        assert_eq!(self.dead_letters().await?, parked);
        assert_eq!(std::mem::take(&mut report.missing).len(), parked.len());
        Ok(report)
    }

    pub async fn retry(&self, ids: &[&str]) -> Result<Finished> {
        let ids = ids.iter().flat_map(|id| ["--id", id]);
        Relay::task(&self.manifest, &Vec::from_iter(["retry-dead-letters"].into_iter().chain(ids)))
            .await
    }
}

async fn parking(guarantee: &str) -> Result<Stage> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter", "guarantee": guarantee}}));
    Ok(stage)
}

#[tokio::test]
async fn an_event_too_large_for_its_topic_is_parked_whole_and_retried_once_it_fits() -> Result<()> {
    for guarantee in ["AtLeastOnce", "ExactlyOnce"] {
        let stage = parking(guarantee).await?;
        let (outbox, mut client) = (&stage.outbox, stage.postgres.client().await?);
        let relay = stage.stream().await?;

        // The first is the producer's first record.
        let transaction = client.transaction().await?;
        let first = outbox.insert_payload(&transaction, "key", &payload_of(2_000_000)).await?;
        outbox.copy(&transaction, "key", 50).await?;
        let second = outbox.insert_payload(&transaction, "key", &payload_of(5_000_000)).await?;
        outbox.copy(&transaction, "key", 50).await?;
        transaction.commit().await?;
        stage.all_but(&[first.clone(), second.clone()]).await?.exactly_once()?;
        relay
            .until("it counts them", |status| status.dead_letters.filter(|count| *count == 2))
            .await?;
        assert!(!relay.log().contains("confidential"));

        assert_names(
            &stage.retry(&["nobody"]).await?.stderr,
            r#"No dead letter has the id "nobody""#,
        );
        stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "3000000").await?;
        assert_names(&stage.retry(&[]).await?.stderr, &second);
        assert_eq!(stage.dead_letters().await?, [second.as_str()]);
        stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "6000000").await?;
        assert_names(&stage.retry(&[&second]).await?.stdout, "1 event sent");

        let mut report = stage.all_but(&[]).await?;
        report.out_of_order.retain(|id| ![&first, &second].contains(&id));
        report.exactly_once()?;
        let retried =
            stage.records().await?.into_iter().filter(|r| r.header(RESEND_HEADER) == Some("retry"));
        assert_eq!(retried.count(), 2);
        let peak = relay.peak_memory()?;
        assert!(peak < 2 * MEMORY_LIMIT, "{peak} bytes were resident");
    }
    Ok(())
}

/// Below the size of a batch, a record goes with its neighbours, and Kafka refuses them all.
#[tokio::test]
async fn a_culprit_within_a_batch_is_found_in_the_stream_and_in_a_recovery() -> Result<()> {
    for guarantee in ["AtLeastOnce", "ExactlyOnce"] {
        let mut stage = parking(guarantee).await?;
        stage.recover_gaps();
        let (outbox, mut client) = (&stage.outbox, stage.postgres.client().await?);
        stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "20000").await?;
        stage.stop(stage.stream().await?).await?;

        let mut parked = Vec::new();
        for loses_slot in [false, true] {
            let transaction = client.transaction().await?;
            for neighbours in [20, 1, 20] {
                parked.push(outbox.insert_payload(&transaction, "key", &payload_of(30_000)).await?);
                outbox.copy(&transaction, "key", neighbours).await?;
            }
            transaction.commit().await?;
            if loses_slot {
                stage.postgres.drop_slot(SLOT).await?;
            }
            let relay = stage.start()?;
            let report = stage.all_but(&parked).await?;
            if guarantee == "ExactlyOnce" && !loses_slot {
                report.exactly_once()?
            } else {
                report.at_least_once()?
            }
            stage.checkpointed().await?;
            stage.stop(relay).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn nothing_passes_an_event_that_cannot_be_parked_and_a_changed_mapping_sends_it() -> Result<()>
{
    let mut stage = parking("AtLeastOnce").await?;
    let relay = stage.stream().await?;
    stage
        .migrate("ALTER TABLE outbox_operator.dead_letters ADD CONSTRAINT shut CHECK (false)")
        .await?;
    let odd = Outbox { aggregate_type: "it's no topic".into(), ..stage.outbox.clone() };
    let bad = odd.insert(&stage.postgres.client().await?, "key").await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::DatabaseError).await?, &bad);
    relay.kill().await?;
    assert_eq!(stage.records().await?, []);

    stage.migrate("ALTER TABLE outbox_operator.dead_letters DROP CONSTRAINT shut").await?;
    let relay = stage.start()?;
    stage.flows(&relay).await?.exactly_once()?;
    assert_eq!(stage.dead_letters().await?, [bad.as_str()]);
    stage.stop(relay).await?;

    stage.spec(json!({"record": {"topic": stage.outbox.topic()}}));
    let _relay = stage.stream().await?;
    assert_names(&stage.retry(&[]).await?.stdout, "1 event sent");
    assert_eq!(stage.report().await?.phantom, [bad]);
    Ok(())
}

#[tokio::test]
async fn a_row_past_the_size_limit_is_parked_by_reference_and_kept_from_retention() -> Result<()> {
    let mut stage = Stage::bare(NEWEST_POSTGRES, json!({})).await?;
    stage.spec(json!({"outbox": {"retention": "1d"}, "delivery": {"onBadEvent": "DeadLetter"}}));
    // The id follows the large column. One row lies in a partition, and one in the default.
    stage
        .migrate(
            "CREATE TABLE outbox_events (payload text, id text, aggregate_type text, aggregate_id text,
                created_at timestamptz) PARTITION BY RANGE (created_at);
             CREATE TABLE rest PARTITION OF outbox_events DEFAULT",
        )
        .await?;
    stage.add_partitions([-5]).await?;
    let insert = |id: &str, bytes: u32, days: u32| {
        format!(
            "INSERT INTO outbox_events VALUES (repeat('x', {bytes}), $${id}$$, '{}', 'key', now() - interval '{days} days');",
            stage.outbox.aggregate_type
        )
    };
    let lock = stage.postgres.client().await?;
    lock.batch_execute(&format!("CREATE VIEW pin AS TABLE {}", partition(-5))).await?;
    let relay = stage.stream().await?;
    stage
        .migrate(
            &[insert("it's", 70_000_000, 5), insert("b", 9_000_000, 9), insert("c", 1, 9)].concat(),
        )
        .await?;
    stage
        .postgres
        .until("SELECT count(*) = 2 FROM outbox_operator.dead_letters WHERE columns IS NULL")
        .await?;
    lock.batch_execute("DROP VIEW pin").await?;

    says(&relay, Reason::RetentionHeld, "a dead letter refers to").await?;
    stage
        .postgres
        .until("SELECT array_agg(id ORDER BY id) = '{b,it''s}' FROM outbox_events")
        .await?;
    assert_names(&stage.retry(&["b"]).await?.stderr, "still larger than 8 MiB");
    let peak = relay.peak_memory()?;
    assert!(peak < MEMORY_LIMIT, "{peak} bytes were resident");

    stage.migrate("UPDATE outbox_events SET payload = 'short'").await?;
    assert_names(&stage.retry(&[]).await?.stdout, "2 events sent");
    let records = stage.records().await?;
    let sent = Vec::from_iter(records.iter().filter_map(|r| r.header("id").zip(r.value_text())));
    assert_eq!(sent, [("c", "x"), ("it's", "short"), ("b", "short")]);
    stage.loses(&partition(-5)).await?;

    stage.migrate(&(insert("gone", 9_000_000, 0) + "DELETE FROM outbox_events")).await?;
    stage.migrate(&(insert("next", 1, 0) + "DELETE FROM outbox_events")).await?;
    let message = relay.stopped_by(Reason::BadEvent).await?;
    let (_, remedy) = message.trim_end_matches('.').split_once("run ").unwrap();
    eventually("the slot is advanced", DEADLINE, || stage.postgres.execute(remedy)).await?;
    stage.task("accept-gap", &relay.halted().await?).await?;
    let records = stage.kafka.wait_for(&stage.outbox.topic(), 4).await?;
    assert_eq!(records[3].header("id"), Some("next"));
    Ok(())
}

#[tokio::test]
async fn equal_events_with_no_id_are_each_parked_and_a_repeat_is_not_counted() -> Result<()> {
    let mut stage = parking("AtLeastOnce").await?;
    stage.spec(json!({"outbox": {"table": "plain", "create": false}}));
    stage
        .migrate(
            "CREATE TABLE plain (id text, aggregate_type text, aggregate_id text, payload text)",
        )
        .await?;
    let relay = stage.stream().await?;
    let bad = "(NULL, 'a'), (NULL, 'a'), ('same', NULL), ('same', NULL)";
    let good = format!("('last', '{}')", stage.outbox.aggregate_type);
    stage.migrate(&format!("INSERT INTO plain VALUES {bad}, {good}")).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;

    let parked =
        "SELECT ARRAY(SELECT coalesce(id, 'none') FROM outbox_operator.dead_letters ORDER BY seq)";
    assert_eq!(stage.postgres.value::<Vec<String>>(parked).await?, ["none", "none", "same"]);
    assert_eq!(relay.metric("dead_letters_total").await?, 3.0);
    Ok(())
}
