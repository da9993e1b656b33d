//! Edits of `outbox.tables` and `outbox.messagePrefixes`.

use super::*;

#[tokio::test]
async fn a_running_pipeline_goes_from_table_to_tables_and_changes_its_list_with_no_gap()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let mut relay = stage.stream().await?;
    let load = stage.load();
    let (published, skipped) = (tenant(&stage, "a").await?, tenant(&stage, "b").await?);
    write(&stage, &published).await?;
    write(&stage, &skipped).await?;
    // As a rollout does it.
    let mut roll = async |stage: &mut Stage, tables: &[&str], existing_rows: Option<&str>| {
        stage.spec(json!({"outbox": {"table": null, "create": false, "tables": tables, "existingRows": existing_rows}}));
        let next = stage.start()?;
        next.role(outbox_crds::status::Role::Follower).await?;
        load.commit_more(10).await?;
        std::mem::replace(&mut relay, next).terminate().await?;
        relay.ready().await?;
        match existing_rows {
            Some(_) => streams(&relay, tables.len() as i64).await,
            None => {
                named(&relay, tables[1], |reason| reason == Reason::ExistingRows).await.map(drop)
            }
        }
    };
    roll(&mut stage, &["outbox_events", "tenant_a.outbox"], None).await?;
    roll(&mut stage, &["outbox_events", "tenant_a.outbox"], Some("Publish")).await?;
    flow(&stage, &[&published]).await?;
    roll(&mut stage, &["outbox_events", "tenant_b.*"], Some("Skip")).await?;
    write(&stage, &published).await?;
    let id = skipped.insert(&stage.postgres.client().await?, "key").await?;
    assert_eq!(stage.kafka.wait_for(&skipped.topic(), 1).await?[0].header("id"), Some(&*id));
    load.stop().await?;
    stage.flows(&relay).await?.exactly_once()?;
    assert_eq!(stage.kafka.count(&published.topic()).await?, 20);
    assert_eq!(stage.kafka.count(&skipped.topic()).await?, 1);
    stage.postgres.until("SELECT count(*) = 2 FROM pg_publication_rel").await
}

#[tokio::test]
async fn tables_at_the_first_start_follow_existing_rows() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES).await?;
    let (full, empty) = (tenant(&stage, "a").await?, tenant(&stage, "b").await?);
    write(&stage, &full).await?;
    let relay = stage.stream().await?;
    assert_eq!(problem(&relay, &full.table).await?.0, Reason::ExistingRows);
    flow(&stage, &[&empty]).await?;
    stage.stop(relay).await?;
    stage.spec(json!({"outbox": {"existingRows": "Publish"}}));
    let _relay = stage.stream().await?;
    flow(&stage, &[&full, &empty]).await
}

#[tokio::test]
async fn messages_of_several_prefixes_flow_and_the_list_may_change() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES).await?;
    stage.spec(json!({"outbox": {"tables": null}, "record": {"topic": stage.outbox.topic()}}));
    let mut expected = Vec::new();
    for (list, taken) in [
        (json!(["shop.*", "billing"]), &["shop.a", "billing"][..]),
        (json!(["*"]), &["shop.a", "other", "billing"]),
        (json!(["billing"]), &["billing"]),
    ] {
        stage.spec(json!({"outbox": {"messagePrefixes": list}}));
        let relay = stage.stream().await?;
        stage.checkpointed().await?;
        for prefix in ["shop.a", "other", "billing"] {
            let event = json!({"id": prefix, "aggregate_id": "key", "payload": {}});
            stage
                .migrate(&format!("SELECT pg_logical_emit_message(true, '{prefix}', '{event}')"))
                .await?;
        }
        expected.extend_from_slice(taken);
        let records = stage.kafka.wait_for(&stage.outbox.topic(), expected.len()).await?;
        assert_eq!(
            Vec::from_iter(records.iter().filter_map(|record| record.header("id"))),
            expected
        );
        stage.stop(relay).await?;
    }
    Ok(())
}
