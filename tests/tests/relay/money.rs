//! Money moves through outbox, relay and consumer while each is killed, and the books balance.

use anyhow::Result;
use outbox_client::PROCESSED_EVENTS_SQL;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// The writer debits one account, and the consumer credits another. One transfer in ten rolls back.
const BANK: &str = "
    CREATE TABLE accounts AS SELECT id, 1000000::bigint AS balance FROM generate_series(0, 7) id;
    CREATE TABLE debits (transfer serial, source int, target int, amount int, trace text);
    CREATE TABLE credits (turn serial, transfer int, trace text);

    CREATE FUNCTION change(OUT key text, OUT payload jsonb, OUT trace text, OUT keep bool)
    LANGUAGE plpgsql AS $$
    DECLARE
        payer int := floor(random() * 8);
        sum int := 1 + floor(random() * 100);
    BEGIN
        -- On a busy machine the consumer is not to fall ever further behind.
        PERFORM pg_sleep(0.2) WHERE (SELECT count(*) FROM debits) > (SELECT count(*) + 150 FROM credits);
        key := payer;
        trace := md5(random()::text);
        keep := random() > 0.1;
        UPDATE accounts SET balance = balance - sum WHERE id = payer;
        INSERT INTO debits VALUES (DEFAULT, payer, (payer + 1 + sum % 7) % 8, sum, trace)
        RETURNING to_jsonb(debits) - 'trace' INTO payload;
    END $$;

    CREATE FUNCTION handle(id bytea, value text, trace text) RETURNS void LANGUAGE sql AS $$
        INSERT INTO credits VALUES (DEFAULT, (value::jsonb -> 'transfer')::int, trace);
        UPDATE accounts SET balance = balance + (value::jsonb -> 'amount')::int
        WHERE id = (value::jsonb -> 'target')::int;
    $$;

    -- A sequence, since the transaction that meets a repeat rolls back.
    CREATE SEQUENCE repeats;
    CREATE FUNCTION count_repeat() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM nextval('repeats') FROM processed_events
        WHERE consumer_group = NEW.consumer_group AND id_sha256 = sha256(NEW.id);
        RETURN NEW;
    END $$;
    CREATE TRIGGER count_repeat BEFORE INSERT ON processed_events
    FOR EACH ROW EXECUTE FUNCTION count_repeat();";

/// Each query counts something that must not happen.
const AUDIT: &[(&str, &str)] = &[
    ("money was made or lost", "SELECT sum(balance)::bigint - 8000000 FROM accounts"),
    (
        "accounts have the wrong balance",
        "SELECT count(*) FROM accounts WHERE balance <> 1000000 + (
             SELECT sum(amount * ((target = id)::int - (source = id)::int)) FROM debits)",
    ),
    (
        "transfers were credited out of their payer's order",
        "SELECT count(*) FILTER (WHERE transfer <= previous) FROM (
             SELECT transfer, lag(transfer) OVER (PARTITION BY source ORDER BY turn) AS previous
             FROM credits JOIN debits USING (transfer)) credited",
    ),
    (
        "transfers have no debit and credit in one trace",
        "SELECT count(*) FROM debits FULL JOIN credits USING (transfer, trace)
         WHERE amount IS NULL OR turn IS NULL",
    ),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Guarantee {
    AtLeastOnce,
    ExactlyOnce,
}

#[tokio::test]
async fn the_books_balance_in_rust() -> Result<()> {
    under_each_guarantee(Language::Rust).await
}

#[tokio::test]
async fn the_books_balance_in_typescript() -> Result<()> {
    under_each_guarantee(Language::TypeScript).await
}

async fn under_each_guarantee(language: Language) -> Result<()> {
    let all = vec![Guarantee::ExactlyOnce, Guarantee::AtLeastOnce];
    for guarantee in scale(vec![Guarantee::AtLeastOnce], all) {
        eprintln!("===== {guarantee:?}");
        books_balance(language, guarantee).await?;
    }
    Ok(())
}

