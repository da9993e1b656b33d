//! A table that inherits from the outbox is a part of it, as under pg_partman's trigger mode.

use anyhow::Result;
use outbox_crds::RESEND_HEADER;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

async fn add_child(stage: &Stage, name: &str) -> Result<()> {
    let create = format!(
        "CREATE TABLE {name} () INHERITS (outbox_events); ALTER TABLE {name} ALTER seq SET DEFAULT nextval('outbox_events_seq_seq')"
    );
    stage.migrate(&create).await
}

async fn write_to(stage: &Stage, child: &str) -> Result<()> {
    let outbox = Outbox { table: child.into(), ..stage.outbox.clone() };
    outbox.insert_many(&stage.postgres.client().await?, 5, 2, 0).await
}

fn is_published(child: &str) -> String {
    format!("SELECT EXISTS (SELECT FROM pg_publication_tables WHERE tablename = '{child}')")
}

#[tokio::test]
async fn a_child_is_published_unasked_and_read_with_the_table() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.spec(json!({"outbox": {"existingRows": "Publish"}}));
        add_child(&stage, "first").await?;
        write_to(&stage, "first").await?;
        let relay = stage.stream().await?;
        stage.delivered().await?.exactly_once()?;

        // The pipeline halts at a gap, so this shows that there is none.
        add_child(&stage, "second").await?;
        stage.postgres.until(&is_published("second")).await?;
        write_to(&stage, "second").await?;
        stage.delivered().await?.exactly_once()?;

        let replay =
            Relay::task(&stage.manifest, &["replay", "--from=1970-01-01T00:00:00Z"]).await?;
        assert!(replay.status.success(), "{replay:?}");
        let records = stage.records().await?;
        assert_eq!(
            records.iter().filter(|it| it.header(RESEND_HEADER) == Some("replay")).count(),
            10
        );
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn the_rows_of_a_child_that_came_and_went_while_no_relay_ran_arrive() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    stage.stream_and_stop().await?;
    add_child(&stage, "brief").await?;
    // As the operator does.
    stage.migrate("ALTER PUBLICATION orders ADD TABLE brief").await?;
    write_to(&stage, "brief").await?;
    stage.migrate("DROP TABLE brief").await?;

    let mut report = stage.flows(&stage.start()?).await?;
    assert_eq!(std::mem::take(&mut report.phantom).len(), 5);
    report.exactly_once()
}
