//! How a row becomes a record.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use outbox_crds::RESEND_HEADER;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Every header as `name=value`, sorted.
fn headers(record: &Record) -> Vec<String> {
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
