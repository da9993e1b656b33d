//! The clients' promises one by one, with records that the test produces itself.

use anyhow::Result;
use outbox_client::PROCESSED_EVENTS_SQL;
use outbox_tests::*;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use serde_json::{Value, json};

use crate::stage::assert_names;

/// The handler has its effect, waits for advisory lock 1, and fails if its value is in `faults`.
const HANDLER: &str = "
    CREATE TABLE effects (turn serial, id bytea, value text);
    CREATE TABLE faults (value text);
    CREATE FUNCTION handle(id bytea, given text, trace text) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO effects VALUES (DEFAULT, id, given);
        PERFORM pg_advisory_xact_lock_shared(1);
        IF given IN (SELECT value FROM faults) THEN RAISE 'cannot handle %', given; END IF;
    END $$;";
const HANDLER_WAITS: &str =
    "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
const RETRY: &str = "will be tried again";

macro_rules! in_both_languages {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use super::*;

            #[tokio::test]
            async fn rust() -> Result<()> {
                $scenario(Shop::new(Language::Rust).await?).await
            }

            #[tokio::test]
            async fn typescript() -> Result<()> {
                $scenario(Shop::new(Language::TypeScript).await?).await
            }
        }
    )*};
}

in_both_languages!(
    any_id_is_handled_once_by_each_group,
    aborted_records_are_unseen_and_one_with_no_id_stops_the_consumer,
    a_failed_record_is_rolled_back_and_retried_in_order,
    nothing_is_lost_with_the_database_or_at_shutdown,
    a_rebalance_passes_no_failed_record,
    consuming_resumes_after_kafka_was_unreachable,
    old_entries_are_pruned_in_batches,
    a_writer_needs_only_insert_on_a_table_of_any_name,
);

struct Shop {
    language: Language,
    postgres: Postgres,
    kafka: Kafka,
    /// It has two partitions, and gives its name to the group.
    topic: String,
    producer: FutureProducer,
}

impl Shop {
    async fn new(language: Language) -> Result<Self> {
        // A commit that does not insist on the disk is then lost in a crash.
        let settings = [("synchronous_commit", "off"), ("wal_writer_delay", "10s")];
        let (postgres, kafka) =
            tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &settings), Kafka::shared())?;
        postgres.execute(&format!("SET ROLE app; {PROCESSED_EVENTS_SQL}{HANDLER}")).await?;
        let topic = unique("consumed");
        kafka.create_topic(&topic, 2, &[]).await?;
        let producer = ClientConfig::new().set("bootstrap.servers", kafka.bootstrap()).create()?;
        Ok(Self { language, postgres, kafka, topic, producer })
    }

    async fn consumer(&self, patch: Value) -> Result<Application> {
        let (uri, bootstrap) = (self.postgres.uri(), self.kafka.bootstrap());
        Application::consumer(self.language, &uri, &bootstrap, &self.topic, patch).await
    }

    async fn send_with_id(&self, partition: i32, id: Option<&[u8]>, value: &str) -> Result<()> {
        let mut record = FutureRecord::<(), _>::to(&self.topic).partition(partition).payload(value);
        if id.is_some() {
            record = record.headers(OwnedHeaders::new().insert(Header { key: "id", value: id }));
        }
        self.producer.send(record, DEADLINE).await.map_err(|(error, _)| error)?;
        Ok(())
    }

    /// Sends records whose values are their ids.
    async fn send(&self, partition: i32, values: &[&str]) -> Result<()> {
        for value in values {
            self.send_with_id(partition, Some(value.as_bytes()), value).await?;
        }
        Ok(())
    }

    async fn consumed(&self) -> Result<()> {
        self.kafka.consumed(&self.topic, &self.topic).await
    }

    /// The group's offset in partition 0.
    async fn offset(&self) -> Result<Option<i64>> {
        Ok(self.kafka.committed(&self.topic, &self.topic).await?.get(&0).copied())
    }

    async fn effects(&self) -> Result<Vec<String>> {
        self.postgres.value("SELECT ARRAY(SELECT value FROM effects ORDER BY turn)").await
    }

    async fn handled(&self, value: &str) -> Result<()> {
        self.postgres.until(&format!("SELECT '{value}' IN (SELECT value FROM effects)")).await
    }

    /// From now on the handler fails for these values only.
    async fn fail(&self, values: &[&str]) -> Result<()> {
        let client = self.postgres.superuser().await?;
        let replace =
            "WITH old AS (DELETE FROM faults) INSERT INTO faults SELECT unnest($1::text[])";
        Ok(client.execute(replace, &[&values]).await.map(drop)?)
    }

    /// Holds up every handler until the result is dropped.
    async fn gate(&self) -> Result<tokio_postgres::Client> {
        let client = self.postgres.superuser().await?;
        client.batch_execute("SELECT pg_advisory_lock(1)").await?;
        Ok(client)
    }
}

