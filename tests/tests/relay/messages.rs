//! Events that are logical messages, alone or beside a table.

use anyhow::{Context, Result};
use outbox_crds::{RESEND_HEADER, Reason};
use outbox_postgres::{
    catalog,
    teardown::{self, Undelivered},
};
use outbox_tests::*;
use serde_json::{Value, json};

use crate::{records::headers, roles::as_operator, stage::*};

const PREFIX: &str = "shop's é";

fn emit_as(transactional: bool, prefix: &str, content: &str) -> String {
    format!("SELECT pg_logical_emit_message({transactional}, $p${prefix}$p$, {content});")
}

fn quoted(content: Value) -> String {
    format!("$c${content}$c$")
}

fn event(id: &str) -> String {
    quoted(json!({"id": id, "aggregate_id": "key", "payload": {"n": 1}}))
}

fn emit(id: &str) -> String {
    emit_as(true, PREFIX, &event(id))
}

/// All its events have one key. Were it not for the prefix, it would recover at a gap.
async fn stage(version: u32, table: Option<&str>) -> Result<Stage> {
    let mut stage = Stage::new(version, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({
        "outbox": {"table": table, "create": false, "messagePrefix": PREFIX, "existingRows": "Publish"},
        "record": {"topic": stage.outbox.topic()},
    }));
    stage
        .migrate("CREATE TABLE events (id text, aggregate_id text DEFAULT 'key', payload json)")
        .await?;
    Ok(stage)
}

/// Waits for the last of `expected`, and compares the order of first deliveries.
async fn arrive(stage: &Stage, expected: &str) -> Result<()> {
    let ids = eventually("the last event arrives", DEADLINE, || async {
        let mut ids = Vec::new();
        for record in stage.records().await? {
            let id = record.header("id").unwrap_or_default().to_owned();
            ids.extend((!ids.contains(&id)).then_some(id));
        }
        anyhow::ensure!(ids.iter().any(|id| expected.rsplit(' ').next() == Some(id)), "{ids:?}");
        Ok(ids)
    });
    assert_eq!(ids.await?.join(" "), expected);
    Ok(())
}

async fn undelivered(stage: &Stage) -> Result<Undelivered> {
    let (session, pipeline) = as_operator(&stage.manifest).await?;
    Ok(teardown::undelivered(&session, &pipeline, catalog::flushed(&session).await?).await?)
}

#[tokio::test]
async fn with_no_table_only_committed_messages_of_the_prefix_count_and_a_gap_halts() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = stage(version, None).await?;
        let check = Relay::check(&stage.manifest).await?;
        assert!(check.status.success(), "{check:?}");
        assert_names(&check.stdout, r#"CREATE PUBLICATION "orders" WITH"#);
        let relay = stage.stream().await?;

        let others = [
            emit_as(false, PREFIX, &event("untransactional")),
            emit_as(true, &format!("{PREFIX}x"), &event("longer")),
            emit_as(true, "shop", "repeat('x', 9000000)"),
            "SELECT pg_logical_emit_message(true, repeat('x', 9000000), '');".into(),
            "INSERT INTO events VALUES ('row');".into(),
        ]
        .concat();
        let whole = json!({"id": 1, "aggregate_id": "key", "event_type": "Paid", "payload": "text", "headers": {"a": "b"}});
        let (first, undone) = (emit_as(true, PREFIX, &quoted(whole)), emit("undone"));
        let sql = format!(
            "BEGIN; {undone} ROLLBACK; BEGIN; {first} {others} SAVEPOINT s; {undone} ROLLBACK TO s; {} COMMIT",
            emit("2")
        );
        stage.postgres.execute(&sql).await?;
        arrive(&stage, "1 2").await?;
        let records = stage.records().await?;
        assert_eq!(headers(&records[0]), ["a=b", "eventType=Paid", "id=1"]);
        assert_eq!([records[0].value_text(), records[1].value_text()], [Some("text"), Some(r#"{"n":1}"#)]);
        relay.logged("not transactional").await?;

        // Neither is a gap, and the slot follows WAL that holds no event.
        stage.migrate("ALTER PUBLICATION orders SET (publish = ''); INSERT INTO events VALUES ('row')").await?;
        let end = stage.postgres.wal_position().await?;
        stage.postgres.until(&slot_is(&format!("confirmed_flush_lsn >= '{end}'"))).await?;

        stage.stop(relay).await?;
        stage.migrate(&others).await?;
        assert_eq!(undelivered(&stage).await?, Undelivered::None);
        stage.migrate(&emit("lost")).await?;
        assert!(matches!(undelivered(&stage).await?, Undelivered::OnlyInSlot(why) if why.contains("messagePrefix")));

        stage.postgres.drop_slot(SLOT).await?;
        let relay = stage.start()?;
        let gap = relay.halted().await?;
        assert!(!relay.stopped_by(Reason::GapHalted).await?.contains("recover --gap"));
        stage.task("accept-gap", &gap).await?;
        relay.ready().await?;
        stage.migrate(&emit("3")).await?;
        arrive(&stage, "1 2 3").await?;

        stage.stop(relay).await?;
        stage.spec(json!({"outbox": {"messagePrefix": "another"}}));
        assert_names(&stage.start()?.stopped_by(Reason::GapHalted).await?, "was changed or removed");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn beside_a_table_they_keep_their_order_and_outlive_a_failed_first_read() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES, Some("events")).await?;
    let row = |id: &str| format!("INSERT INTO events VALUES ({id});");
    stage.migrate(&row("NULL")).await?;
    let relay = stage.start()?;
    relay.stopped_by(Reason::BadEvent).await?;
    assert!(matches!(undelivered(&stage).await?, Undelivered::OnlyInSlot(_)));
    stage.migrate(&format!("{} UPDATE events SET id = 1", emit("2"))).await?;
    relay.ready().await?;
    stage.migrate(&[row("3"), emit("4"), row("5"), emit("6")].concat()).await?;
    arrive(&stage, "1 2 3 4 5 6").await?;

    // A recover task finds the row in the table, and the message in the slot.
    stage.stop(relay).await?;
    stage
        .migrate(&format!("ALTER PUBLICATION orders DROP TABLE events; {} {}", row("7"), emit("8")))
        .await?;
    stage.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}}));
    let relay = stage.start()?;
    let gap = relay.halted().await?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "messagePrefix");
    stage.task("recover", &gap).await?;
    arrive(&stage, "1 2 3 4 5 6 7 8").await?;

    // No recover task throws away a message that the slot can still give.
    stage.stop(relay).await?;
    stage.migrate(&emit("9")).await?;
    stage.migrate("DROP PUBLICATION orders").await?;
    let relay = stage.start()?;
    let gap = relay.halted().await?;
    assert_names(
        &stage.task("recover", &gap).await.unwrap_err().to_string(),
        "would drop the slot",
    );
    stage.task("accept-gap", &gap).await?;
    arrive(&stage, "1 2 3 4 5 6 7 8 9").await
}

