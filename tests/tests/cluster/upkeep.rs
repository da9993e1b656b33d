//! The operator looks after partitions and retention, whatever becomes of the relay or its spec.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Reason, status::ConditionType};
use serde_json::json;

use crate::shop::{PIPELINE, Shop, assert_names};

fn day(offset: i64) -> String {
    (Timestamp::now() + SignedDuration::from_hours(24 * offset)).strftime("%Y%m%d").to_string()
}

#[tokio::test]
async fn partitions_pass_a_stray_give_way_to_a_select_and_outlast_a_frozen_relay() -> Result<()> {
    let mut shop = Shop::new().await?;
    let (client, reader) = (shop.postgres.client().await?, shop.postgres.client().await?);
    let kind = shop.outbox.aggregate_type.clone();
    let insert = |offset| {
        format!(
            "INSERT INTO outbox_events (created_at, aggregate_type, aggregate_id, event_type, payload)
             VALUES ('{} 12:00+00', '{kind}', 'key', 'Created', '{{}}');",
            day(offset)
        )
    };
    let exists = |offset| format!("to_regclass('outbox_events_{}') IS NOT NULL", day(offset));
    client.batch_execute(include_str!("../../../deploy/examples/outbox.sql")).await?;
    client.batch_execute(&insert(9)).await?;
    reader.batch_execute("BEGIN; SELECT count(*) FROM outbox_events").await?;
    let outbox =
        json!({"partitions": {"ahead": "11d"}, "retention": "1d", "existingRows": "Publish"});
    shop.stream(json!({"outbox": outbox})).await?;
    let says = async |shop: &Shop, reason| {
        anyhow::Ok(
            shop.namespace.reports("orders", ConditionType::PartitionsReady, reason).await?.message,
        )
    };
    assert_names(&says(&shop, Reason::PartitionsBehind).await?, "gave way");
    shop.flows().await?.exactly_once()?;

    reader.batch_execute("COMMIT").await?;
    shop.postgres.until(&format!("SELECT {} AND NOT {}", exists(11), exists(9))).await?;
    assert_names(&says(&shop, Reason::StrayRows).await?, "outbox_events_default");

    let pod = shop.pods(1).await?.remove(0);
    shop.namespace.signal(&pod, "SIGSTOP").await?;
    let (from, to) = (day(-5), day(-4));
    let expired = format!(
        "CREATE TABLE outbox_events_{from} PARTITION OF outbox_events
         FOR VALUES FROM ('{from} 00:00+00') TO ('{to} 00:00+00');
         CREATE VIEW obstacle AS SELECT FROM outbox_events_{from};"
    );
    client.batch_execute(&(expired + &insert(-5))).await?;
    says(&shop, Reason::RetentionHeld).await?;
    shop.reports(Reason::RelayUnavailable).await?;
    assert!(shop.postgres.value::<bool>(&format!("SELECT {}", exists(-5))).await?);

    // The relay goes on with the last valid spec, and the operator with the table and the slot.
    shop.apply(json!({"record": {"headers": {"id": "x"}}})).await?;
    shop.namespace.signal(&pod, "SIGCONT").await?;
    assert_names(&shop.reports(Reason::InvalidSpec).await?, "reserved");
    assert_names(
        &says(&shop, Reason::RetentionFailed).await?,
        format!("outbox_events_{from}").as_str(),
    );
    shop.apply(json!({"outbox": {"partitions": {"ahead": "13d"}}})).await?;
    shop.postgres.until(&format!("SELECT {} AND {}", exists(13), exists(-5))).await?;
    client.batch_execute("DROP VIEW obstacle").await?;
    shop.postgres.until(&format!("SELECT NOT {}", exists(-5))).await?;
    let mut report = shop.flows().await?;
    assert_eq!(std::mem::take(&mut report.phantom).len(), 1, "only Kafka has the expired event");
    report.at_least_once()?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=2m")).await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.audit().await
}