async fn any_id_is_handled_once_by_each_group(shop: Shop) -> Result<()> {
    let long: String = std::iter::repeat_with(fastrand::alphanumeric).take(20_000).collect();
    let longer = format!("{long}!");
    let texts = ["", "a", "A", "a\0b", "a\0c", "注文 é", "'); --", r"\x61", &long, &longer];
    let ids: Vec<&[u8]> =
        texts.map(str::as_bytes).into_iter().chain([&b"\xfe"[..], b"\xff"]).collect();
    for id in ids.iter().chain(&ids) {
        shop.send_with_id(0, Some(id), "-").await?;
    }
    let handled =
        || shop.postgres.value::<Vec<Vec<u8>>>("SELECT array_agg(id ORDER BY turn) FROM effects");

    let _consumer = shop.consumer(json!({})).await?;
    shop.consumed().await?;
    assert!(handled().await? == ids);

    let group = unique("other");
    let _other = shop.consumer(json!({"kafka": {"group.id": group}})).await?;
    shop.kafka.consumed(&group, &shop.topic).await?;
    assert!(handled().await? == [&ids[..], &ids].concat());

    // The other language reads the same table.
    shop.postgres
        .execute("UPDATE processed_events SET consumer_group = consumer_group || '2'")
        .await?;
    let language = match shop.language {
        Language::Rust => Language::TypeScript,
        Language::TypeScript => Language::Rust,
    };
    let (shop, group) = (Shop { language, ..shop }, format!("{group}2"));
    let _successor = shop.consumer(json!({"kafka": {"group.id": group}})).await?;
    shop.kafka.consumed(&group, &shop.topic).await?;
    assert_eq!(shop.effects().await?.len(), 2 * ids.len());
    Ok(())
}

async fn aborted_records_are_unseen_and_one_with_no_id_stops_the_consumer(
    mut shop: Shop,
) -> Result<()> {
    shop.producer = ClientConfig::new()
        .set("bootstrap.servers", shop.kafka.bootstrap())
        .set("transactional.id", &shop.topic)
        .create()?;
    shop.producer.init_transactions(DEADLINE)?;
    for (value, commits) in [("first", true), ("aborted", false), ("second", true)] {
        shop.producer.begin_transaction()?;
        shop.send(0, &[value]).await?;
        if commits {
            shop.producer.commit_transaction(DEADLINE)?;
        } else {
            shop.producer.abort_transaction(DEADLINE)?;
        }
    }
    shop.producer.begin_transaction()?;
    shop.send_with_id(0, None, "nameless").await?;
    shop.send(0, &["later"]).await?;
    shop.producer.commit_transaction(DEADLINE)?;

    let consumer = shop.consumer(json!({"kafka": {"isolation.level": "read_uncommitted"}})).await?;
    assert!(!consumer.exited().await?.success());
    // Each transaction's marker takes an offset too.
    assert_names(&consumer.log(), format!("offset 6 of {}, partition 0, has no id", shop.topic));
    assert_eq!(shop.effects().await?, ["first", "second"]);
    assert_eq!(shop.offset().await?, Some(5));
    Ok(())
}