#[tokio::test]
async fn a_bad_message_halts_or_is_parked_and_retried_and_a_huge_one_halts() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES, None).await?;
    let relay = stage.stream().await?;
    let misspelt =
        emit_as(true, PREFIX, &quoted(json!({"id": "odd", "aggregate_id": "key", "body": 1})));
    let binary = emit_as(true, PREFIX, r"'\xff00'::bytea");
    stage.migrate(&[emit("1"), misspelt, binary, emit("2")].concat()).await?;
    assert_names(&relay.stopped_by(Reason::BadEvent).await?, r#"id "odd""#);
    arrive(&stage, "1").await?;

    stage.stop(relay).await?;
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}}));
    let relay = stage.start()?;
    arrive(&stage, "1 2").await?;
    let parked =
        r"SELECT count(*) = 2 AND bool_or(message = '\xff00') FROM outbox_operator.dead_letters";
    assert!(stage.postgres.value::<bool>(parked).await?);

    stage.migrate(&emit_as(true, PREFIX, "repeat('x', 9000000)")).await?;
    let halt = relay.stopped_by(Reason::BadEvent).await?;
    let (_, remedy) = halt.trim_end_matches('.').split_once("run ").context("it gives no SQL")?;
    stage.stop(relay).await?;
    stage.spec(json!({"record": {"valueColumn": "body"}}));
    let after = quoted(json!({"id": 3, "aggregate_id": "key", "body": 1}));
    stage.migrate(&emit_as(true, PREFIX, &after)).await?;
    stage.migrate(remedy).await?;
    let relay = stage.start()?;
    stage.task("accept-gap", &relay.halted().await?).await?;
    arrive(&stage, "1 2 3").await?;

    let retried = Relay::task(&stage.manifest, &["retry-dead-letters", "--id", "odd"]).await?;
    assert!(retried.status.success(), "{retried:?}");
    arrive(&stage, "1 2 3 odd").await?;
    assert_eq!(
        stage.records().await?.pop().unwrap_or_default().header(RESEND_HEADER),
        Some("retry")
    );
    Ok(())
}

#[tokio::test]
async fn a_first_slot_that_is_lost_behind_the_existing_rows_halts() -> Result<()> {
    let mut stage = stage(NEWEST_POSTGRES, Some("events")).await?;
    let topic = stage.outbox.topic();
    stage.spec(json!({"record": {"topic": format!("{topic}$(suffix)")}}));
    stage
        .migrate(
            "ALTER TABLE events ADD suffix text; INSERT INTO events VALUES ('1', 'key', '1', '?')",
        )
        .await?;
    let relay = stage.start()?;
    relay.stopped_by(Reason::BadEvent).await?;
    stage.migrate(&emit("lost")).await?;
    stage.stop(relay).await?;
    stage.postgres.drop_slot(SLOT).await?;

    stage.spec(json!({"record": {"topic": topic}}));
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "the slot is gone");
    stage.task("recover", &relay.halted().await?).await?;
    relay.ready().await?;
    stage.migrate(&emit("2")).await?;
    arrive(&stage, "1 2").await
}
