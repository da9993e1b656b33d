//! Whatever stands in a pipeline's way is a condition with a remedy, and heals once it is mended.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::{Manifest, NEWEST_POSTGRES, Outbox, Postgres, Proxy};
use serde_json::json;

use crate::shop::{PIPELINE, Shop, assert_names};

/// The condition's message, once it and the plugin give this reason.
async fn blames(shop: &Shop, part: &str, reason: Reason) -> Result<String> {
    let message = shop.reports(reason).await?;
    shop.shows(3, &[&format!("FAIL  {part}"), &format!("Cause {reason}"), "\nNext  "]).await?;
    Ok(message)
}

#[tokio::test]
async fn each_obstacle_is_named_in_turn_and_a_late_table_is_delivered_whole() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.postgres
        .execute("ALTER DATABASE app OWNER TO postgres; GRANT CREATE ON SCHEMA public TO app")
        .await?;
    shop.postgres.set("wal_level", "replica").await?;
    shop.postgres.stop().await?;
    shop.manifest.secrets.clear();
    shop.apply(json!({"outbox": {"create": false}})).await?;
    assert_names(&shop.reports(Reason::SecretMissing).await?, "shop-app");

    shop.set_uri(&shop.postgres.uri().replace(Postgres::PASSWORD, "wrong"));
    shop.apply(json!({})).await?;
    assert_names(
        &blames(&shop, "Database", Reason::DatabaseUnreachable).await?,
        shop.postgres.address(),
    );

    shop.postgres.start_again().await?;
    shop.reports(Reason::AuthenticationFailed).await?;

    shop.set_uri(&shop.postgres.uri());
    shop.apply(json!({})).await?;
    assert_names(
        &blames(&shop, "Database", Reason::WalLevelNotLogical).await?,
        "wal_level = logical",
    );

    shop.postgres.set("wal_level", "logical").await?;
    shop.postgres.restart().await?;
    let message = blames(&shop, "Database", Reason::PrivilegeMissing).await?;
    assert_eq!(shop.namespace.get(PIPELINE).await?["metadata"]["finalizers"], json!(null));

    shop.postgres.execute(message.split_once("Run ").unwrap().1.trim_end_matches('.')).await?;
    assert_names(&blames(&shop, "Table", Reason::TableMissing).await?, "outbox_events");

    let mut client = shop.postgres.client().await?;
    let migration = client.transaction().await?;
    shop.outbox.create_plain_table(&migration).await?;
    shop.outbox.insert_many(&migration, 50, 8, 0).await?;
    migration.batch_execute("ALTER TABLE outbox_events RENAME payload TO body").await?;
    migration.commit().await?;
    assert_names(&blames(&shop, "Table", Reason::ColumnMissing).await?, "payload");

    client.batch_execute("ALTER TABLE outbox_events RENAME body TO payload").await?;
    shop.namespace.ready("orders").await?;
    shop.flows().await?.at_least_once()?;
    assert_eq!(shop.namespace.events(Reason::SecretMissing).await?.len(), 1);
    shop.audit().await
}

#[tokio::test]
async fn an_open_transaction_and_a_frozen_database_hold_up_no_other_pipeline() -> Result<()> {
    let mut shop = Shop::new().await?;
    let mut client = shop.postgres.client().await?;
    let blocker = client.transaction().await?;
    let pid: i32 =
        blocker.query_one("SELECT pg_backend_pid(), pg_current_xact_id()", &[]).await?.get(0);
    shop.apply(json!({})).await?;
    assert_names(&shop.reports(Reason::SlotCreationBlocked).await?, pid);

    let frozen = Proxy::start(shop.postgres.address())?;
    frozen.freeze();
    let other = shop.cluster.namespace().await?;
    let named = |name: &str, uri: &str| {
        let spec = json!({"postgres": {"uri": {"secretKeyRef": {"name": name}}}, "relay": {"replicas": 1}});
        let manifest = Manifest::new("", &shop.kafka.bootstrap()).spec(spec);
        manifest.secret(name, "uri", uri).patch(json!({"metadata": {"name": name}}))
    };
    // More than the operator connects for at once.
    let stuck = named("stuck", &Postgres::uri_at(&[frozen.address()]));
    other.apply(&stuck).await?;
    for n in 0..5 {
        let copy = stuck.clone().patch(json!({"metadata": {"name": format!("stuck-{n}")}}));
        other.apply_object(&copy.pipeline).await?;
    }
    let (postgres, outbox) = (Postgres::start(NEWEST_POSTGRES, &[]).await?, Outbox::unique("free"));
    other.apply(&named("free", &postgres.uri())).await?;
    other.ready("free").await?;
    outbox.insert(&postgres.client().await?, "key").await?;
    outbox.delivered(&postgres.client().await?, &shop.kafka).await?.exactly_once()?;
    // They never touched a database, so nothing holds them.
    other
        .kubectl(&["delete", "outboxpipelines/stuck", "outboxpipelines/stuck-4", "--timeout=1m"])
        .await?;

    blocker.commit().await?;
    shop.namespace.ready("orders").await?;
    shop.postgres
        .until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'walsender'")
        .await?;
    shop.flows().await?.exactly_once()?;

    // Led to the other server, it names what it leaves behind.
    let (first, slot) = (shop.postgres.address(), shop.status("slot").await?);
    shop.set_uri(&postgres.uri());
    shop.apply(json!({})).await?;
    let told = shop.namespace.events(Reason::SlotAbandoned).await?;
    assert_names(&told[0], first);
    assert_names(&told[0], slot);
    let moved = |pipeline: &serde_json::Value| pipeline["status"]["formerDatabase"].is_object();
    let status = shop.namespace.until(PIPELINE, "it remembers", moved).await?["status"].take();
    assert_eq!(status["formerDatabase"]["servers"], first.to_string());
    assert!(status["database"]["systemIdentifier"].is_string(), "{status}");
    Ok(())
}
