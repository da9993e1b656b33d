//! A slot is given up only once it is proven unreadable. Here it holds a message, which nothing else does.

use std::{fs, path::PathBuf};

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

struct HiddenSegment(PathBuf);

impl HiddenSegment {
    fn put_back(self) -> Result<()> {
        Ok(fs::rename(self.0.with_extension("hidden"), &self.0)?)
    }
}

async fn hide_the_wal_of_a_message(version: u32) -> Result<(Stage, HiddenSegment)> {
    let mut stage = Stage::new(version, Table::Created).await?;
    stage.spec(json!({"outbox": {"messagePrefix": "outbox"}}));
    stage.stop(stage.stream().await?).await?;
    let event = json!({"id": "message", "aggregate_type": stage.outbox.aggregate_type, "aggregate_id": "key", "payload": 1});
    stage.migrate(&format!("SELECT pg_logical_emit_message(true, 'outbox', '{event}')")).await?;
    let name: String = stage.postgres.value("SELECT pg_walfile_name(pg_current_wal_lsn())").await?;
    stage.postgres.write_wal("app", 2).await?;
    let segment = stage.postgres.data().join("pg_wal").join(name);
    fs::rename(&segment, segment.with_extension("hidden"))?;
    Ok((stage, HiddenSegment(segment)))
}

async fn the_message_arrives(stage: &Stage, relay: &Relay) -> Result<()> {
    assert_eq!(stage.flows(relay).await?.phantom, ["message"]);
    Ok(())
}

#[tokio::test]
async fn wal_that_is_unreadable_for_a_moment_opens_no_gap() -> Result<()> {
    on_each_postgres(async |version| {
        let (stage, segment) = hide_the_wal_of_a_message(version).await?;
        let relay = stage.start()?;
        assert_names(&relay.stopped_by(Reason::DatabaseError).await?, "58P01");
        segment.put_back()?;

        the_message_arrives(&stage, &relay).await?;
        assert!(!relay.log().contains("the slot may lack events"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_halted_pipeline_tries_the_slot_again_and_goes_on_unaided() -> Result<()> {
    let (stage, segment) = hide_the_wal_of_a_message(NEWEST_POSTGRES).await?;
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "cannot be read");
    segment.put_back()?;

    the_message_arrives(&stage, &relay).await
}

/// The gap is as format 1 stored it, and its task waits when a relay starts.
#[tokio::test]
async fn no_task_drops_a_slot_that_can_be_read_again() -> Result<()> {
    let scenario = async |action: &str| {
        let (stage, segment) = hide_the_wal_of_a_message(NEWEST_POSTGRES).await?;
        segment.put_back()?;
        let gap = json!({"id": "g", "cause": "the slot cannot be read (PostgreSQL said: no (SQLSTATE 58P01))"});
        let store = format!(
            "UPDATE outbox_operator.pipelines SET format_version = 1, gap = '{gap}', writer = pg_current_xact_id()::xid"
        );
        stage.migrate(&store).await?;
        let start = async {
            stage.postgres.until("SELECT EXISTS (SELECT FROM outbox_operator.tasks)").await?;
            stage.start()
        };
        let ((), relay) = tokio::try_join!(stage.task(action, "g"), start)?;

        relay.logged("the slot can be read again").await?;
        the_message_arrives(&stage, &relay).await
    };
    tokio::try_join!(scenario("recover"), scenario("accept-gap")).map(drop)
}
