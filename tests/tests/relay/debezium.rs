//! Records that Debezium's outbox router gave, against those of an imported pipeline.

use std::{collections::BTreeMap, fs, process::Command};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use outbox_crds::Reason;
use outbox_tests::{
    DEADLINE, Kafka, Manifest, NEWEST_POSTGRES, Postgres, Record, Relay, Scratch, connect,
    eventually, tools, unique,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_postgres::Client;

#[derive(Deserialize)]
struct Case {
    name: String,
    ddl: String,
    connector_config: BTreeMap<String, String>,
    writes: String,
    records: Vec<Expected>,
    expect: String,
}

#[derive(Clone, Debug, Deserialize)]
struct Expected {
    topic: String,
    key: Option<String>,
    /// Text, `{"base64": ...}` or null.
    value: Value,
    headers: Vec<(String, Option<String>)>,
    timestamp_ms: Option<i64>,
    partition: Option<i32>,
}

/// What a pipeline must do in a case.
#[derive(Default)]
struct Outcome {
    records: Vec<Expected>,
    /// Values need only be equal as JSON.
    as_json: bool,
    /// The ids of the bad events.
    parked: Vec<String>,
    /// Parts of import's report.
    reported: &'static [&'static str],
    is_refused: bool,
}

fn cases() -> Result<Vec<Case>> {
    let text = fs::read(tools::repository().join("tests/fixtures/debezium-records.json"))?;
    Ok(serde_json::from_value(serde_json::from_slice::<Value>(&text)?["cases"].take())?)
}

fn id(number: usize) -> String {
    format!("00000000-0000-4000-8000-{number:012}")
}

/// Debezium's records, changed as the case's `expect` says.
fn outcome(case: &Case, all: &[Case]) -> Result<Outcome> {
    let mut it = Outcome { records: case.records.clone(), ..Outcome::default() };
    let first = |value: &str| Expected {
        topic: "outbox.event.Parcel".into(),
        key: Some("k1".into()),
        value: value.into(),
        headers: vec![("id".into(), Some(id(1)))],
        timestamp_ms: None,
        partition: None,
    };
    match case.name.as_str() {
        _ if case.expect == "same" => {}
        _ if case.expect == "same-json" => it.as_json = true,
        name if name.starts_with("partitioned-") => {
            let working = all.iter().find(|other| other.name == "partitioned-working");
            it.records = working.context("no such case")?.records.clone();
            it.records[1].headers[1].1 = None;
            if name != "partitioned-working" {
                it.records[0].timestamp_ms = Some(1_741_064_767_891);
                it.records[1].timestamp_ms = Some(1_746_335_167_000);
            }
            if name == "partitioned-with-heartbeat-table-included" {
                it.reported = &["public.pulse", "left out"];
            }
        }
        "expand-json-left-as-text" => {
            it.as_json = true;
            for record in &mut it.records {
                if let Ok(json) = serde_json::from_str::<String>(record.value.as_str().unwrap()) {
                    record.value = json.into();
                }
            }
        }
        "expand-json-top-level-array" => it.records = vec![first("[1, 2]")],
        "expand-json-string-converter" => {
            (it.is_refused, it.reported) = (true, &["Java's debug text", "JsonConverter"]);
        }
        "null-becomes-column-default" => {
            let record = &mut it.records[0];
            (record.key, record.value) = (None, Value::Null);
            record.headers[1..].iter_mut().for_each(|(_, value)| *value = None);
        }
        "route-null" => it.parked = vec![id(1)],
        "route-odd-characters" => {
            it.records = it.records[5..7].to_vec();
            it.parked = [1, 2, 3, 4, 5, 8, 9].map(id).into();
        }
        "route-regex" => {
            it.records.truncate(2);
            it.parked = vec![id(3)];
        }
        "event-time-bigint" => {
            let timestamp_ms = Some(1_741_064_767_891);
            it.records = vec![Expected { timestamp_ms, ..first(r#"{"n": 1}"#) }];
        }
        "update-primary-key" => it.records.truncate(1),
        "logical-message-decoded" => {
            it.as_json = true;
            it.records.remove(2);
            it.reported = &["outbox.messagePrefixes"];
        }
        _ => bail!("nothing here says what {:?} means", case.expect),
    }
    Ok(it)
}

fn with_doubles(json: Value) -> Value {
    match json {
        Value::Number(number) => json!(number.as_f64()),
        Value::Array(items) => items.into_iter().map(with_doubles).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(name, value)| (name, with_doubles(value))).collect()
        }
        other => other,
    }
}

fn compare(found: &Record, expected: &Expected, as_json: bool, started: i64) -> Result<()> {
    let bytes = |text: &Option<String>| text.clone().map(String::into_bytes);
    let value = match &expected.value {
        Value::Null => None,
        Value::String(text) => Some(text.clone().into_bytes()),
        other => Some(openssl::base64::decode_block(other["base64"].as_str().unwrap())?),
    };
    let is_equal = match &value {
        Some(value) if as_json => {
            with_doubles(found.json()?) == with_doubles(serde_json::from_slice(value)?)
        }
        _ => found.value == value,
    };
    ensure!(is_equal, "the value is {:?}", found.value.as_deref().map(String::from_utf8_lossy));
    ensure!(found.key == bytes(&expected.key), "the key is {:?}", found.key_text());
    let headers = expected.headers.iter().map(|(name, value)| (name.clone(), bytes(value)));
    ensure!(found.headers == Vec::from_iter(headers), "the headers are {:?}", found.headers);
    let times =
        expected.timestamp_ms.map_or(started..=Timestamp::now().as_millisecond(), |at| at..=at);
    ensure!(
        found.timestamp_ms.is_some_and(|at| times.contains(&at)),
        "at {:?}",
        found.timestamp_ms
    );
    ensure!(expected.partition.is_none_or(|it| it == found.partition), "in {}", found.partition);
    Ok(())
}

/// A database, a slot and a prefix of topics under one name, on servers that others share.
struct Stage<'a> {
    name: String,
    postgres: &'a Postgres,
    kafka: &'a Kafka,
    client: Client,
}