async fn a_failed_record_is_rolled_back_and_retried_in_order(shop: Shop) -> Result<()> {
    let values = ["first", "raise", "swallow", "roll back", "last"];
    shop.fail(&values[1..4]).await?;
    shop.send(0, &values).await?;

    let consumer = shop.consumer(json!({})).await?;
    consumer.logged("cannot handle raise", 3).await?;
    consumer.terminate().await?;
    assert_eq!(shop.effects().await?, values[..1]);
    assert_eq!(shop.offset().await?, Some(1));

    let consumer = shop.consumer(json!({})).await?;
    for (failing, message) in [(2, "ignored an SQL error"), (3, "ended its transaction")] {
        shop.fail(&values[failing..4]).await?;
        consumer.logged(message, 2).await?;
        assert_eq!(shop.effects().await?, values[..failing]);
    }
    shop.fail(&[]).await?;
    shop.consumed().await?;
    assert_eq!(shop.effects().await?, values);
    Ok(())
}

async fn nothing_is_lost_with_the_database_or_at_shutdown(mut shop: Shop) -> Result<()> {
    // Offsets are then committed only at shutdown.
    let consumer = shop.consumer(json!({"kafka": {"auto.commit.interval.ms": "600000"}})).await?;
    shop.send(0, &["before"]).await?;
    shop.handled("before").await?;

    let gate = shop.gate().await?;
    shop.send(0, &["during", "after"]).await?;
    shop.postgres.until(HANDLER_WAITS).await?;
    shop.postgres.crash().await?;
    drop(gate);
    consumer.logged(RETRY, 2).await?;
    shop.postgres.start_again().await?;
    shop.handled("after").await?;

    let gate = shop.gate().await?;
    shop.send(0, &["in progress"]).await?;
    shop.postgres.until(HANDLER_WAITS).await?;
    consumer.ask_to_stop()?;
    shop.send(0, &["too late"]).await?;
    drop(gate);
    assert!(consumer.exited().await?.success());
    assert_eq!(shop.effects().await?, ["before", "during", "after", "in progress"]);
    assert_eq!(shop.offset().await?, Some(4));

    shop.postgres.execute("DROP TABLE processed_events").await?;
    let consumer = shop.consumer(json!({})).await?;
    assert!(!consumer.exited().await?.success());
    assert_names(&consumer.log(), "run processed_events.sql");
    Ok(())
}

async fn consuming_resumes_after_kafka_was_unreachable(shop: Shop) -> Result<()> {
    let lane = shop.kafka.lane().await?;
    let kafka = json!({"bootstrap.servers": lane.bootstrap(), "group.instance.id": "only"});
    let consumer = shop.consumer(json!({"kafka": kafka})).await?;
    let gate = shop.gate().await?;
    shop.send(0, &["before"]).await?;
    shop.postgres.until(HANDLER_WAITS).await?;

    lane.block();
    drop(gate);
    shop.send(0, &["during"]).await?;
    let complaint = match shop.language {
        Language::Rust => "Kafka reported an error",
        Language::TypeScript => "will join again",
    };
    consumer.logged(complaint, 1).await?;
    lane.heal();

    shop.consumed().await?;
    assert_eq!(shop.effects().await?, ["before", "during"]);
    consumer.terminate().await
}

async fn a_rebalance_passes_no_failed_record(shop: Shop) -> Result<()> {
    rebalance(shop, json!({})).await
}

/// Here a member keeps the partitions that do not move, and so their failed records.
#[tokio::test]
async fn a_cooperative_rebalance_passes_no_failed_record() -> Result<()> {
    let kafka = json!({"partition.assignment.strategy": "cooperative-sticky"});
    rebalance(Shop::new(Language::Rust).await?, json!({"kafka": kafka})).await
}

async fn rebalance(shop: Shop, settings: Value) -> Result<()> {
    let (left, right) = (["a1", "a2", "a3"], ["b1", "b2", "b3"]);
    shop.fail(&["a2", "b2"]).await?;
    shop.send(0, &left).await?;
    shop.send(1, &right).await?;
    let first = shop.consumer(settings.clone()).await?;
    first.logged(RETRY, 2).await?;

    // One of the partitions goes to the newcomer, and comes back.
    let second = shop.consumer(settings).await?;
    second.logged(RETRY, 1).await?;
    second.terminate().await?;
    shop.fail(&[]).await?;

    shop.consumed().await?;
    let effects = shop.effects().await?;
    let (a, b): (Vec<_>, Vec<_>) = effects.iter().partition(|value| value.starts_with('a'));
    assert_eq!(a, left);
    assert_eq!(b, right);
    Ok(())
}

