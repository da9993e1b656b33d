//! Many tables under the operator, as kubectl shows them.

use anyhow::Result;
use outbox_tests::Outbox;
use serde_json::json;

use crate::shop::Shop;

#[tokio::test]
async fn a_pipeline_takes_in_tenants_and_its_status_names_and_mends_the_one_with_a_gap()
-> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({"relay": {"replicas": null}})).await?;
    let load = shop.load();
    let list =
        json!({"table": null, "create": false, "tables": ["outbox_events", "tenant_*.outbox"]});
    shop.apply(json!({"outbox": list})).await?;
    shop.shows(0, &["tenant_*.outbox, 1 streamed, 0 waiting"]).await?;

    let tenant = Outbox { table: "tenant_a.outbox".into(), ..Outbox::unique("tenant") };
    shop.kafka.create_topic(&tenant.topic(), 1, &[]).await?;
    let mut client = shop.postgres.client().await?;
    let birth = client.transaction().await?;
    birth.batch_execute("CREATE SCHEMA tenant_a").await?;
    tenant.create_plain_table(&birth).await?;
    tenant.insert_many(&birth, 20, 3, 0).await?;
    birth.commit().await?;
    tenant.delivered(&client, &shop.kafka).await?.exactly_once()?;
    shop.shows(0, &["2 streamed, 0 waiting"]).await?;

    let unpublish = format!(
        "ALTER PUBLICATION {} DROP TABLE tenant_a.outbox",
        shop.status("publication").await?
    );
    let change = client.transaction().await?;
    change.batch_execute(&unpublish).await?;
    tenant.insert(&change, "unseen").await?;
    change.commit().await?;
    let screen = shop.shows(3, &["not every table", "tenant_a.outbox: GapHalted", "--gap"]).await?;
    load.stop().await?;
    shop.flows().await?.exactly_once()?;
    shop.obey(&screen, "recover").await?;
    tenant.delivered(&client, &shop.kafka).await?.at_least_once()?;
    shop.shows(0, &["2 streamed, 0 waiting"]).await?;
    shop.pods(2).await?;
    assert_eq!(shop.postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 1);
    Ok(())
}
