//! How a row becomes a record.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use cloudevents::{
    AttributesReader, Data,
    message::{self, BinaryDeserializer, BinarySerializer, MessageAttributeValue},
};
use outbox_crds::{RESEND_HEADER, Reason};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Every header as `name=value`, sorted.
pub fn headers(record: &Record) -> Vec<String> {
    let text = |(name, value): &(String, Option<Vec<u8>>)| match value {
        Some(value) => format!("{name}={}", String::from_utf8_lossy(value)),
        None => name.clone(),
    };
    let mut headers: Vec<_> = record.headers.iter().map(text).collect();
    headers.sort();
    headers
}

#[tokio::test]
async fn the_default_record_has_the_id_the_event_type_and_the_headers_of_its_row() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let _relay = stage.stream().await?;
    let (client, kind) = (stage.postgres.client().await?, &stage.outbox.aggregate_type);

    let before = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let least = r#"INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
                   VALUES ($1, '7', 'Placed', '{"total": 12}') RETURNING id::text"#;
    let first: String = client.query_one(least, &[kind]).await?.get(0);
    let after = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let most = r#"INSERT INTO outbox_events
                      (aggregate_type, aggregate_id, event_type, payload, traceparent, headers)
                  VALUES ($1, '7', 'Paid', '{}', '00-trace',
                          '{"tenant": "a \"b\" é", "id": "forged", "eventType": "forged"}')
                  RETURNING id::text"#;
    let second: String = client.query_one(most, &[kind]).await?.get(0);

    let records = stage.kafka.wait_for(&stage.outbox.topic(), 2).await?;
    assert_eq!(records[0].key_text(), Some("7"));
    assert_eq!(records[0].json()?, json!({"total": 12}));
    assert_eq!(headers(&records[0]), ["eventType=Placed", &format!("id={first}")]);
    let committed = u128::try_from(records[0].timestamp_ms.unwrap_or_default())?;
    assert!((before..=after).contains(&committed), "{committed} is not the commit time");
    assert_eq!(
        headers(&records[1]),
        ["eventType=Paid", &format!("id={second}"), r#"tenant=a "b" é"#, "traceparent=00-trace"]
    );
    stage.delivered().await?.exactly_once()
}

#[tokio::test]
async fn templates_map_a_table_of_any_shape_alike_when_streamed_and_when_read_again() -> Result<()>
{
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({
        "outbox": {"table": "Shop.Out box", "create": false, "orderColumn": "No"},
        "record": {
            "topic": "events.$(Kind)",
            "id": "order-$(No)",
            "key": "$(region)/$(customer)",
            "valueColumn": "body",
            "headers": {"price": "$$$(price)", "at": "$(at)", "paid": "$(paid)", "note": "$(note)"},
            "headersColumn": "extra",
        },
    }));
    stage
        .migrate(
            r#"CREATE SCHEMA "Shop";
               CREATE TABLE "Shop"."Out box" (
                   "No" bigint, "Kind" text, region char(2), customer int, body text,
                   price numeric, at timestamptz, paid boolean, note text, extra json);
               ALTER ROLE app SET timezone = 'Asia/Kolkata';
               ALTER ROLE app SET datestyle = 'SQL, DMY'"#,
        )
        .await?;
    let insert = format!(
        r#"INSERT INTO "Shop"."Out box" VALUES (1, '{}', 'eu', 42, 'it''s $(not) JSON',
               9.50, '2026-03-04 05:06:07Z', true, NULL, '{{"source": "web"}}')"#,
        stage.outbox.aggregate_type
    );
    let relay = stage.stream().await?;
    stage.migrate(&insert).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;

    stage.stop(relay).await?;
    stage.migrate(&insert).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let _relay = stage.stream().await?;

    let mut records = stage.kafka.wait_for(&stage.outbox.topic(), 2).await?;
    assert_eq!(records[1].header(RESEND_HEADER), Some("recovery"));
    for record in &mut records {
        record.headers.retain(|(name, _)| name != RESEND_HEADER);
        assert_eq!(record.key_text(), Some("eu/42"));
        assert_eq!(record.value_text(), Some("it's $(not) JSON"));
        let expected =
            ["at=2026-03-04 05:06:07+00", "id=order-1", "paid=t", "price=$9.50", "source=web"];
        assert_eq!(headers(record), expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_null_sends_no_key_or_no_value() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.migrate("ALTER TABLE outbox_events ALTER aggregate_id DROP NOT NULL").await?;
    let _relay = stage.stream().await?;

    let insert = "INSERT INTO outbox_events (id, aggregate_type, aggregate_id, event_type, payload)
                  VALUES (gen_random_uuid(), $1, NULL, 'Keyless', '{}'),
                         (gen_random_uuid(), $1, 'gone', 'Tombstone', NULL)";
    stage.postgres.client().await?.execute(insert, &[&stage.outbox.aggregate_type]).await?;

    stage.delivered().await?.exactly_once()
}

#[tokio::test]
async fn altering_the_table_mid_stream_is_harmless() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Own).await?;
        let alter = async |changes: &[&str]| {
            for change in changes {
                stage.write(8).await?;
                stage.migrate(&format!("ALTER TABLE outbox_events {change}")).await?;
            }
            stage.write(8).await
        };
        let relay = stage.stream().await?;
        // Dropping the second column moves all that follow it.
        alter(&["ADD note text DEFAULT 'none'", "DROP seq", "ALTER payload TYPE json"]).await?;
        stage.delivered().await?;

        // A backlog holds rows of shapes that the table no longer has.
        stage.stop(relay).await?;
        alter(&["RENAME note TO remark", "DROP remark", "ALTER id TYPE text"]).await?;

        stage.flows(&stage.start()?).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn updates_and_deletes_succeed_and_send_nothing() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    // With no replica identity, a publication of more than inserts would fail these statements.
    stage.migrate("ALTER TABLE outbox_events DROP CONSTRAINT outbox_events_pkey").await?;
    let relay = stage.stream().await?;

    let mut client = stage.postgres.client().await?;
    let transaction = client.transaction().await?;
    let id = stage.outbox.insert(&transaction, "fleeting").await?;
    let erase = "UPDATE outbox_events SET event_type = 'Seen'; DELETE FROM outbox_events";
    transaction.batch_execute(erase).await?;
    transaction.commit().await?;

    let mut report = stage.flows(&relay).await?;
    assert_eq!(std::mem::take(&mut report.phantom), [id]);
    report.exactly_once()
}

