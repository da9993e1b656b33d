//! The SQL and the manifests of the README, the tutorial and the runbook, as they are written there.

use std::{collections::VecDeque, fs};

use anyhow::{Context, Result};
use outbox_crds::RESEND_HEADER;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

fn read(page: &str) -> Result<String> {
    Ok(fs::read_to_string(tools::repository().join(page))?)
}

fn sql_blocks(page: &str) -> VecDeque<&str> {
    page.split("```sql\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

fn between<'a>(page: &'a str, start: &str, end: &str) -> Result<&'a str> {
    let rest = page.split_once(start).with_context(|| format!("the page lacks {start:?}"))?.1;
    Ok(rest.split_once(end).with_context(|| format!("the page lacks {end:?}"))?.0)
}

/// Takes the steps that the README and the tutorial share, up to the first record.
/// Only addresses and the aggregate type change.
async fn start(page: &str, version: u32) -> Result<(Stage, Relay, VecDeque<String>)> {
    let mut stage = Stage::new(version, Table::Created).await?;
    let own_type = format!("'{}'", stage.outbox.aggregate_type);
    let blocks = sql_blocks(page).into_iter().map(|sql| sql.replace("'order'", &own_type));
    let mut blocks = VecDeque::from_iter(blocks);
    let mut next = || blocks.pop_front().context("the page has too little SQL");

    let ordinary = "ALTER ROLE app NOREPLICATION; ALTER DATABASE app OWNER TO postgres;
        GRANT CREATE ON SCHEMA public TO app";
    stage.postgres.execute(ordinary).await?;
    stage.postgres.execute(&next()?).await?;
    stage.manifest.pipeline = serde_saphyr::from_str(between(page, "<<END\n", "\nEND\n")?)?;
    stage.spec(json!({"kafka": {"bootstrapServers": {"value": stage.kafka.bootstrap()}}}));
    let uri = between(page, "--from-literal=uri=", "\n")?;
    stage.set_uri(&uri.replace("postgres.shop", &stage.postgres.address().to_string()));
    let relay = stage.stream().await?;

    let (grant, write) = (next()?, next()?);
    let refusal = stage.postgres.client().await?.batch_execute(&write).await.unwrap_err();
    assert_names(&format!("{refusal:?}"), "permission denied for table outbox_events");
    stage.postgres.execute(&grant).await?;
    stage.postgres.client().await?.batch_execute(&write).await?;
    let records = stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;
    assert_eq!(records[0].key_text(), Some("42"));
    assert_eq!(records[0].value_text(), Some(r#"{"total": 30}"#));
    Ok((stage, relay, blocks))
}

#[tokio::test]
async fn the_quick_start_delivers_with_one_role_for_the_application_and_one_for_the_pipeline()
-> Result<()> {
    let readme = read("README.md")?;
    on_each_postgres(async |version| start(&readme, version).await.map(drop)).await
}

#[tokio::test]
async fn the_tutorial_loses_its_slot_and_no_event() -> Result<()> {
    let (stage, relay, rest) = start(&read("docs/tutorial.md")?, NEWEST_POSTGRES).await?;
    let [damage] = Vec::from(rest).try_into().ok().context("the tutorial has other steps")?;
    relay.terminate().await?;
    stage.postgres.until("SELECT NOT active FROM pg_replication_slots").await?;
    let admin = stage.postgres.superuser().await?;
    for statement in damage.split_inclusive(";\n") {
        admin.batch_execute(statement).await?;
    }
    assert!(stage.postgres.value::<bool>("SELECT NOT EXISTS (TABLE pg_replication_slots)").await?);

    let _relay = stage.stream().await?;
    let records = stage.kafka.wait_for(&stage.outbox.topic(), 2).await?;
    let second = records.iter().find(|it| it.key_text() == Some("43")).context("it is lost")?;
    assert_eq!(second.header(RESEND_HEADER), Some("recovery"));
    Ok(())
}

#[tokio::test]
async fn every_statement_of_the_runbook_runs() -> Result<()> {
    let page = read("docs/runbook.md")?;
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        stage.stream().await?.terminate().await?;
        let admin = stage.postgres.superuser().await?;
        // One block names synchronous standbys, and there are none.
        admin.batch_execute("SET synchronous_commit = local").await?;
        let slot = "SELECT pg_create_physical_replication_slot('spare')
            WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = 'spare')";
        for block in sql_blocks(&page) {
            admin.batch_execute(slot).await?;
            let names = [("'SLOT'", "'spare'"), ("ROLE_NAME", "app"), ("(PID)", "(0)")];
            let block = names.iter().fold(block.to_owned(), |sql, (a, b)| sql.replace(a, b));
            for statement in block.split_inclusive(";\n") {
                admin.batch_execute(statement).await.with_context(|| statement.to_owned())?;
            }
        }
        Ok(())
    })
    .await
}