#[tokio::test]
async fn a_record_that_hangs_or_fails_costs_neither_membership_nor_other_partitions() -> Result<()>
{
    let shop = Shop::new(Language::Rust).await?;
    let gate = shop.gate().await?;
    shop.fail(&["stuck"]).await?;
    shop.send(0, &["stuck", "behind"]).await?;
    let limits = json!({"session.timeout.ms": "6000", "max.poll.interval.ms": "6000"});
    let consumer = shop.consumer(json!({"kafka": limits})).await?;

    consumer.logged("raise max.poll.interval.ms", 1).await?;
    drop(gate);
    // With their pauses, these attempts end well past the poll interval.
    consumer.logged(RETRY, 6).await?;
    shop.send(1, &["beside"]).await?;
    shop.handled("beside").await?;
    shop.fail(&[]).await?;

    shop.consumed().await?;
    assert_eq!(shop.effects().await?, ["beside", "stuck", "behind"]);
    assert!(!consumer.log().contains("PollExceeded"));
    Ok(())
}

async fn old_entries_are_pruned_in_batches(shop: Shop) -> Result<()> {
    let group = &shop.topic;
    let entries = format!(
        "SET ROLE app;
         INSERT INTO processed_events
         SELECT name, int4send(n), sha256(int4send(n)), now() + shift::interval
         FROM (VALUES ('{group}', 1, 2500, '-1h'), ('{group}', 2501, 2503, '1h'), ('other', 1, 4, '-1h'))
             entries (name, low, high, shift), generate_series(low, high) n;
         CREATE TABLE batches (size bigint);
         CREATE FUNCTION count_batch() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN INSERT INTO batches SELECT count(*) FROM gone HAVING count(*) > 0; RETURN NULL; END $$;
         CREATE TRIGGER count_batch AFTER DELETE ON processed_events REFERENCING OLD TABLE AS gone
         EXECUTE FUNCTION count_batch()"
    );
    shop.postgres.execute(&entries).await?;

    let consumer = shop.consumer(json!({"retentionMs": 500})).await?;
    shop.postgres.until("SELECT count(*) <= 7 FROM processed_events").await?;
    consumer.terminate().await?;

    let sizes = "SELECT array_agg(size ORDER BY size DESC) FROM batches";
    assert_eq!(shop.postgres.value::<Vec<i64>>(sizes).await?, [1000, 1000, 500]);
    Ok(())
}

async fn a_writer_needs_only_insert_on_a_table_of_any_name(shop: Shop) -> Result<()> {
    let table = r#""Shop.1"."the ""outbox""""#;
    let objects = format!(
        r#"CREATE SCHEMA "Shop.1";
           CREATE TABLE {table} (id uuid, aggregate_type text, aggregate_id text, event_type text,
                                 payload jsonb, headers jsonb, traceparent text);
           GRANT USAGE ON SCHEMA "Shop.1" TO app;
           GRANT INSERT ON {table} TO app;
           CREATE FUNCTION change(OUT key text, OUT payload jsonb, OUT trace text, OUT keep bool)
           LANGUAGE sql AS $$ SELECT 'é''', '[1, "a"]'::jsonb, repeat('ab', 16), true $$"#
    );
    shop.postgres.execute(&objects).await?;

    let names = ("Shop.1", r#"the "outbox""#);
    let _writer = Application::writer(shop.language, &shop.postgres.uri(), names, "order").await?;
    let written = format!(
        r#"SELECT bool_and(aggregate_id = 'é''' AND payload = '[1, "a"]'
                           AND traceparent ~ '^00-(ab){{16}}-[0-9a-f]{{16}}-01$') FROM {table}"#
    );
    shop.postgres.until(&written).await
}
