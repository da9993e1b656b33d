//! A payload of type `oid`, as JPA's `@Lob` makes it, is the number of a large object. That is never sent.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn the_number_is_sent_neither_before_nor_after_the_column_is_converted() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.recover_gaps();
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}}));
    stage.stop(stage.stream().await?).await?;
    let insert = format!(
        "CREATE DOMAIN lo AS oid; ALTER TABLE outbox_events DROP payload, ADD payload lo;
         INSERT INTO outbox_events (id, aggregate_type, aggregate_id, event_type, payload)
         SELECT gen_random_uuid(), '{}', key, 'Created', lo_from_bytea(0, 'content') FROM unnest('{{kept,gone}}'::text[]) key",
        stage.outbox.aggregate_type
    );
    stage.migrate(&insert).await?;

    let router = json!({
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.by.field": "aggregate_type",
        "transforms.outbox.table.field.event.key": "aggregate_id",
        "key.converter": "org.apache.kafka.connect.storage.StringConverter",
        "value.converter": "org.apache.kafka.connect.storage.StringConverter",
    });
    let debezium = stage.manifest.clone().spec(json!({"record": {"debezium": router}}));
    let checked = Relay::check(&debezium).await?;
    assert_names(&format!("{checked:?}"), "large object");
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::ColumnUnsupported).await?, "lo_get");

    // The slot still has the number.
    let convert = "ALTER TABLE outbox_events ALTER payload TYPE text USING convert_from(lo_get(payload), 'UTF8')";
    stage.migrate(convert).await?;
    stage.postgres.until("SELECT count(*) = 2 FROM outbox_operator.dead_letters").await?;
    stage.migrate("DELETE FROM outbox_events WHERE aggregate_id = 'gone'").await?;
    assert_names(&stage.retry(&[]).await?.stderr, "number of a large object");

    let page = std::fs::read_to_string(tools::repository().join("docs/bad-events.md"))?;
    let mend = page.split("```sql\n").find(|sql| sql.contains("lo_get((")).unwrap();
    stage.migrate(mend.split("```").next().unwrap()).await?;
    assert_names(&stage.retry(&[]).await?.stdout, "1 event sent");
    let records = stage.records().await?;
    assert_eq!(Vec::from_iter(records.iter().map(Record::value_text)), [Some("content"); 2]);
    Ok(())
}
