//! Tables come and go while others flow.

use outbox_crds::status::ConditionType;
use outbox_postgres::{
    catalog,
    teardown::{self, Undelivered},
};

use super::*;

#[tokio::test]
async fn tables_join_with_their_earlier_rows_and_leave_and_the_others_get_no_repeat() -> Result<()>
{
    on_each_postgres(async |version| {
        for guarantee in ["AtLeastOnce", "ExactlyOnce"] {
            let mut stage = stage(version).await?;
            stage.spec(json!({"delivery": {"guarantee": guarantee, "onGap": "Halt"}}));
            come_and_go(&stage).await?;
        }
        Ok(())
    })
    .await
}

async fn come_and_go(stage: &Stage) -> Result<()> {
    let relay = waiting(stage).await?;
    let (first, second) = (planned(stage, "a").await?, planned(stage, "b").await?);
    let (mut client, mut loads) = (stage.postgres.client().await?, Vec::new());
    for tenant in [&first, &second] {
        let birth = client.transaction().await?;
        tenant.create_plain_table(&birth).await?;
        tenant.insert_many(&birth, 500, 3, 0).await?;
        birth.commit().await?;
        loads.push(Workload::steady().start(tenant, &stage.postgres.uri()));
        delivered(stage, tenant).await?;
    }
    streams(&relay, 2).await?;
    loads.pop().unwrap().stop().await?;
    flow(stage, &[&second]).await?;

    let last_records = stage.kafka.read(&second.topic()).await?.len() + 10;
    write(stage, &second).await?;
    stage.migrate("DROP SCHEMA tenant_b CASCADE").await?;
    streams(&relay, 1).await?;
    stage.kafka.wait_for(&second.topic(), last_records).await?;
    loads.pop().unwrap().stop().await?;
    flow(stage, &[&first]).await?;
    assert_eq!(stage.postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_table_joins_only_once_its_earlier_writers_have_ended() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = stage(version).await?;
        let (other, relay) = (tenant(&stage, "a").await?, stage.stream().await?);
        relay.freeze()?;
        let (late, mut client) = (tenant(&stage, "b").await?, stage.postgres.client().await?);
        let open = client.transaction().await?;
        late.insert(&open, "open").await?;
        relay.thaw()?;
        stage.postgres.until("SELECT count(*) = 2 FROM pg_publication_rel").await?;
        write(&stage, &late).await?;
        named(&relay, &late.table, |reason| reason == Reason::TableJoining).await?;
        flow(&stage, &[&other]).await?;
        late.insert(&open, "open").await?;
        open.commit().await?;
        streams(&relay, 2).await?;
        flow(&stage, &[&other, &late]).await
    })
    .await
}

#[tokio::test]
async fn a_table_that_is_made_while_no_relay_runs_loses_nothing() -> Result<()> {
    let stage = stage(NEWEST_POSTGRES).await?;
    let first = tenant(&stage, "a").await?;
    stage.stop(stage.stream().await?).await?;
    let second = tenant(&stage, "b").await?;
    write(&stage, &first).await?;
    write(&stage, &second).await?;
    let relay = stage.stream().await?;
    flow(&stage, &[&first, &second]).await?;
    streams(&relay, 2).await
}