/// Hands a record to the CloudEvents SDK as its Kafka binding does, which needs another librdkafka.
struct Binding<'a>(&'a Record);

impl BinaryDeserializer for Binding<'_> {
    fn deserialize_binary<R, V: BinarySerializer<R>>(self, event: V) -> message::Result<R> {
        let text = |name| self.0.header(name).unwrap_or_default();
        let mut event = event.set_spec_version(text("ce_specversion").try_into()?)?;
        for (header, _) in &self.0.headers {
            let value = MessageAttributeValue::String(text(header).into());
            event = match header.strip_prefix("ce_") {
                None if header == "content-type" => {
                    event.set_attribute("datacontenttype", value)?
                }
                None | Some("specversion") => event,
                Some(name @ ("id" | "source" | "type" | "time" | "subject")) => {
                    event.set_attribute(name, value)?
                }
                Some(name) => event.set_extension(name, value)?,
            };
        }
        event.end_with_data(self.0.value.clone().unwrap_or_default())
    }
}

#[tokio::test]
async fn an_sdk_reads_cloudevents_that_are_the_same_streamed_and_read_again() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({"record": {
        "format": "CloudEvents",
        "timestampColumn": "created_at",
        "headers": {"ce_subject": "$(aggregate_id)"},
    }}));
    let (topic, id) = (stage.outbox.topic(), "0b9f6c1e-52a7-4d0c-8f43-6a1d2e7c9b55");
    let insert = |kind: &str| {
        format!(
            r#"DELETE FROM outbox_events;
               INSERT INTO outbox_events (id, created_at, aggregate_type, aggregate_id, event_type, payload, headers)
               VALUES ('{id}', '2026-03-04 05:06:07.089123Z', '{}', '7', '{kind}', '{{"total": 12}}',
                       '{{"ce_tenant": "eu", "ce_id": "forged"}}')"#,
            stage.outbox.aggregate_type
        )
    };
    let relay = stage.stream().await?;
    stage.migrate(&insert("Placed")).await?;
    stage.kafka.wait_for(&topic, 1).await?;
    stage.stop(relay).await?;
    stage.migrate(&insert("Placed")).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = stage.stream().await?;

    let records = stage.kafka.wait_for(&topic, 2).await?;
    assert_eq!(records[1].header(RESEND_HEADER), Some("recovery"));
    let event = Binding(&records[0]).into_event()?;
    assert_eq!(event, Binding(&records[1]).into_event()?);
    assert_eq!((event.id(), event.ty(), event.subject()), (id, "Placed", Some("7")));
    assert_eq!(event.source(), &format!("/{topic}"));
    assert_eq!(event.time().map(|time| time.timestamp_micros()), Some(1_772_600_767_089_123));
    assert_eq!(event.datacontenttype(), Some("application/json"));
    assert_eq!(event.extension("tenant"), Some(&"eu".into()));
    assert_eq!(event.data(), Some(&Data::Binary(br#"{"total": 12}"#.into())));

    stage.migrate(&insert("")).await?;
    assert_names(&relay.stopped_by(Reason::BadEvent).await?, "ce_type");
    Ok(())
}

#[tokio::test]
async fn columns_give_the_timestamp_and_the_partition_and_an_unusable_one_is_named() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let topic = stage.outbox.topic();
    stage.spec(json!({
        "outbox": {"table": "user", "create": false},
        "record": {"topic": topic, "key": "same", "timestampColumn": "when", "kafkaPartitionColumn": "group"},
    }));
    let table = r#"CREATE DOMAIN shard AS smallint;
        CREATE TABLE "user" (id int, payload json, "when" timestamptz, "group" shard, note text, millis bigint)"#;
    stage.migrate(table).await?;
    for (patch, cause) in [
        (json!({"record": {"timestampColumn": "id"}}), "ColumnUnsupported: record.timestampColumn"),
        (
            json!({"record": {"kafkaPartitionColumn": "note"}}),
            "ColumnUnsupported: record.kafkaPartitionColumn",
        ),
        (json!({"record": {"headersColumn": "millis"}}), "ColumnUnsupported: record.headersColumn"),
        (json!({"outbox": {"orderColumn": "payload"}}), "ColumnUnsupported: outbox.orderColumn"),
        (
            json!({"outbox": {"timeColumn": "millis", "retention": "1d"}}),
            r#"no column "millis" of type"#,
        ),
    ] {
        assert_names(&Relay::check(&stage.manifest.clone().spec(patch)).await?.stdout, cause);
    }

    let relay = stage.stream().await?;
    let before = i64::try_from(SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis())?;
    let insert = r#"INSERT INTO "user" VALUES (0, ' [1,  1.0]', '2026-03-04 05:06:07.089999Z', 0),
        (1, NULL, NULL, 1), (2, NULL, 'infinity', 2), (3, NULL, '-infinity', 0),
        (4, NULL, '1969-12-31Z', 1), (5, NULL, 'epoch', 2), (6, NULL, NULL, NULL)"#;
    stage.migrate(insert).await?;
    let mut records = stage.kafka.wait_for(&topic, 7).await?;
    records.sort_by_key(|record| record.header("id").map(str::to_owned));
    assert_eq!(records[0].value_text(), Some(" [1,  1.0]"));
    assert_eq!(records[0].timestamp_ms, Some(1_772_600_767_089));
    let committed = records[1].timestamp_ms;
    assert!(committed >= Some(before));
    assert!(records[1..].iter().all(|record| record.timestamp_ms == committed), "{records:?}");
    assert_eq!(
        Vec::from_iter(records[..6].iter().map(|record| record.partition)),
        [0, 1, 2, 0, 1, 2]
    );

    stage.migrate(r#"INSERT INTO "user" VALUES (7, NULL, NULL, 3)"#).await?;
    assert_names(&relay.stopped_by(Reason::BadEvent).await?, "partition 3");
    Ok(())
}

#[tokio::test]
async fn a_key_that_would_be_sent_as_its_own_text_is_refused() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.migrate("ALTER TABLE outbox_events ADD tenant text").await?;
    for (key, reference) in [("${aggregate_id}", "$(aggregate_id)"), ("tenant", "$(tenant)")] {
        let checked =
            Relay::check(&stage.manifest.clone().spec(json!({"record": {"key": key}}))).await?;
        assert!(!checked.status.success(), "{checked:?}");
        assert_names(&(checked.stdout + &checked.stderr), reference);
    }

    stage.spec(json!({"record": {"key": "$${tenant}"}}));
    let _relay = stage.stream().await?;
    stage.write(1).await?;
    assert_eq!(
        stage.kafka.wait_for(&stage.outbox.topic(), 1).await?[0].key_text(),
        Some("${tenant}")
    );
    Ok(())
}
