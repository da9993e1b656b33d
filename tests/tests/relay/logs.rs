//! Whatever goes wrong with an event, and however much is logged, nothing that a person is shown quotes it.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::stage::*;

const MARKER: &str = "confidential";

#[tokio::test]
async fn no_payload_shows_through_a_halt_a_dead_letter_a_retry_and_a_recovery() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    let verbose = |stage: &Stage| {
        Relay::start_with(&stage.manifest, |command| {
            command.env("RUST_LOG", "trace,tokio_postgres::query=trace").env("LOG_FORMAT", "json")
        })
    };
    let event = |headers: &str, padding: u32| {
        format!(
            "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload, headers)
             VALUES ('{}', '{MARKER}', '{MARKER}', to_jsonb('{MARKER}' || repeat('x', {padding})), '{headers}');",
            stage.outbox.aggregate_type
        )
    };
    let (object, text) = (json!({MARKER: MARKER}).to_string(), json!(MARKER).to_string());
    let events = [event(&text, 0), event(&object, 1_100_000), event(&object, 0)].concat();

    let relay = verbose(&stage)?;
    relay.ready().await?;
    stage.migrate(&events).await?;
    let mut shown = vec![relay.stopped_by(Reason::BadEvent).await?];
    relay.terminate().await?;
    let mut log = relay.log();

    stage
        .migrate(
            "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN RAISE WARNING ''%'', NEW; RAISE ''%'', NEW; END';
             CREATE TRIGGER tell BEFORE INSERT ON outbox_operator.dead_letters FOR EACH ROW EXECUTE FUNCTION tell()",
        )
        .await?;
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter"}}));
    let relay = verbose(&stage)?;
    shown.push(relay.stopped_by(Reason::DatabaseError).await?);
    stage.migrate("DROP FUNCTION tell CASCADE").await?;
    relay.measures("events_total", |count| count == 1.0).await?;
    relay.terminate().await?;
    log += &relay.log();

    stage.postgres.until(&slot_is("NOT active")).await?;
    stage.migrate(&events).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = verbose(&stage)?;
    relay.measures("recoveries_total", |count| count == 1.0).await?;
    assert_eq!(stage.dead_letters().await?.len(), 4);

    // The last letter is edited by a clumsy hand.
    let edit = "UPDATE outbox_operator.dead_letters SET columns = columns -> 'aggregate_id'
                WHERE seq = (SELECT max(seq) FROM outbox_operator.dead_letters)";
    stage.migrate(edit).await?;
    let delete = async {
        let told = "SELECT EXISTS (SELECT FROM outbox_operator.tasks WHERE message LIKE '%makes no sense%')";
        stage.postgres.until(told).await?;
        let said: String =
            stage.postgres.value("SELECT message FROM outbox_operator.tasks").await?;
        let delete =
            "DELETE FROM outbox_operator.dead_letters WHERE jsonb_typeof(columns) = 'string'";
        stage.migrate(delete).await.map(|()| said)
    };
    let (retry, said) =
        tokio::try_join!(Relay::task(&stage.manifest, &["retry-dead-letters"]), delete)?;
    assert_names(&retry.stderr, "3 of the dead letters stay parked");
    let reasons = "SELECT string_agg(reason, '') FROM outbox_operator.dead_letters";
    shown.extend([said, retry.stdout, retry.stderr, stage.postgres.value(reasons).await?]);
    shown.extend([relay.get("/status").await?.1, relay.get("/metrics").await?.1]);
    relay.terminate().await?;
    log += &relay.log();

    assert_names(&log, r#""level":"TRACE""#);
    for line in log.lines() {
        assert!(line.parse::<Value>().is_ok_and(|line| line["level"].is_string()), "{line}");
    }
    // As text, and as Rust shows bytes.
    let forms = [MARKER.into(), format!("{:?}", MARKER.as_bytes()).replace(['[', ']'], "")];
    for line in log.lines().chain(shown.iter().map(String::as_str)) {
        assert!(!forms.iter().any(|form: &String| line.contains(form)), "{line:.500}");
    }
    Ok(())
}