#[tokio::test]
async fn tables_differ_in_columns_and_shape_and_name_themselves_in_records() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = stage(version).await?;
        stage.spec(json!({"record": {"topic": stage.outbox.topic(), "id": "$(@schema).$(@table).$(id)"}}));
        let relay = waiting(&stage).await?;
        stage.migrate(
            "CREATE SCHEMA tenant_flat; CREATE SCHEMA tenant_parted; CREATE SCHEMA tenant_heirs;
             CREATE TABLE tenant_flat.outbox (payload text, extra int, id serial, aggregate_id text);
             CREATE TABLE tenant_parted.outbox (id serial, aggregate_id int, payload jsonb) PARTITION BY HASH (id);
             CREATE TABLE tenant_parted.all PARTITION OF tenant_parted.outbox FOR VALUES WITH (MODULUS 1, REMAINDER 0);
             CREATE TABLE tenant_heirs.outbox (id serial, aggregate_id text, payload json);
             CREATE TABLE tenant_heirs.child (more text) INHERITS (tenant_heirs.outbox)",
        ).await?;
        let tables = ["flat.outbox", "parted.outbox", "heirs.child"];
        let insert = |table| format!("INSERT INTO tenant_{table} (aggregate_id, payload) VALUES ('1', '{{}}');");
        // The first rows are read as the tables join, and the others are streamed.
        for _ in 0..2 {
            stage.migrate(&tables.map(insert).concat()).await?;
            streams(&relay, 3).await?;
        }
        let records = stage.kafka.wait_for(&stage.outbox.topic(), 6).await?;
        let mut ids = Vec::from_iter(records.iter().filter_map(|record| record.header("id")));
        ids.sort_unstable();
        let expected = ["flat", "heirs", "parted"].map(|name| [1, 2].map(|id| format!("tenant_{name}.outbox.{id}")));
        assert_eq!(ids, expected.concat());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn serial_ids_of_a_second_table_wait_for_a_record_id() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES).await?;
    stage.spec(json!({"record": {"topic": stage.outbox.topic()}}));
    let make = |name| {
        format!(
        "CREATE SCHEMA tenant_{name}; CREATE TABLE tenant_{name}.outbox (id serial, aggregate_id text, payload text);
         INSERT INTO tenant_{name}.outbox VALUES (DEFAULT, 'key', '{name}')"
    )
    };
    let relay = waiting(&stage).await?;
    stage.migrate(&make("a")).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;
    stage.migrate(&make("b")).await?;
    let (reason, message) = problem(&relay, "tenant_b.outbox").await?;
    assert_eq!(reason, Reason::IdsMayCollide);
    assert_names(&message, "$(@schema).$(@table).$(id)");
    stage.stop(relay).await?;

    stage.spec(json!({"record": {"id": "$(@schema).$(@table).$(id)"}}));
    let _relay = stage.stream().await?;
    let records = stage.kafka.wait_for(&stage.outbox.topic(), 2).await?;
    assert_eq!(
        Vec::from_iter(records.iter().filter_map(|it| it.header("id"))),
        ["1", "tenant_b.outbox.1"]
    );
    Ok(())
}

#[tokio::test]
async fn taking_the_last_slot_is_warned_of() -> Result<()> {
    let stage =
        Stage::with_settings(NEWEST_POSTGRES, Table::Created, &[("max_replication_slots", "1")])
            .await?;
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "max_replication_slots");
    let relay = stage.stream().await?;
    assert_names(
        &relay.reports(ConditionType::WalHealthy, Reason::LastSlotTaken).await?.message,
        "outbox.tables",
    );
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn more_tables_than_the_limit_are_refused() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES).await?;
    stage.spec(json!({"outbox": {"tables": ["outbox_*"]}}));
    let make = "DO $$ BEGIN FOR n IN 0..2000 LOOP EXECUTE format('CREATE TABLE outbox_%s ()', n); END LOOP; END $$";
    stage.migrate(make).await?;
    assert_names(&stage.start()?.stopped_by(Reason::TooManyTables).await?, "several pipelines");
    assert_eq!(stage.postgres.value::<i64>("SELECT count(*) FROM pg_replication_slots").await?, 0);
    Ok(())
}

#[tokio::test]
async fn what_the_slot_has_of_a_table_that_came_and_went_unseen_is_sent() -> Result<()> {
    let stage = stage(NEWEST_POSTGRES).await?;
    let first = tenant(&stage, "a").await?;
    stage.stop(stage.stream().await?).await?;
    let (renamed, dropped) = (tenant(&stage, "b").await?, tenant(&stage, "c").await?);
    stage
        .migrate(&format!("ALTER PUBLICATION {SLOT} ADD TABLE tenant_b.outbox, tenant_c.outbox"))
        .await?;
    write(&stage, &renamed).await?;
    write(&stage, &dropped).await?;
    let (session, pipeline) = crate::roles::as_operator(&stage.manifest).await?;
    let until = catalog::flushed(&session).await?;
    assert!(matches!(
        teardown::undelivered(&session, &pipeline, until).await?,
        Undelivered::OnlyInSlot(_)
    ));
    stage.migrate("ALTER SCHEMA tenant_b RENAME TO archived; DROP SCHEMA tenant_c CASCADE").await?;
    write(&stage, &Outbox { table: "archived.outbox".into(), ..renamed.clone() }).await?;

    let relay = stage.stream().await?;
    flow(&stage, &[&first]).await?;
    for tenant in [renamed, dropped] {
        assert_eq!(stage.kafka.wait_for(&tenant.topic(), 10).await?.len(), 10);
    }
    streams(&relay, 1).await
}
