//! The relay's metrics agree with Kafka, and the age of the oldest event is true when delivery has stopped.

use std::time::Instant;

use anyhow::Result;
use outbox_crds::{Reason, status::Role};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

pub const AGE: &str = "oldest_undelivered_event_age_seconds";

/// Fails unless the age reaches back to an event that had committed by `written`. Gives the age.
pub async fn assert_waits_since(relay: &Relay, written: Instant) -> Result<f64> {
    let (least, age) = (written.elapsed().as_secs_f64(), relay.metric(AGE).await?);
    // On a busy machine, the relay's reading of the database's clock is late.
    assert!(age > 0.0 && age > least - 0.5, "{age} s for an event of {least} s ago");
    Ok(age)
}

async fn assert_counts_what_kafka_has(stage: &Stage, relay: &Relay) -> Result<()> {
    let records = stage.records().await?;
    let length = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
    let bytes = |record: &Record| {
        let headers = record.headers.iter().map(|(name, value)| name.len() + length(value));
        length(&record.key) + length(&record.value) + headers.sum::<usize>()
    };
    relay.measures("events_total", |count| count == records.len() as f64).await?;
    let sum: usize = records.iter().map(bytes).sum();
    assert_eq!(relay.metric("event_bytes_total").await?, sum as f64);
    Ok(())
}

#[tokio::test]
async fn counters_outlast_a_term_and_count_a_recovery_and_a_dead_letter() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter", "guarantee": "ExactlyOnce"}}));
    let proxy = stage.postgres_proxy()?;
    let relay = stage.stream().await?;
    let odd = Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() };
    odd.insert(&stage.postgres.client().await?, "key").await?;
    stage.flows(&relay).await?;
    stage.checkpointed().await?;
    assert_counts_what_kafka_has(&stage, &relay).await?;
    assert_eq!(relay.metric("recoveries_total").await?, 0.0);

    proxy.block();
    relay.measures("leader", |leads| leads == 0.0).await?;
    stage.postgres.until(&slot_is("NOT active")).await?;
    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;
    proxy.heal();
    relay.measures("recoveries_total", |count| count == 1.0).await?;
    relay.measures(AGE, |age| age == 0.0).await?;
    assert_counts_what_kafka_has(&stage, &relay).await?;

    let labels = r#"{pipeline="orders",pipeline_namespace="shop""#;
    let (_, page) = relay.get("/metrics").await?;
    for (name, rest) in [
        ("leader", "} 1"),
        ("dead_letters_total", "} 1"),
        ("events_total", "} 13"),
        ("commit_to_ack_seconds_count", "} 8"),
        ("commit_to_ack_seconds_bucket", r#",le="300"} 8"#),
        ("commit_to_ack_seconds_bucket", r#",le="+Inf"} 8"#),
    ] {
        assert_names(&page, format!("outbox_relay_{name}{labels}{rest}\n"));
    }
    Ok(())
}

#[tokio::test]
async fn the_age_grows_while_kafka_is_down_and_through_a_handover() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    let (leader, standby) = (stage.stream().await?, stage.start()?);
    standby.role(Role::Follower).await?;
    leader.measures(AGE, |age| age == 0.0).await?;

    lane.block();
    stage.write(1).await?;
    let written = Instant::now();
    leader.stopped_by(Reason::KafkaUnreachable).await?;
    stage.postgres.until(&slot_is("NOT active")).await?;
    assert_waits_since(&leader, written).await?;
    assert_eq!([standby.metric(AGE).await?, standby.metric("leader").await?], [0.0; 2]);

    // The next leader has never seen the event.
    leader.kill().await?;
    standby.measures(AGE, |age| age > 0.0).await?;
    let age = assert_waits_since(&standby, written).await?;

    lane.heal();
    standby.measures("events_total", |count| count == 1.0).await?;
    standby.measures(AGE, |age| age == 0.0).await?;
    let latency = standby.metric("commit_to_ack_seconds_sum").await?;
    assert!(latency > 4.0, "{latency} s for an event that was {age} s old");
    Ok(())
}
