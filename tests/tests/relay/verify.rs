//! `verify` finds what is wrong, takes nothing else for a fault, and repairs what is missing.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outbox_crds::{RESEND_HEADER, Reason, status::ConditionType};
use outbox_tests::*;
use rdkafka::{
    ClientConfig,
    message::{Header, OwnedHeaders},
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::json;

use crate::stage::*;

pub const EVER: &str = "--from=1970-01-01T00:00:00Z";

/// Those that are not 0, as in "matched 8, missing 2".
pub fn counts(finished: &Finished) -> String {
    let lines = finished.stdout.lines().filter_map(|line| {
        let mut cells =
            line.strip_prefix("  ")?.split("  ").map(str::trim).filter(|it| !it.is_empty());
        let (kind, count) = (cells.next()?, cells.next()?);
        (count != "0").then(|| format!("{kind} {count}"))
    });
    Vec::from_iter(lines).join(", ")
}

/// Runs the command that ends `message`, as its reader would.
pub async fn obey(message: &str) -> Result<Finished> {
    let (_, command) = message.rsplit_once("run: outbox-relay ").context(message.to_owned())?;
    let mut relay = tokio::process::Command::new(tools::built("outbox-relay")?);
    let output = tokio::time::timeout(
        2 * DEADLINE,
        relay.args(command.split(' ')).kill_on_drop(true).output(),
    )
    .await??;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Finished { status: output.status, stdout, stderr })
}

impl Stage {
    pub async fn verify(&self, arguments: &[&str]) -> Result<Finished> {
        Relay::task(&self.manifest, &[&["verify"], arguments].concat()).await
    }

    /// Fails unless it exits with `code` and has these [`counts`]. Gives its output.
    async fn finds(&self, arguments: &[&str], code: i32, expected: &str) -> Result<String> {
        let finished = self.verify(arguments).await?;
        let found = (finished.status.code(), counts(&finished));
        ensure!(
            found == (Some(code), expected.into()),
            "{arguments:?}, not {expected}:\n{}{}",
            finished.stdout,
            finished.stderr
        );
        Ok(finished.stdout)
    }

    /// The ids of the last task's findings of one kind, sorted.
    pub async fn findings(&self, kind: &str) -> Result<Vec<String>> {
        let ids = format!(
            "SELECT ARRAY(SELECT event_id FROM outbox_operator.findings WHERE kind = '{kind}'
                AND task = (SELECT max(id) FROM outbox_operator.tasks) ORDER BY event_id COLLATE \"C\")"
        );
        self.postgres.value(&ids).await
    }

    async fn event(&self, key: &str) -> Result<String> {
        self.outbox.insert(&self.postgres.superuser().await?, key).await
    }

    async fn replace_topic(&self, partitions: i32, config: &[(&str, &str)]) -> Result<()> {
        self.kafka.delete_topic(&self.outbox.topic()).await?;
        self.kafka.create_topic(&self.outbox.topic(), partitions, config).await
    }

    /// Writes a record as another producer would, in a transaction that it aborts unless it `commits`.
    fn forge(&self, id: Option<&str>, commits: bool) -> Result<()> {
        let (topic, mut settings) = (self.outbox.topic(), ClientConfig::new());
        let producer: BaseProducer = settings
            .set("bootstrap.servers", self.kafka.bootstrap())
            .set("transactional.id", unique("other"))
            .create()?;
        producer.init_transactions(DEADLINE)?;
        producer.begin_transaction()?;
        let headers = id
            .into_iter()
            .fold(OwnedHeaders::new(), |all, id| all.insert(Header { key: "id", value: Some(id) }));
        producer
            .send(BaseRecord::to(&topic).key("other").payload("{}").headers(headers))
            .map_err(|(error, _)| error)?;
        producer.flush(DEADLINE)?;
        Ok(if commits {
            producer.commit_transaction(DEADLINE)
        } else {
            producer.abort_transaction(DEADLINE)
        }?)
    }

