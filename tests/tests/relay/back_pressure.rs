//! A quota, a slow link and a sick topic are named, and cost neither repeats nor a `Ready` that flaps.

use anyhow::Result;
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// The reasons that a relay has logged since it first streamed, each once where it repeats.
fn reasons_since_streaming(relay: &Relay) -> Vec<String> {
    let log = relay.log();
    let lines = log.lines().filter(|line| !line.contains("condition="));
    let reasons = lines.filter_map(|line| Some(line.split_once("reason=")?.1.to_owned()));
    let mut reasons = Vec::from_iter(reasons.skip_while(|reason| reason != "Streaming"));
    reasons.dedup();
    reasons
}

#[tokio::test]
async fn a_quota_and_a_slow_link_keep_events_flowing_and_are_named() -> Result<()> {
    let scenario = async |guarantee: &str, by_quota: bool| {
        let (mut stage, client_id) =
            (Stage::new(NEWEST_POSTGRES, Table::Created).await?, unique("client"));
        let lane = stage.kafka_lane().await?;
        stage.spec(json!({"delivery": {"guarantee": guarantee}, "kafka": {"producer": {"client.id": client_id}}}));
        match by_quota {
            true => stage.kafka.set_quota(&client_id, Some(100_000)).await?,
            false => lane.throttle(100_000),
        }
        let relay = stage.stream().await?;
        // More than a transaction could hold, were it all sent at once.
        stage.write_padded(4500, 900).await?;
        relay.reports(ConditionType::Ready, Reason::Throttled).await?;
        eventually("all is delivered", 3 * DEADLINE, || async {
            anyhow::ensure!(relay.metric("events_total").await? >= 4500.0, "not yet");
            Ok(())
        })
        .await?;
        let reasons = reasons_since_streaming(&relay);
        assert!(reasons.iter().all(|it| it == "Streaming" || it == "Throttled"), "{reasons:?}");
        stage.delivered().await?.exactly_once()
    };
    tokio::try_join!(scenario("ExactlyOnce", true), scenario("ExactlyOnce", false))?;
    if scale(false, true) {
        tokio::try_join!(scenario("AtLeastOnce", true), scenario("AtLeastOnce", false))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_topic_with_too_few_replicas_is_named_and_a_healthy_one_gets_no_repeats() -> Result<()> {
    // A broker asks for no more replicas than the topic has, so one of three must be away.
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::replicated())?;
    let mut stage = Stage::on(postgres, kafka, Table::Created).await?;
    let (sick, client) = (Outbox::unique("sick"), stage.postgres.client().await?);
    stage.kafka.create_topic(&sick.topic(), 1, &[]).await?;
    stage.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}}));
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;
    stage.stop(relay).await?;
    stage.kafka.shut_down_last().await?;

    for guarantee in ["ExactlyOnce", "AtLeastOnce"] {
        stage.spec(json!({"delivery": {"guarantee": guarantee}}));
        stage.kafka.configure_topic(&sick.topic(), "min.insync.replicas", "3").await?;
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;
        sick.insert(&client, "key").await?;
        stage.write(5000).await?;

        let message = relay.stopped_by(Reason::TopicUnavailable).await?;
        assert_names(&message, sick.topic());
        assert_names(&message, "Not enough in-sync replicas");
        let reasons = reasons_since_streaming(&relay);
        stage.heartbeats(2).await?;
        assert_eq!(reasons_since_streaming(&relay), reasons);

        stage.kafka.configure_topic(&sick.topic(), "min.insync.replicas", "2").await?;
        sick.delivered(&client, &stage.kafka).await?.exactly_once()?;
        stage.flows(&relay).await?.exactly_once()?;
        stage.stop(relay).await?;
    }
    Ok(())
}
