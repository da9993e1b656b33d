//! A database that is not in UTF-8. A byte that stands for no character harms only the event that needs it.

use anyhow::Result;
use outbox_crds::{RESEND_HEADER, Reason};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Is in neither UTF-8 nor WIN1252.
const GARBLED: &str = r"E'a\x81'";

/// The table's names are not ASCII either. `note` is in no record, and orders a scan.
async fn database_in(encoding: &str) -> Result<Stage> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let uri = stage.postgres.superuser_uri();
    let client = connect(&format!("{}/postgres", uri.trim_end_matches("/app"))).await?;
    client.batch_execute("DROP DATABASE app WITH (FORCE)").await?;
    let create = format!("CREATE DATABASE app OWNER app TEMPLATE template0 ENCODING '{encoding}'");
    client.batch_execute(&create).await?;
    let table = r#"CREATE TABLE "boîte" (id text PRIMARY KEY, created_at timestamptz DEFAULT now(),
        "clé" text, payload text, note text)"#;
    stage.migrate(table).await?;
    stage.recover_gaps();
    stage.spec(json!({
        "postgres": {"publication": "boîte"},
        "outbox": {"table": r#""boîte""#, "create": false, "orderColumn": "note"},
        "record": {"topic": stage.outbox.topic(), "key": "$(clé)"},
    }));
    Ok(stage)
}

impl Stage {
    async fn insert_into_box(&self, rows: &str) -> Result<()> {
        self.migrate(&format!(r#"INSERT INTO "boîte" (id, "clé", payload, note) VALUES {rows}"#))
            .await
    }

    /// Waits for `count` records, and gives each as "id key value resend", sorted.
    async fn summaries(&self, count: usize) -> Result<Vec<String>> {
        let summary = |record: &Record| {
            let (id, resend) = (record.header("id"), record.header(RESEND_HEADER));
            let parts = [id, record.key_text(), record.value_text(), resend];
            Vec::from_iter(parts.into_iter().flatten()).join(" ")
        };
        let records = self.kafka.wait_for(&self.outbox.topic(), count).await?;
        let mut summaries = Vec::from_iter(records.iter().map(summary));
        summaries.sort();
        summaries.dedup();
        Ok(summaries)
    }
}

async fn only_a_used_byte_makes_a_bad_event(encoding: &str) -> Result<()> {
    let mut stage = database_in(encoding).await?;
    let relay = stage.stream().await?;
    stage.insert_into_box(&format!("('1', 'é', '5 €', {GARBLED})")).await?;
    assert_eq!(stage.summaries(1).await?, ["1 é 5 €"]);
    stage.insert_into_box(&format!("('2', 'é', {GARBLED}, {GARBLED})")).await?;
    let message = relay.stopped_by(Reason::BadEvent).await?;
    assert_names(&message, r#"id "2" has a byte in "payload""#);
    stage.stop(relay).await?;

    // A recovery meets the same, and a key and an id that are garbled.
    stage
        .insert_into_box(&format!("('3', 'é', '6 €', {GARBLED}), ({GARBLED}, {GARBLED}, '', '')"))
        .await?;
    stage.postgres.drop_slot(SLOT).await?;
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}}));
    let _relay = stage.stream().await?;
    assert_eq!(stage.dead_letters().await?.len(), 2);
    let replay = ["replay", "--from=1970-01-01T00:00:00Z", "--key=é"];
    Relay::task(&stage.manifest, &replay).await?;

    // A retry sends no substitute for the byte.
    assert_names(&stage.retry(&[]).await?.stderr, "2 of the dead letters stay parked");
    let mend = r#"UPDATE outbox_operator.dead_letters SET columns = columns || '{"payload": "à"}'
        WHERE columns -> 'payload' = '{"hex": "6181"}'"#;
    stage.migrate(mend).await?;
    assert_names(&stage.retry(&["2"]).await?.stdout, "1 event sent");
    let mut sent = stage.summaries(5).await?;
    sent.retain(|summary| summary != "1 é 5 € recovery");
    assert_eq!(
        sent,
        ["1 é 5 €", "1 é 5 € replay", "2 é à retry", "3 é 6 € recovery", "3 é 6 € replay"]
    );

    // One that is parked by reference is read from the table.
    stage.insert_into_box(&format!("('4', 'é', repeat('x', 9000000), {GARBLED})")).await?;
    stage.postgres.until("SELECT count(reference) = 1 FROM outbox_operator.dead_letters").await?;
    stage.migrate(r#"UPDATE "boîte" SET payload = '7 €' WHERE id = '4'"#).await?;
    assert_names(&stage.retry(&["4"]).await?.stdout, "1 event sent");
    assert!(stage.summaries(6).await?.contains(&"4 é 7 € retry".into()));
    Ok(())
}

#[tokio::test]
async fn a_byte_that_is_no_utf8_in_sql_ascii() -> Result<()> {
    only_a_used_byte_makes_a_bad_event("SQL_ASCII").await
}

#[tokio::test]
async fn a_byte_that_win1252_leaves_undefined() -> Result<()> {
    only_a_used_byte_makes_a_bad_event("WIN1252").await
}

#[tokio::test]
async fn latin1_is_converted_and_can_park_an_event_whose_id_it_cannot_hold() -> Result<()> {
    let mut stage = database_in("LATIN1").await?;
    stage.spec(
        json!({"outbox": {"messagePrefix": "outbox"}, "delivery": {"onBadEvent": "DeadLetter"}}),
    );
    let _relay = stage.stream().await?;
    let emit = "SELECT pg_logical_emit_message(true, 'outbox', $1::bytea)::text";
    stage.postgres.client().await?.execute(emit, &[&r#"{"id": "注文"}"#.as_bytes()]).await?;
    stage.insert_into_box("('1', 'é', 'ÿ', '')").await?;
    assert_eq!(stage.summaries(1).await?, ["1 é ÿ"]);
    assert_eq!(stage.dead_letters().await?, ["??"]);
    Ok(())
}
