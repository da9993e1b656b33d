//! Types, modes and converters that no recorded case has, against Debezium itself on the same rows.

use anyhow::{Result, ensure};
use outbox_tests::{Debezium, Kafka, Manifest, NEWEST_POSTGRES, Postgres, Record, Relay, unique};
use serde_json::{Value, json};

/// The declaration of a column, and its value in each row.
type Column = (&'static str, &'static str, &'static str);

const COLUMNS: &[Column] = &[
    ("smallint NOT NULL DEFAULT -3", "1", "-32768"),
    ("int DEFAULT (1 + 2)", "1", "2"),
    ("bigserial", "1", "2"),
    ("oid", "4000000000", "NULL"),
    ("boolean DEFAULT true", "true", "false"),
    ("real DEFAULT 1.5", "0.1", "'NaN'"),
    ("float8", "0.00012", "'-Infinity'"),
    ("numeric(10,2) DEFAULT 12.5", "-1.28", "0"),
    ("numeric(20,10)", "0.00000001", "0"),
    ("numeric(5)", "128", "NULL"),
    ("numeric DEFAULT 1.50", "12.50", "-100"),
    ("text DEFAULT 'it''s'", r#"E'a"\\\t\x01\x7f😀'"#, "''"),
    ("varchar(40) DEFAULT md5('x')", "'a'", "'b'"),
    ("char(4)", "'a'", "NULL"),
    ("uuid DEFAULT gen_random_uuid()", "DEFAULT", "DEFAULT"),
    ("jsonb DEFAULT jsonb_build_object()", "'[1]'", "'null'"),
    ("xml", "'<a/>'", "NULL"),
    ("inet", "'192.0.2.1'", "'192.0.2.0/24'"),
    ("int4range", "'[1,3]'", "'empty'"),
    ("mood NOT NULL DEFAULT 'ok'", "'sad'", "'ok'"),
    ("price", "12.5", "1"),
    ("bytea", r"'\xfbff'", "''"),
    ("date DEFAULT CURRENT_DATE", "'2025-03-04'", "'1969-12-31'"),
    ("time DEFAULT '01:02:03'", "'01:00:00.5'", "'00:00'"),
    ("time(3)", "'01:00:00.5'", "NULL"),
    ("timetz", "'01:00:00.5+02'", "'12:00+00'"),
    ("timestamp DEFAULT now()", "'2025-03-04 05:06:07.8912'", "'1969-12-31 23:59:59.9995'"),
    ("timestamp(0)", "'2025-03-04'", "NULL"),
    ("timestamptz DEFAULT now()", "'2025-03-04 05:06:07+02'", "'infinity'"),
    ("timestamptz(3)", "'2025-03-04 05:06:07.5+00'", "NULL"),
    ("timestamptz(0)", "'2025-03-04 05:06:00+00'", "NULL"),
    ("interval", "'1 year 2 mons 3 days -04:05:06.78'", "'0'"),
    ("int[]", "'{1,NULL}'", "'{}'"),
    ("text[]", r#"ARRAY['NULL', '', 'a,\{"']"#, "NULL"),
    ("numeric(10,2)[]", "'{1.5}'", "NULL"),
    ("uuid[]", "ARRAY[gen_random_uuid()]", "NULL"),
    ("timestamptz[]", "'{2025-03-04 05:06:07+00}'", "NULL"),
    ("date[]", "'{2025-03-04}'", "NULL"),
    ("mood[]", "'{sad}'", "NULL"),
];

const PAYLOADS: [&str; 2] = [
    r#"{"s": "é😀", "n": null, "e": [], "l": [{"a": 1, "o": {"x": true}}], "m": [[{"b": 2.5}]]}"#,
    r#"{"z": 5000000000, "a": [1, null]}"#,
];

fn variants() -> [Value; 4] {
    let json = "org.apache.kafka.connect.json.JsonConverter";
    [
        json!({"key.converter": json}),
        json!({"decimal.handling.mode": "string", "time.precision.mode": "connect",
            "binary.handling.mode": "hex", "interval.handling.mode": "string",
            "transforms.outbox.table.expand.json.payload": "true"}),
        json!({"decimal.handling.mode": "double", "time.precision.mode": "isostring",
            "binary.handling.mode": "base64-url-safe", "header.converter": json,
            "header.converter.schemas.enable": "false",
            "transforms.outbox.table.expand.json.payload": "true",
            "transforms.outbox.table.json.payload.null.behavior": "optional_bytes"}),
        json!({"time.precision.mode": "nanoseconds", "value.converter.decimal.format": "NUMERIC",
            "header.converter": json, "topic.prefix": "my-shop", "schema.name.adjustment.mode": "avro"}),
    ]
}

/// In pieces, so that a difference can be found.
fn pieces(record: &Record) -> Vec<String> {
    let text =
        |bytes: &Option<Vec<u8>>| bytes.as_deref().map(String::from_utf8_lossy).map(String::from);
    let headers = record.headers.iter().map(|(name, value)| format!("{name}: {:?}", text(value)));
    let value = text(&record.value).unwrap_or_default();
    let value = value.split_inclusive("},").flat_map(|part| part.split(r#","c"#)).map(String::from);
    headers.chain(text(&record.key)).chain(value).collect()
}

#[tokio::test]
#[ignore = "runs Kafka Connect with four connectors, in make test-long"]
async fn every_type_and_mode_gives_the_bytes_that_debezium_gives() -> Result<()> {
    let (postgres, kafka) = tokio::try_join!(
        Postgres::start(
            NEWEST_POSTGRES,
            &[("max_replication_slots", "20"), ("max_wal_senders", "20")]
        ),
        Kafka::shared()
    )?;
    let each = |write: &dyn Fn(usize, &Column) -> String| {
        Vec::from_iter(COLUMNS.iter().enumerate().map(|(n, column)| write(n, column))).join(",")
    };
    let client = postgres.client().await?;
    let ddl = format!(
        "CREATE TYPE mood AS ENUM ('ok', 'sad');
         CREATE DOMAIN price AS numeric(10,2) NOT NULL;
         CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid bigint, payload text, {});
         CREATE PUBLICATION dbz_publication FOR TABLE outbox",
        each(&|n, (declaration, ..)| format!("c{n} {declaration}"))
    );
    client.batch_execute(&ddl).await?;

    let prefix = unique("live");
    let connector = |side: &str, number: usize, variant: &Value| {
        let name = format!("{prefix}_{side}{number}");
        let mut connector = Debezium::connector(
            &postgres,
            json!({"name": name, "slot.name": name, "table.include.list": "public.outbox",
                "topic.prefix": format!("shop{number}"), "extended.headers.enabled": "false",
                "value.converter": "org.apache.kafka.connect.json.JsonConverter",
                "transforms.outbox.route.topic.replacement": name,
                "transforms.outbox.table.fields.additional.placement":
                    each(&|n, _| format!("c{n}:header,c{n}:envelope"))}),
        );
        json_patch::merge(&mut connector, variant);
        (name, connector)
    };
    let sides = ["theirs", "ours"].map(|side| {
        Vec::from_iter(variants().iter().enumerate().map(|(n, it)| connector(side, n, it)))
    });
    for (topic, _) in sides.iter().flatten() {
        kafka.create_topic(topic, 1, &[]).await?;
    }
    let [theirs, ours] = &sides;
    let mut debezium = Debezium::new(&kafka).await?;
    debezium.start(&Vec::from_iter(theirs.iter().map(|(_, connector)| connector)))?;
    let mut relays = Vec::new();
    for (_, connector) in ours {
        let manifest =
            Manifest::import(connector, &["--bootstrap-servers", &kafka.bootstrap()]).await?;
        let relay = Relay::start(&manifest)?;
        relay.ready().await?;
        relays.push(relay);
    }
    for (slot, _) in theirs {
        debezium.streams(&postgres, slot).await?;
    }
    let rows = [each(&|_, column| column.1.into()), each(&|_, column| column.2.into())];
    for (id, (row, payload)) in rows.iter().zip(PAYLOADS).enumerate() {
        let insert = format!("INSERT INTO outbox VALUES ({id}, 'Parcel', 7, '{payload}', {row})");
        client.batch_execute(&insert).await?;
    }

    let mut differences = Vec::new();
    for ((theirs, _), (ours, _)) in theirs.iter().zip(ours) {
        let (expected, found) = (kafka.wait_for(theirs, 2).await?, kafka.wait_for(ours, 2).await?);
        for (expected, found) in expected.iter().map(pieces).zip(found.iter().map(pieces)) {
            let pairs = expected.iter().zip(&found).filter(|(a, b)| a != b);
            differences.extend(pairs.map(|(a, b)| format!("{ours}: Debezium {a}\n  we {b}")));
            if expected.len() != found.len() {
                differences.push(format!("{ours}: another length"));
            }
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