async fn books_balance(language: Language, guarantee: Guarantee) -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"delivery": {"guarantee": format!("{guarantee:?}")}}));
    stage.migrate(&format!("{PROCESSED_EVENTS_SQL}{BANK}")).await?;
    let (postgres, kafka, lane) = (&stage.postgres, &stage.kafka, stage.kafka.lane().await?);
    let (uri, bootstrap, topic) = (postgres.uri(), lane.bootstrap(), stage.outbox.topic());
    let table = ("public", "outbox_events");
    let start_writer = || Application::writer(language, &uri, table, &stage.outbox.aggregate_type);
    // A static member takes over at once, where another would wait for the dead one's session.
    let member = json!({"kafka": {"group.instance.id": "teller"}});
    let start_consumer =
        || Application::consumer(language, &uri, &bootstrap, &topic, member.clone());

    let mut relay = stage.stream().await?;
    let (mut writer, mut consumer) = (start_writer().await?, start_consumer().await?);

    // Each dies on a schedule of its own, once it has done some work.
    let kills = scale(4, 16);
    let kill_writers = async {
        for _ in 0..kills {
            grows(postgres, "debits", fastrand::i64(20..60)).await?;
            writer.kill().await?;
            writer = start_writer().await?;
        }
        anyhow::Ok(())
    };
    let kill_relays = async {
        let mut killed = 0;
        while killed < kills
            || guarantee == Guarantee::AtLeastOnce && !has_repeats(kafka, &topic).await?
        {
            anyhow::ensure!(killed < 5 * kills, "no kill of the relay has repeated a record");
            kafka
                .wait_for(&topic, kafka.read(&topic).await?.len() + fastrand::usize(5..30))
                .await?;
            relay.kill().await?;
            relay = stage.stream().await?;
            killed += 1;
        }
        Ok(())
    };
    let kill_consumers = async {
        for round in 0..kills {
            grows(postgres, "credits", fastrand::i64(5..30)).await?;
            if round % 2 == 0 {
                commit_without_offset(postgres, &lane).await?;
            }
            consumer.kill().await?;
            lane.heal();
            consumer = start_consumer().await?;
        }
        Ok(())
    };
    tokio::try_join!(kill_writers, kill_relays, kill_consumers)?;

    writer.kill().await?;
    // A COMMIT that it sent may still be on its way.
    postgres.execute("BEGIN; LOCK debits; COMMIT").await?;
    let report = stage.delivered().await?;
    relay.terminate().await?;
    kafka.consumed(&topic, &topic).await?;
    consumer.terminate().await?;

    for (fault, query) in AUDIT {
        assert_eq!(postgres.value::<i64>(query).await?, 0, "{fault}");
    }
    let records = stage.records().await?;
    let events: i64 = postgres.value("SELECT count(*) FROM debits").await?;
    let met: i64 = postgres.value("SELECT nextval('repeats') - 1").await?;
    let in_topic = i64::try_from(records.len())? - events;
    eprintln!("{events} transfers, {in_topic} repeats in the topic, {met} met by the consumer");
    assert!(met > in_topic, "no record was read again after a kill of the consumer");
    for record in &records {
        let headers = ["eventType", "tenant", "tracestate"].map(|name| record.header(name));
        assert_eq!(headers, ["Changed", "acme", "vendor=1"].map(Some));
    }
    if guarantee == Guarantee::AtLeastOnce { report.at_least_once() } else { report.exactly_once() }
}

async fn grows(postgres: &Postgres, table: &str, rows: i64) -> Result<()> {
    let before: i64 = postgres.value(&format!("SELECT count(*) FROM {table}")).await?;
    postgres.until(&format!("SELECT count(*) >= {before} + {rows} FROM {table}")).await
}

async fn has_repeats(kafka: &Kafka, topic: &str) -> Result<bool> {
    let (records, mut ids) = (kafka.read(topic).await?, std::collections::HashSet::new());
    Ok(!records.iter().all(|record| ids.insert(record.header("id"))))
}

/// Has the consumer commit a credit while it cannot reach Kafka, so that the record comes again.
async fn commit_without_offset(postgres: &Postgres, lane: &Lane) -> Result<()> {
    let gate = postgres.superuser().await?;
    gate.batch_execute("BEGIN; LOCK credits IN SHARE MODE").await?;
    let waits =
        "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'credits'::regclass AND NOT granted";
    postgres.until(waits).await?;
    let before: i64 = postgres.value("SELECT count(*) FROM credits").await?;
    lane.block();
    gate.batch_execute("COMMIT").await?;
    postgres.until(&format!("SELECT count(*) > {before} FROM credits")).await
}
