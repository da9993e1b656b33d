//! A broker that closes the connection on a large request in place of refusing it, as Event Hubs does.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn an_event_that_the_broker_hangs_up_on_is_a_bad_event() -> Result<()> {
    let kafka = Kafka::private(&[("socket.request.max.bytes", "1046528")]).await?;
    let scenario = async |patch, named: &str| {
        let postgres = Postgres::start(NEWEST_POSTGRES, &[]).await?;
        let mut stage = Stage::on(postgres, kafka.share(), Table::Created).await?;
        stage.spec(patch);
        let relay = stage.stream().await?;
        stage.write_padded(1, 900_000).await?;
        stage.write_padded(1, 2_000_000).await?;
        let is_halted = async || relay.stopped_by(Reason::BadEvent).await;
        eventually("the event is found bad", 2 * DEADLINE, is_halted).await?;
        // The status soon names the topic's limit in its place, which the relay has read by its next try.
        relay.logged(named).await?;
        stage.stop(relay).await?;

        stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}}));
        let _relay = stage.start()?;
        stage.write_padded(1, 1_500_000).await?;
        stage.write(10).await?;
        let parked = "SELECT count(*) = 2 FROM outbox_operator.dead_letters";
        eventually("both are parked", 2 * DEADLINE, || stage.postgres.until(parked)).await?;
        assert_eq!(stage.kafka.wait_for(&stage.outbox.topic(), 11).await?.len(), 11);
        anyhow::Ok(())
    };
    tokio::try_join!(
        scenario(json!({}), "hangs up"),
        scenario(json!({"delivery": {"guarantee": "ExactlyOnce"}}), "hangs up"),
        scenario(json!({"kafka": {"maxRecordBytes": 1_000_000}}), "maxRecordBytes is 1000000"),
    )
    .map(drop)
}

#[tokio::test]
async fn a_large_event_is_not_blamed_for_an_outage() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter", "guarantee": "ExactlyOnce"}}));
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;
    lane.freeze_at(Trap { springs_on: |bytes| bytes.len() > 8000, lets_it_pass: false });
    stage.write_padded(1, 900_000).await?;
    lane.sprung().await;
    lane.block();
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    lane.heal();
    stage.flows(&relay).await?.exactly_once()
}