    async fn now(&self) -> Result<String> {
        self.postgres.value("SELECT to_json(clock_timestamp()) #>> '{}'").await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_intact_topic_has_nothing_unknowable_and_each_fault_is_named_where_it_is() -> Result<()>
{
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        stage.spec(json!({
            "record": {"format": "CloudEvents"},
            "delivery": {"guarantee": "ExactlyOnce", "onBadEvent": "DeadLetter"},
        }));
        stage.stream_and_stop().await?;
        stage.postgres.drop_slot(SLOT).await?;
        stage.write(20).await?;
        let (from, relay) = (format!("--from={}", stage.now().await?), stage.stream().await?);
        let (changed, deleted, tombstone) =
            (stage.event("a").await?, stage.event("b").await?, stage.event("c").await?);
        let client = stage.postgres.superuser().await?;
        let copy = "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type)
            SELECT aggregate_type, aggregate_id, event_type FROM outbox_events WHERE id::text = $1";
        client.execute(copy, &[&tombstone]).await?;
        stage.delivered().await?;
        let to = format!("--to={}", stage.now().await?);
        Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() }
            .insert(&client, "bad")
            .await?;
        stage.forge(Some(&changed), false)?;
        // One replay repeats an event, and the other is none of the pipeline's business.
        let elsewhere = unique("rebuilt");
        stage.kafka.create_topic(&elsewhere, 1, &[]).await?;
        // An idle relay takes seconds to look for tasks.
        let (writers, elsewhere) = (stage.load(), format!("--topic={elsewhere}"));
        let replay = async |more: &[&str]| {
            Relay::task(&stage.manifest, &[&["replay", EVER], more].concat()).await
        };
        let (to_its_topic, to_another) = (["--key=a"], ["--key=c", &elsewhere]);
        tokio::try_join!(replay(&to_its_topic), replay(&to_another))?;

        // The recovered records lie in this range, and their rows before it.
        let (range, one) = ([from.as_str(), &to], ["--id", &changed]);
        let (_, answer, _) = tokio::try_join!(
            stage.finds(&range, 0, "matched 4, repeated 1"),
            stage.finds(&one, 0, "matched 1, repeated 1"),
            stage.finds(&["--id=unheard-of"], 1, ""),
        )?;
        writers.stop().await?;
        let rows: i64 = stage.postgres.value("SELECT count(*) - 1 FROM outbox_events").await?;
        stage.finds(&[EVER], 0, &format!("matched {rows}, repeated 1, parked 1")).await?;

        let records = stage.records().await?;
        let record =
            records.iter().find(|it| it.header("id") == Some(&changed)).context("no record")?;
        let place = format!(
            "id {changed:?}, topic {}, partition {}, offset {}",
            stage.outbox.topic(),
            record.partition,
            record.offset
        );
        assert_names(&answer, &place);

        client
            .execute(
                "UPDATE outbox_events SET payload = '\"s3cret\"' WHERE id::text = $1",
                &[&changed],
            )
            .await?;
        client.execute("DELETE FROM outbox_events WHERE id::text = $1", &[&deleted]).await?;
        let discard = "WITH letter AS (DELETE FROM outbox_operator.dead_letters RETURNING slot, id)
            INSERT INTO outbox_operator.discarded TABLE letter";
        client.batch_execute(discard).await?;
        stage.forge(None, true)?;
        let expected =
            format!("matched {}, altered 1, withheld 1, no row 1, unknowable 1", rows - 2);
        let output = stage.finds(&[EVER, "--repair"], 1, &expected).await?;
        assert_names(&output, &place);
        assert_eq!(stage.findings("no row").await?, [deleted]);
        assert!(!(output + &relay.log()).contains("s3cret") && !relay.log().contains("TopicLost"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_replaced_topic_is_noticed_and_its_command_repairs_all_but_what_was_withheld()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.spec(json!({"outbox": {"existingRows": "Skip"}, "delivery": {"verifyEvery": "2s"}}));
    let skipped = stage.event("old").await?;
    let relay = stage.stream().await?;
    stage.write(40).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 40).await?;
    stage.checkpointed().await?;
    stage.stop(relay).await?;
    stage.postgres.drop_slot(SLOT).await?;
    stage.write(3).await?;
    let relay = stage.start()?;
    let gap = relay.halted().await?;
    stage.finds(&[EVER, "--repair"], 0, "matched 40, not due 3, withheld 1").await?;
    stage.task("accept-gap", &gap).await?;
    stage.write(8).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 48).await?;
    relay.reports(ConditionType::Verified, Reason::EventsMatch).await?;

    // With more partitions, and soon with more records than it had.
    stage.replace_topic(5, &[]).await?;
    stage.write(200).await?;
    let differs = relay.reports(ConditionType::Verified, Reason::EventsDiffer).await?;
    assert_names(&differs.message, "Kafka lacks 48 events");
    let lost = relay.reports(ConditionType::TopicsIntact, Reason::TopicLost).await?;
    let repaired = obey(&lost.message).await?;
    assert_eq!(
        (repaired.status.code(), counts(&repaired)),
        (Some(0), "matched 200, missing 48, withheld 4".into())
    );
    let records = stage.records().await?;
    let marked = records.iter().filter(|it| it.header(RESEND_HEADER) == Some("repair"));
    let mut marked = Vec::from_iter(marked.filter_map(|record| record.header("id")));
    marked.sort_unstable();
    assert_eq!(marked, stage.findings("missing").await?);
    assert_eq!(records.len(), 248);
    relay.reports(ConditionType::Verified, Reason::EventsMatch).await?;
    relay
        .until("the loss is over", |it| {
            it.conditions.iter().all(|it| it.reason != Reason::TopicLost).then_some(())
        })
        .await?;

    assert_names(
        &stage.finds(&["--id", &skipped, "--repair"], 0, "withheld 1").await?,
        "Sent again: 1 event",
    );
    stage.finds(&[EVER], 0, "matched 249, withheld 3").await.map(drop)
}

#[tokio::test]
async fn neither_a_timestamp_nor_a_changed_mapping_nor_a_shortened_topic_is_taken_for_a_fault()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    // The brokers stamp these records a day before their rows' time.
    stage
        .kafka
        .configure_topic(&stage.outbox.topic(), "message.timestamp.type", "LogAppendTime")
        .await?;
    stage
        .migrate("ALTER TABLE outbox_events ALTER created_at SET DEFAULT now() + interval '1 day'")
        .await?;
    let tomorrow = |hours| jiff::Timestamp::now() + Duration::from_hours(hours);
    let (from, to) = (format!("--from={}", tomorrow(23)), format!("--to={}", tomorrow(25)));
    let relay = stage.stream().await?;
    stage.write(10).await?;
    stage.finds(&[&from, &to], 0, "matched 10").await?;
    stage.stop(relay).await?;

