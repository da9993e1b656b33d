//! What a topic refuses is learnt, so that bad events are cheap. There is an end to how many are parked.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::{bad_events::payload_of, stage::*};

const PARKED: &str = "SELECT count(*) FROM outbox_operator.dead_letters";

async fn parking(mut stage: Stage) -> Result<Stage> {
    stage.recover_gaps();
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}, "record": {"timestampColumn": "created_at"}}));
    stage.stop(stage.stream().await?).await?;
    Ok(stage)
}

impl Stage {
    /// Writes `count` events. Each for which `is_bad` holds, given its number `n`, has this padding and time.
    async fn write_flawed(
        &self,
        count: u32,
        is_bad: &str,
        (padding, time): (u32, &str),
    ) -> Result<()> {
        self.migrate(&format!(
            "INSERT INTO outbox_events (created_at, aggregate_type, aggregate_id, event_type, payload)
             SELECT CASE WHEN {is_bad} THEN {time} ELSE clock_timestamp() END, '{}', n % 8, 'Created',
                jsonb_build_object('padding', repeat('x', CASE WHEN {is_bad} THEN {padding} ELSE 0 END))
             FROM generate_series(1, {count}) n",
            self.outbox.aggregate_type
        ))
        .await
    }

    /// Parks one in a hundred of `count` events, and gives how many Kafka had to refuse for that.
    async fn park_some(&self, count: u32, flaw: (u32, &str), loses_slot: bool) -> Result<i64> {
        self.write_flawed(count, "n % 100 = 50", flaw).await?;
        if loses_slot {
            self.postgres.drop_slot(SLOT).await?;
        }
        let (relay, bad) = (self.start()?, count as usize / 100);
        // Each may cost a Kafka transaction, so one deadline for them all would measure the broker.
        for parked in (0..bad).step_by(100) {
            self.postgres.until(&format!("SELECT ({PARKED}) >= {parked}")).await?;
        }
        self.postgres.until(&format!("SELECT ({PARKED}) = {bad}")).await?;
        relay.measures("events_total", |sent| sent >= f64::from(count) - bad as f64).await?;
        let mut report = self.report().await?;
        assert_eq!(std::mem::take(&mut report.missing).len(), bad);
        assert!(
            report.repeated.len() < count as usize / 20,
            "{} were repeated",
            report.repeated.len()
        );
        report.at_least_once()?;
        self.postgres.value(&format!("{PARKED} WHERE reason LIKE '%refused by Kafka%'")).await
    }
}

#[tokio::test]
async fn kafka_has_to_refuse_only_the_first_few_of_many_bad_events() -> Result<()> {
    let (large, late) = ((30_000, "clock_timestamp()"), (0, "now() + interval '2 h'"));
    let cases = [
        (large, false, "AtLeastOnce"),
        (late, true, "AtLeastOnce"),
        (large, true, "ExactlyOnce"),
        (late, false, "ExactlyOnce"),
    ];
    for (flaw, loses_slot, guarantee) in cases {
        let mut stage = parking(Stage::new(NEWEST_POSTGRES, Table::Created).await?).await?;
        stage.spec(json!({"delivery": {"guarantee": guarantee}}));
        stage.kafka.configure_topic(&stage.outbox.topic(), "max.message.bytes", "20000").await?;
        let refused = stage.park_some(scale(10_000, 200_000), flaw, loses_slot).await?;
        assert!(refused <= 2, "Kafka refused {refused}");
    }
    Ok(())
}

#[tokio::test]
async fn a_limit_is_learnt_from_refusals_where_the_topic_may_not_be_described() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    let (user, topic) = (unique("writer"), stage.outbox.topic());
    tokio::try_join!(broker.add_user(&user, "SCRAM-SHA-512", "one"), async {
        broker.allow(&[&user], "Write", &topic).await
    })?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("SCRAM-SHA-512", &user, "one");
    stage.kafka.configure_topic(&topic, "max.message.bytes", "20000").await?;
    let stage = parking(stage).await?;
    let refused = stage.park_some(10_000, (30_000, "clock_timestamp()"), false).await?;
    assert!((1..=10).contains(&refused), "Kafka refused {refused}");
    Ok(())
}

#[tokio::test]
async fn a_record_is_judged_by_the_very_size_that_the_broker_goes_by() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (outbox, client, relay) =
        (&stage.outbox, stage.postgres.client().await?, stage.stream().await?);
    stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", "20000").await?;
    outbox.insert_payload(&client, "key", &payload_of(30_000)).await?;
    let size = relay.until("it gives the size", |status| {
        let (_, rest) = status.activity.detail.cause.split_once(" has ")?;
        rest.split_once(" bytes, and max.message.bytes")?.0.parse::<u32>().ok()
    });
    let size = size.await?;

    // A new relay knows nothing of the topic, and leaves it to the broker.
    relay.terminate().await?;
    stage
        .kafka
        .configure_topic(&outbox.topic(), "max.message.bytes", &(size - 1).to_string())
        .await?;
    let relay = stage.start()?;
    relay.stopped_by(Reason::BadEvent).await?;
    stage.kafka.configure_topic(&outbox.topic(), "max.message.bytes", &size.to_string()).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_topic_that_refuses_every_event_stops_the_pipeline() -> Result<()> {
    // The events are stamped by a clock that is ahead. Or the topic takes none as old as they all are.
    let cases = [
        (
            "clock_timestamp() + interval '2 h'",
            "after",
            "3600000",
            100,
            "none of the 100 events before it",
        ),
        ("clock_timestamp()", "before", "1", 0, "the time of its commit"),
    ];
    for (time, side, millis, parked, why) in cases {
        let stage = parking(Stage::new(NEWEST_POSTGRES, Table::Created).await?).await?;
        let (topic, setting) = (stage.outbox.topic(), format!("message.timestamp.{side}.max.ms"));
        stage.kafka.configure_topic(&topic, &setting, millis).await?;
        stage.write_flawed(1000, "true", (0, time)).await?;
        let relay = stage.start()?;
        let message = relay.stopped_by(Reason::TopicRefusesEvents).await?;
        assert_names(&message, &topic);
        assert_names(&message, why);
        assert_eq!(stage.postgres.value::<i64>(PARKED).await?, parked);

        stage.kafka.configure_topic(&topic, &setting, "86400000").await?;
        stage.kafka.wait_for(&topic, 1000 - parked as usize).await?;
        assert_eq!(stage.postgres.value::<i64>(PARKED).await?, parked);
    }
    Ok(())
}

#[tokio::test]
async fn dead_letters_end_at_their_cap_and_go_on_once_there_is_room() -> Result<()> {
    let stage = parking(Stage::new(NEWEST_POSTGRES, Table::Created).await?).await?;
    stage
        .migrate(&format!(
            "INSERT INTO outbox_operator.dead_letters (slot, reason, columns, digest)
             SELECT '{SLOT}', 'old', '{{}}', int4send(n) FROM generate_series(1, 9999) n"
        ))
        .await?;
    let odd = Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() };
    odd.insert_many(&stage.postgres.client().await?, 3, 1, 0).await?;
    stage.write(8).await?;
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::DeadLettersFull).await?, "10000 dead letters");
    assert_eq!(
        (stage.postgres.value::<i64>(PARKED).await?, stage.records().await?.len()),
        (10_000, 0)
    );

    stage.migrate("DELETE FROM outbox_operator.dead_letters WHERE reason = 'old'").await?;
    stage.flows(&relay).await?.exactly_once()?;
    assert_eq!(stage.dead_letters().await?.len(), 3);
    Ok(())
}
