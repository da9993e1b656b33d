//! An event that cannot be sent stops the pipeline and names itself. Nothing passes it.

use std::time::Instant;

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::{metrics::*, stage::*};

pub fn payload_of(bytes: usize) -> Value {
    json!({"confidential": "x".repeat(bytes)})
}

#[tokio::test]
async fn an_event_too_large_for_its_topic_halts_until_the_limit_is_raised() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (outbox, client) = (&stage.outbox, stage.postgres.client().await?);
    let relay = stage.stream().await?;

    let before = outbox.insert(&client, "key").await?;
    let large = outbox.insert_payload(&client, "key", &payload_of(5_000_000)).await?;
    let after = outbox.insert(&client, "key").await?;

    assert_names(&relay.stopped_by(Reason::BadEvent).await?, &large);
    assert_eq!(ids(&stage).await?, [before.as_str()]);
    assert!(!relay.log().contains("confidential"));

    stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "6000000").await?;
    stage.delivered().await?;
    assert_eq!(ids(&stage).await?, [before, large, after]);
    stage.flows(&relay).await?.at_least_once()
}

/// A broker takes any sequence number from a producer that it does not know yet.
#[tokio::test]
async fn nothing_overtakes_a_refused_event_that_is_the_first_of_its_partition() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (outbox, mut client) = (&stage.outbox, stage.postgres.client().await?);
    let relay = stage.stream().await?;

    let transaction = client.transaction().await?;
    let large = outbox.insert_payload(&transaction, "key", &payload_of(2_000_000)).await?;
    outbox.copy(&transaction, "key", 100).await?;
    transaction.commit().await?;

    assert_names(&relay.stopped_by(Reason::BadEvent).await?, &large);
    assert_eq!(stage.records().await?, []);
    stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "3000000").await?;
    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn an_event_past_the_size_limit_of_the_relay_halts_in_flat_memory() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (outbox, client) = (&stage.outbox, stage.postgres.client().await?);
    stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "100000000").await?;
    let relay = stage.stream().await?;

    let before = outbox.insert(&client, "key").await?;
    let insert = "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
                  VALUES ($1, 'key', 'Huge', to_jsonb(repeat('x', 70000000))) RETURNING id::text";
    let huge: String = client.query_one(insert, &[&outbox.aggregate_type]).await?.get(0);
    outbox.insert(&client, "key").await?;

    assert_names(&relay.stopped_by(Reason::BadEvent).await?, huge);
    stage.kafka.wait_for(&outbox.topic(), 1).await?;
    assert_eq!(ids(&stage).await?, [before]);
    let peak = relay.peak_memory()?;
    assert!(peak < MEMORY_LIMIT, "{peak} bytes were resident");
    Ok(())
}

#[tokio::test]
async fn an_event_with_no_valid_topic_halts_until_the_template_is_changed() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let relay = stage.stream().await?;
    let odd = Outbox { aggregate_type: "no such topic!".into(), ..stage.outbox.clone() };

    let before = Instant::now();
    let bad = odd.insert(&stage.postgres.client().await?, "key").await?;
    let written = Instant::now();
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::BadEvent).await?, &bad);
    assert_eq!(stage.records().await?, []);
    relay.measures(AGE, |age| age > 2.0).await?;
    let age = assert_waits_since(&relay, written).await?;
    assert!(age < before.elapsed().as_secs_f64() + 0.01, "{age} s is from before the event");

    relay.terminate().await?;
    stage.spec(json!({"record": {"topic": stage.outbox.topic()}}));
    let mut report = stage.flows(&stage.start()?).await?;
    // The checker knows the events of one aggregate type only.
    assert_eq!(std::mem::take(&mut report.phantom), [bad]);
    report.exactly_once()
}

/// The ids in the topic, in the order of their first delivery.
async fn ids(stage: &Stage) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    for record in stage.records().await? {
        let id = record.header("id").unwrap_or_default().to_owned();
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}