    stage.spec(json!({"record": {"debezium": {
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.by.field": "aggregate_type",
        "transforms.outbox.route.topic.replacement": "events.$(routedByValue)",
        "transforms.outbox.table.field.event.key": "aggregate_id",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    }}}));
    stage.migrate("ALTER TABLE outbox_events ALTER created_at SET DEFAULT now()").await?;
    let _relay = stage.stream().await?;
    stage.write(5).await?;
    assert_names(
        &stage.finds(&[EVER, &to], 0, "matched 5, unknowable 10").await?,
        "another mapping",
    );

    stage.kafka.purge(&stage.outbox.topic()).await?;
    stage.write(24).await?;
    assert_names(
        &stage.finds(&[EVER, "--repair"], 0, "matched 24, unknowable 5").await?,
        "Kafka's retention",
    );
    Ok(())
}

#[tokio::test]
async fn a_missing_acl_is_named_and_no_right_on_a_group_is_needed() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslPlaintext).await?;
    let (user, topic) = (unique("auditor"), stage.outbox.topic());
    let password = SecuredKafka::PASSWORD;
    broker.add_user(&user, "SCRAM-SHA-512", password).await?;
    broker.allow(&[&user], "Write", &topic).await?;
    stage.log_in_to_kafka("SCRAM-SHA-512", &user, password);
    stage.flows(&stage.stream().await?).await?;
    let _relay = stage.stream().await?;
    assert_names(
        &stage.finds(&[EVER], 1, "").await?,
        format!("read the topic {topic:?}. Grant Read"),
    );
    broker.allow(&[&user], "Read", &topic).await?;
    let verified = stage.verify(&[EVER]).await?;
    assert!(verified.stdout.contains("Kafka has all of these events"), "{verified:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it writes more events than one pass takes"]
async fn many_events_take_several_passes_in_flat_memory_and_outlast_a_takeover() -> Result<()> {
    const EVENTS: u32 = 1_250_000;
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    let (first, topic) = (stage.stream().await?, stage.outbox.topic());
    stage.write(3000).await?;
    stage.kafka.wait_for(&topic, 3000).await?;
    stage.replace_topic(3, &[]).await?;
    stage.write(EVENTS).await?;
    let until = async |query: &str| {
        let holds = || async {
            ensure!(stage.postgres.value::<bool>(query).await?, "not yet");
            Ok(())
        };
        eventually(query, 20 * DEADLINE, holds).await
    };
    until(&row_has(&format!("delivered >= '{}'", stage.postgres.wal_position().await?))).await?;
    let second = stage.start()?;
    let task = format!(
        r#"INSERT INTO outbox_operator.tasks (slot, name, action)
           VALUES ('{SLOT}', 'all', '{{"verify": {{"from": "1970-01-01T00:00:00Z", "repair": true}}}}')"#
    );
    stage.postgres.execute(&task).await?;
    until("SELECT (progress -> 'compared')::bigint > 0 FROM outbox_operator.verifications").await?;
    first.kill().await?;
    until("SELECT phase = 'Succeeded' FROM outbox_operator.tasks").await?;
    let message: String = stage.postgres.value("SELECT message FROM outbox_operator.tasks").await?;
    assert_names(&message, format!("matched     {EVENTS}\n  missing        3000 "));
    assert_eq!(stage.findings("missing").await?.len(), 3000);
    assert_eq!(stage.kafka.count(&topic).await?, EVENTS as usize + 3000);
    let peak = second.peak_memory()?;
    assert!(peak < 3 * MEMORY_LIMIT / 2, "{peak} bytes");
    Ok(())
}