impl<'a> Stage<'a> {
    async fn new(postgres: &'a Postgres, kafka: &'a Kafka, ddl: &str) -> Result<Self> {
        let name = unique("dbz");
        let create = format!("CREATE DATABASE {name} OWNER app STRATEGY file_copy");
        postgres.superuser().await?.batch_execute(&create).await?;
        let uri = format!("postgresql://app:{}@{}/{name}", Postgres::PASSWORD, postgres.address());
        let stage = Self { name, postgres, kafka, client: connect(&uri).await? };
        stage.run(ddl).await.map(|()| stage)
    }

    async fn run(&self, script: &str) -> Result<()> {
        for statement in script.lines() {
            self.client.batch_execute(statement).await?;
        }
        Ok(())
    }

    fn connector(&self, config: &BTreeMap<String, String>) -> Value {
        let address = self.postgres.address();
        let mut all = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "topic.prefix": "shop",
            "slot.name": self.name,
            "database.hostname": address.ip().to_string(),
            "database.port": address.port().to_string(),
            "database.dbname": self.name,
            "database.user": "app",
            "database.password": Postgres::PASSWORD,
        });
        json_patch::merge(&mut all, &json!(config));
        all
    }

    /// The cases name the same topics, so one more transform puts this stage's name before each.
    async fn import(&self, connector: &Value) -> Result<Manifest> {
        let arguments = ["--bootstrap-servers", &self.kafka.bootstrap()];
        Ok(Manifest::import(connector, &arguments).await?.spec(json!({
            "delivery": {"onBadEvent": "DeadLetter"},
            "record": {"debezium": {
                "transforms": format!("{},apart", connector["transforms"].as_str().unwrap()),
                "transforms.apart.type": "RegexRouter",
                "transforms.apart.regex": "(?s).*",
                "transforms.apart.replacement": format!("{}.$0", self.name),
            }},
        })))
    }

    async fn check(&self, case: &Case, outcome: &Outcome) -> Result<()> {
        let connector = self.connector(&case.connector_config);
        if !outcome.reported.is_empty() {
            let scratch = Scratch::new("import")?;
            let import = Command::new(tools::built("kubectl-outbox")?)
                .args(["import", "--bootstrap-servers", &self.kafka.bootstrap()])
                .arg(scratch.write("connector.json", connector.to_string())?)
                .output()?;
            let report = String::from_utf8(import.stderr)?;
            ensure!(outcome.reported.iter().all(|part| report.contains(part)), "{report}");
            ensure!(import.status.success() != outcome.is_refused, "{report}");
            if outcome.is_refused {
                ensure!(import.stdout.is_empty(), "a pipeline was printed");
                return Ok(());
            }
        }
        let mut topics = BTreeMap::<String, Vec<&Expected>>::new();
        for record in &outcome.records {
            topics.entry(format!("{}.{}", self.name, record.topic)).or_default().push(record);
        }
        // With one partition, the order of all records shows.
        let last = outcome.records.iter().filter_map(|record| record.partition).max().unwrap_or(0);
        for topic in topics.keys() {
            self.kafka.create_topic(topic, last + 1, &[]).await?;
        }

        let started = Timestamp::now().as_millisecond();
        let relay = Relay::start(&self.import(&connector).await?)?;
        relay.ready().await?;
        self.run(&case.writes).await?;
        self.until_delivered().await.with_context(|| relay.log())?;
        relay.terminate().await?;

        let parked = "SELECT ARRAY(SELECT id FROM outbox_operator.dead_letters ORDER BY seq)";
        let parked: Vec<String> = self.client.query_one(parked, &[]).await?.get(0);
        ensure!(parked == outcome.parked, "parked: {parked:?}\n{}", relay.log());
        for (topic, expected) in topics {
            let mut found = self.kafka.read(&topic).await?;
            ensure!(found.len() == expected.len(), "{topic} has {found:?}");
            if last > 0 {
                found.sort_by_key(|record| record.header("id").map(str::to_owned));
            }
            for (found, expected) in found.iter().zip(expected) {
                compare(found, expected, outcome.as_json, started)
                    .with_context(|| format!("expected {expected:?}"))?;
            }
        }
        Ok(())
    }

    /// Until Kafka has all that was written, so that a record too many is noticed.
    async fn until_delivered(&self) -> Result<()> {
        let end = self.client.query_one("SELECT pg_current_wal_lsn()::text", &[]).await?;
        let end: String = end.get(0);
        eventually("all is delivered", DEADLINE, || async {
            let done = "SELECT FROM outbox_operator.pipelines WHERE delivered >= $1::text::pg_lsn";
            self.client.query_opt(done, &[&end]).await?.map(drop).context("it is not")
        })
        .await
    }
}

