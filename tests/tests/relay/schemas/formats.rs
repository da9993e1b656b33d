//! The examples of docs/schemas.md, and references between schemas of each type.

use super::*;

/// The code blocks under a heading of the page.
fn blocks(heading: &str) -> Result<Vec<String>> {
    let page = std::fs::read_to_string(tools::repository().join("docs/schemas.md"))?;
    let section = page.split_once(&format!("{heading}\n")).context("no such heading")?.1;
    let fenced = section.split("\n## ").next().unwrap_or_default().split("```").skip(1).step_by(2);
    Ok(fenced.filter_map(|block| Some(block.split_once('\n')?.1.to_owned())).collect())
}

async fn insert(stage: &Stage, event_type: &str, payload: Option<&str>) -> Result<()> {
    let insert = "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
                  VALUES ($1, 'key', $2, $3::text::jsonb)";
    let client = stage.postgres.client().await?;
    client.execute(insert, &[&stage.outbox.aggregate_type, &event_type, &payload]).await?;
    Ok(())
}

#[tokio::test]
async fn the_examples_share_a_topic_beside_cloudevents_and_a_tombstone() -> Result<()> {
    let (mut stage, registry) = Stage::encoding().await?;
    stage.spec(serde_saphyr::from_str(&blocks("# Schemas")?[0])?);
    stage.spec(serde_saphyr::from_str(&blocks("## Subjects")?[0])?);
    stage.spec(json!({"record": {"format": "CloudEvents"}}));
    stage.reach_registry("http", registry.address());
    let relay = stage.stream().await?;

    let mut ids = Vec::new();
    for (heading, kind, event_type) in [
        ("## Avro", "AVRO", "OrderPlaced"),
        ("## Protobuf", "PROTOBUF", "OrderShipped"),
        ("## JSON Schema", "JSON", "OrderCancelled"),
    ] {
        let blocks = blocks(heading)?;
        ids.push(Some(
            registry.register(&format!("shop.{event_type}"), (kind, &blocks[0]), &[]).await?,
        ));
        insert(&stage, event_type, Some(&blocks[1])).await?;
    }
    insert(&stage, "HasNoSubject", None).await?;

    let records = stage.kafka.wait_for(&stage.outbox.topic(), 4).await?;
    assert_eq!(Vec::from_iter(records[..3].iter().map(schema_id)), ids);
    let expected = [
        json!({"id": "6f1c2b0e-8a34-4d1e-9d55-0c2f4e7a91b3", "customer": 9_007_199_254_740_993_u64, "total": "30.50",
            "placedAt": "2026-03-04 04:06:07.890000+00:00", "channel": "WEB", "coupon": "SPRING", "note": null}),
        json!({"shop.OrderShipped": {"order_id": "9007199254740993", "carrier": "DHL",
            "shipped_at": "2026-03-05T10:00:00Z", "parcels": ["A1", "A2"]}}),
        json!({"orderId": 42, "refund": 30.5}),
        Value::Null,
    ];
    assert_eq!(registry.read(&records).await?, expected);
    assert_eq!(
        (records[0].header("ce_type"), records[0].header("content-type")),
        (Some("OrderPlaced"), None)
    );
    relay.ready().await
}

#[tokio::test]
async fn references_are_followed_in_each_type_also_for_logical_messages() -> Result<()> {
    let (mut stage, registry) = Stage::encoding().await?;
    let own = stage.outbox.aggregate_type.clone();
    stage.spec(json!({
        "outbox": {"messagePrefix": "outbox"},
        "record": {"schema": {"subject": "$(aggregate_type).$(event_type)"}},
    }));
    let relay = stage.stream().await?;
    let money = r#"{"type": "record", "name": "shop.Money", "fields": [{"name": "cents", "type": "long"}]}"#;
    for (kind, name, inner, outer) in [
        (
            "AVRO",
            "shop.Money",
            money,
            r#"{"type": "record", "name": "shop.Paid", "fields": [{"name": "sum", "type": "Money"}]}"#,
        ),
        (
            "PROTOBUF",
            "money.proto",
            r#"syntax = "proto3"; package shop; message Money { int32 cents = 1; }"#,
            r#"syntax = "proto3"; package shop; import "money.proto"; message Paid { Money sum = 1; }"#,
        ),
        (
            "JSON",
            "money.json",
            r#"{"properties": {"cents": {"type": "integer"}}, "type": "object", "required": ["cents"]}"#,
            r#"{"type": "object", "properties": {"sum": {"$ref": "money.json"}}}"#,
        ),
    ] {
        let inner_subject = format!("{own}.{kind}.money");
        registry.register(&inner_subject, (kind, inner), &[]).await?;
        registry
            .register(&format!("{own}.{kind}"), (kind, outer), &[(name, &inner_subject)])
            .await?;
        let message = json!({"id": kind, "aggregate_type": own, "aggregate_id": "key", "event_type": kind,
            "payload": {"sum": {"cents": 5}}});
        stage
            .migrate(&format!("SELECT pg_logical_emit_message(true, 'outbox', '{message}')"))
            .await?;
    }
    insert(&stage, "JSON", Some(r#"{"sum": {}}"#)).await?;
    assert_names(&relay.stopped_by(outbox_crds::Reason::BadEvent).await?, "$.sum.cents is missing");

    let (records, paid) =
        (stage.kafka.wait_for(&stage.outbox.topic(), 3).await?, json!({"sum": {"cents": 5}}));
    assert_eq!(registry.read(&records).await?, [paid.clone(), json!({"shop.Paid": paid}), paid]);
    Ok(())
}
