//! A topic that is missing is created as the pipeline says, or named and waited for.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn where_brokers_create_no_topics_a_missing_one_is_named_or_created() -> Result<()> {
    let kafka = Kafka::private(&[("auto.create.topics.enable", "false"), ("num.partitions", "2")]);
    let (postgres, kafka) = tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), kafka)?;
    let mut stage = Stage::on(postgres, kafka, Table::Created).await?;
    let relay = stage.stream().await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::TopicMissing).await?, stage.outbox.topic());
    stage.kafka.create_topic(&stage.outbox.topic(), 2, &[]).await?;
    stage.flows(&relay).await?.exactly_once()?;
    stage.stop(relay).await?;

    stage.spec(json!({"kafka": {"createTopics": {"replicationFactor": 3}}}));
    stage.outbox = Outbox::unique("invoices");
    let relay = stage.stream().await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::TopicMissing).await?, "InvalidReplicationFactor");
    stage.stop(relay).await?;

    stage.spec(json!({"kafka": {"createTopics": {"replicationFactor": null}}}));
    stage.flows(&stage.start()?).await?.exactly_once()?;
    assert_eq!(stage.kafka.end_offsets(&stage.outbox.topic()).await?.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_new_aggregate_type_gets_its_topic_and_an_impossible_one_is_a_bad_event() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({
        "kafka": {"createTopics": {"partitions": 5, "config": {"retention.ms": "86400123"}}},
        "delivery": {"onBadEvent": "DeadLetter"},
    }));
    let (relay, client) = (stage.stream().await?, stage.postgres.client().await?);
    stage.outbox = Outbox::unique("new.kind");
    stage.flows(&relay).await?.exactly_once()?;
    let topic = stage.outbox.topic();
    assert_eq!(stage.kafka.end_offsets(&topic).await?.len(), 5);
    assert_eq!(stage.kafka.topic_setting(&topic, "retention.ms").await?.unwrap(), "86400123");

    // Kafka allows no two topics that differ only in . and _.
    let twin = stage.outbox.aggregate_type.replace('.', "_");
    let mut bad = Vec::new();
    for aggregate_type in ["no such topic!".into(), twin] {
        bad.push(Outbox { aggregate_type, ..stage.outbox.clone() }.insert(&client, "key").await?);
    }
    stage.flows(&relay).await?.exactly_once()?;
    assert_eq!(stage.dead_letters().await?, bad);
    Ok(())
}

#[tokio::test]
async fn a_topic_that_may_not_be_created_is_named_until_it_may() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("PLAIN", "shop", SecuredKafka::PASSWORD);
    stage.spec(json!({"kafka": {"createTopics": {}}, "delivery": {"onBadEvent": "DeadLetter"}}));
    stage.outbox = Outbox::unique("invoices");
    let relay = stage.stream().await?;

    stage.write(10).await?;
    let message = relay.stopped_by(Reason::KafkaDenied).await?;
    assert_names(&message, stage.outbox.topic());
    assert_names(&message, "Grant Create");
    broker.allow(&["shop"], "Create", &stage.outbox.topic()).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_topic_that_kafka_leaves_out_of_its_answers_is_named_and_waited_for() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    lane.describe_no_topics();
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::KafkaUnreachable).await?, stage.outbox.topic());
    lane.heal();
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_missing_topic_that_may_be_written_and_not_created_is_called_missing() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("PLAIN", "shop", SecuredKafka::PASSWORD);
    stage.outbox = Outbox::unique("invoices");
    let relay = stage.stream().await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::TopicMissing).await?, stage.outbox.topic());
    stage.kafka.create_topic(&stage.outbox.topic(), 2, &[]).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn the_relay_does_not_ask_for_every_topic_to_see_that_kafka_answers() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    lane.freeze_at_request_for_all_topics();
    stage.flows(&stage.start()?).await?.exactly_once()
}