#[tokio::test]
async fn every_recorded_case_goes_through_import_and_the_relay() -> Result<()> {
    let cases = cases()?;
    assert_eq!(cases.len(), 31);
    let many =
        [("max_connections", "250"), ("max_wal_senders", "40"), ("max_replication_slots", "70")];
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &many), Kafka::shared())?;
    let check = async |case: &Case| {
        let outcome = outcome(case, &cases)?;
        Stage::new(&postgres, &kafka, &case.ddl).await?.check(case, &outcome).await
    };
    let failures: Vec<_> = (cases.iter().zip(join_all(cases.iter().map(check)).await))
        .filter_map(|(case, outcome)| Some(format!("{}: {:#}", case.name, outcome.err()?)))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

#[tokio::test]
async fn schemas_follow_the_catalog_whether_a_row_is_read_or_streamed() -> Result<()> {
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::shared())?;
    let insert = "INSERT INTO outbox (payload, price, moods) VALUES ('p', 12.5, '{sad}')";
    let ddl = format!(
        "CREATE TYPE mood AS ENUM ('ok', 'sad')
        CREATE DOMAIN price AS numeric(10,2) NOT NULL
        CREATE TABLE outbox (id int DEFAULT 1, aggregatetype mood NOT NULL DEFAULT 'ok', \
            aggregateid text DEFAULT 'k', payload text NOT NULL DEFAULT md5('x'), price price, \
            moods mood[], place point, twice int GENERATED ALWAYS AS (id * 2) STORED)
        {insert}"
    );
    let stage = Stage::new(&postgres, &kafka, &ddl).await?;
    let connector = |placements: &str| -> Result<Value> {
        Ok(stage.connector(&serde_json::from_value(json!({
            "table.include.list": "public.outbox",
            "transforms": "o",
            "transforms.o.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.o.table.fields.additional.placement": placements,
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        }))?))
    };
    for (placements, reason, column) in [
        ("place:header", Reason::InvalidSpec, r#""place" is of type "point""#),
        ("twice:header", Reason::ColumnMissing, r#"needs the column "twice""#),
    ] {
        let check = Relay::check(&stage.import(&connector(placements)?).await?).await?;
        let said = check.stdout + &check.stderr;
        ensure!(!check.status.success() && said.contains(&reason.to_string()), "{said}");
        ensure!(said.contains(column), "{said}");
    }

    let topic = format!("{}.outbox.event.ok", stage.name);
    kafka.create_topic(&topic, 1, &[]).await?;
    let placements = "aggregatetype:envelope:mood,price:envelope,moods:header";
    let relay = Relay::start(&stage.import(&connector(placements)?).await?)?;
    relay.ready().await?;
    stage.run(insert).await?;
    let expected = concat!(
        r#"{"schema":{"type":"struct","fields":[{"type":"string","optional":false,"default":"","field":"payload"},"#,
        r#"{"type":"string","optional":false,"name":"io.debezium.data.Enum","version":1,"#,
        r#""parameters":{"allowed":"ok,sad"},"default":"ok","field":"mood"},"#,
        r#"{"type":"bytes","optional":false,"name":"org.apache.kafka.connect.data.Decimal","version":1,"#,
        r#""parameters":{"scale":"2","connect.decimal.precision":"10"},"field":"price"}],"#,
        r#""optional":false,"name":"shop.public.outbox.ok.Value"},"#,
        r#""payload":{"payload":"p","mood":"ok","price":"BOI="}}"#
    );
    for record in kafka.wait_for(&topic, 2).await? {
        assert_eq!(record.value_text(), Some(expected));
        assert_eq!(record.header("moods"), Some(r#"["sad"]"#));
    }

    // Reading the defaults must not wait for a migration's lock.
    stage.run("BEGIN; LOCK outbox").await?;
    let check = Relay::check(&stage.import(&connector("place:header")?).await?).await?;
    ensure!(check.stdout.contains(r#"is of type "point""#), "{check:?}");
    Ok(())
}
