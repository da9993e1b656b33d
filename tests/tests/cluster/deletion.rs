//! A deletion finishes or says what blocks it, and never leaves a slot in silence.

use anyhow::Result;
use outbox_crds::{Reason, status::ConditionType};
use serde_json::{Value, json};

use crate::shop::{PIPELINE, Shop, assert_names};

#[tokio::test]
async fn a_rival_for_the_slot_changes_nothing_and_retain_names_the_slot_left() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({"deletionPolicy": "Retain", "postgres": {"slot": "contested"}})).await?;
    let rival = json!({"metadata": {"name": "rival"}, "spec": {"deletionPolicy": "Delete"}});
    shop.namespace.apply(&shop.manifest.clone().patch(rival)).await?;
    let conflict =
        shop.namespace.reports("rival", ConditionType::Stalled, Reason::OwnershipConflict).await?;
    assert_names(&conflict.message, "/orders");

    let task = json!({
        "apiVersion": "outbox-operator.io/v1", "kind": "OutboxTask", "metadata": {"name": "stray"},
        "spec": {"pipeline": "rival", "acceptGap": {"gap": "any"}},
    });
    shop.namespace.apply_object(&task).await?;
    let waits = |task: &Value| task["status"]["conditions"][0]["reason"] == "NotProvisioned";
    shop.namespace.until("outboxtask/stray", "it is not recorded", waits).await?;
    shop.kubectl("delete outboxpipeline/rival --timeout=1m").await?;
    shop.flows().await?.exactly_once()?;

    shop.kubectl(&format!("delete {PIPELINE} --timeout=2m")).await?;
    assert_names(&shop.namespace.events(Reason::SlotRetained).await?[0], "contested");
    assert_eq!(shop.leftovers().await?, [1, 1]);
    shop.postgres.until("SELECT NOT active FROM pg_replication_slots").await?;
    shop.audit().await
}

#[tokio::test]
async fn it_drains_and_finishes_in_the_foreground_and_with_the_secret_gone() -> Result<()> {
    let mut shop = Shop::new().await?;
    let lane = shop.kafka.lane().await?;
    let kafka = json!({"bootstrapServers": {"value": lane.bootstrap()}});
    shop.stream(json!({"kafka": kafka, "delivery": {"onGap": "Halt"}})).await?;
    shop.flows().await?.exactly_once()?;
    // The garbage collector takes the relay while these wait.
    lane.block();
    shop.write(8).await?;
    let first = shop.pods(1).await?;
    shop.kubectl(&format!("delete {PIPELINE} --cascade=foreground --wait=false")).await?;
    shop.kubectl(&format!("wait pod/{} --for=delete --timeout=2m", first[0])).await?;
    lane.heal();
    shop.gone().await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.outbox.check(&shop.postgres.client().await?, &shop.kafka).await?.at_least_once()?;

    shop.stream(json!({"delivery": {"onGap": "Recover"}})).await?;
    shop.kubectl("delete secret/shop-app").await?;
    shop.reports(Reason::SecretMissing).await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=2m")).await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.audit().await
}

#[tokio::test]
async fn with_the_database_down_it_waits_until_forced_and_names_the_abandoned_slot() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({})).await?;
    let slot = shop.status("slot").await?;
    shop.postgres.stop().await?;
    shop.kubectl(&format!("delete {PIPELINE} --wait=false")).await?;
    let message = shop.reports(Reason::DatabaseUnreachable).await?;
    assert_names(&message, &slot);
    shop.obey(&message, "annotate").await?;
    shop.gone().await?;
    assert_names(&shop.namespace.events(Reason::SlotAbandoned).await?[0], &slot);
    shop.pods(0).await?;
    shop.audit().await
}

#[tokio::test]
async fn events_that_only_the_slot_holds_block_it_until_they_are_given_up() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    shop.apply(json!({"suspend": true})).await?;
    shop.pods(0).await?;
    shop.write(8).await?;
    shop.kubectl(&format!("delete {PIPELINE} --wait=false")).await?;
    let message = shop.reports(Reason::UndeliveredEvents).await?;
    assert_eq!(shop.leftovers().await?, [1, 1]);
    shop.obey(&message, "annotate").await?;
    shop.gone().await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    assert_names(&shop.namespace.events(Reason::UndeliveredEvents).await?.concat(), "by force");
    shop.audit().await
}

#[tokio::test]
async fn deleting_the_namespace_drops_the_slot() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    shop.kubectl(&format!("delete namespace/{} --wait=false", shop.namespace.name())).await?;
    shop.gone().await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    Ok(())
}

#[tokio::test]
async fn a_pipeline_with_no_table_becomes_ready_and_its_messages_block_it() -> Result<()> {
    let mut shop = Shop::new().await?;
    let outbox = json!({"table": null, "create": null, "messagePrefix": "outbox"});
    shop.stream(json!({"outbox": outbox, "record": {"topic": shop.outbox.topic(), "key": ""}}))
        .await?;
    assert_eq!(shop.namespace.get(PIPELINE).await?["status"]["record"]["valueColumn"], "payload");
    shop.apply(json!({"suspend": true})).await?;
    shop.pods(0).await?;
    let emit = r#"SELECT pg_logical_emit_message(true, 'outbox', '{"id": 1, "payload": {}}')"#;
    shop.postgres.execute(emit).await?;
    shop.kubectl(&format!("delete {PIPELINE} --wait=false")).await?;
    assert_names(&shop.reports(Reason::UndeliveredEvents).await?, "messagePrefix");
    shop.apply(json!({"suspend": false})).await?;
    shop.gone().await?;
    assert_eq!(shop.kafka.count(&shop.outbox.topic()).await?, 1);
    assert_eq!(shop.leftovers().await?, [0, 0]);
    Ok(())
}
