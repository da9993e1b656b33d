//! A sampled event gets a span under the application's, and no collector can hold up an event.

use std::time::SystemTime;

use anyhow::Result;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";
const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// Commits `count` events with this `traceparent`, and gives the id of one.
async fn write(stage: &Stage, traceparent: &str, count: u32) -> Result<String> {
    let insert = format!(
        r#"WITH events AS (
            INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload, headers, traceparent)
            SELECT '{}', 'confidential', 'Created', '"confidential"', '{{"tracestate": "a=1"}}', '{traceparent}'
            FROM generate_series(1, {count}) RETURNING id)
        SELECT id::text FROM events LIMIT 1"#,
        stage.outbox.aggregate_type
    );
    stage.postgres.value(&insert).await
}

#[tokio::test]
async fn a_sampled_event_gets_a_span_from_its_commit_and_every_traceparent_passes_as_it_is()
-> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}}));
    let (authority, files) = (Authority::new("collector")?, Scratch::new("roots")?);
    let roots = files.write("ca.crt", &authority.certificate()?)?;
    let mut collector = Collector::start().await?;
    let port = collector.secure(&authority.server(&[&host().to_string()])?).await?;
    let sampled = format!("00-{TRACE}-{PARENT}-01");
    let parents = [format!("00-{TRACE}-{PARENT}-00"), " No Parent-01".into(), sampled.clone()];

    // A setting that cannot work costs the spans and nothing else.
    let relay = Relay::start_with(&stage.manifest, |command| {
        command.env(ENDPOINT, format!("https://user:s3cret@{}", port.address()))
    })?;
    relay.ready().await?;
    write(&stage, &sampled, 1).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;
    assert_names(&relay.log(), format!("no spans are exported: {ENDPOINT} must be"));
    assert!(!relay.log().contains("s3cret"));
    stage.stop(relay).await?;

    let (before, mut id) = (nanos(), String::new());
    for parent in &parents {
        id = write(&stage, parent, 1).await?;
    }
    let committed = nanos();
    let relay = Relay::start_with(&stage.manifest, |command| {
        command
            .env(ENDPOINT, format!("https://{}", port.address()))
            .env("SSL_CERT_FILE", &roots)
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-token=a%20b")
            .env("OTEL_RESOURCE_ATTRIBUTES", "team=shop")
    })?;
    relay.measures("events_total", |count| count == 3.0).await?;
    relay.terminate().await?;

    let records = stage.records().await?;
    let passed = Vec::from_iter(records.iter().filter_map(|record| record.header("traceparent")));
    assert_eq!(passed[0], sampled);
    assert_eq!(passed[1..], parents);
    let [received] = &collector.received()[..] else { panic!("{:?}", collector.received()) };
    let span = &received.span;
    assert_eq!([&span.trace_id, &span.parent_span_id].map(hex::encode), [TRACE, PARENT]);
    assert_eq!(span.name, format!("send {}", stage.outbox.topic()));
    assert_eq!(span.trace_state, "a=1");
    let (start, end) = (u128::from(span.start_time_unix_nano), u128::from(span.end_time_unix_nano));
    // A late reading of the database's clock moves the start a little towards the end.
    assert!(before - 2_000_000 < start && start < committed.midpoint(end), "{span:?}");
    assert!(committed < end && end < nanos());
    for (key, value) in [
        ("messaging.system", "kafka"),
        ("messaging.message.id", &id),
        ("messaging.destination.partition.id", &records[3].partition.to_string()),
        ("messaging.message.body.size", "14"),
        ("service.name", "outbox-relay"),
        ("outbox.pipeline.name", "orders"),
        ("team", "shop"),
    ] {
        assert_eq!(received.attribute(key).as_deref(), Some(value), "{key}");
    }
    assert_eq!(received.headers["x-token"], "a b");
    assert!(!format!("{received:?}").contains("confidential"));
    Ok(())
}

#[tokio::test]
async fn a_collector_that_never_answers_costs_spans_and_no_events() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let collector = Collector::start().await?;
    let proxy = Proxy::start(collector.address())?;
    proxy.freeze();
    let relay = Relay::start_with(&stage.manifest, |command| {
        command
            .env(ENDPOINT, format!("http://{}", proxy.address()))
            .env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
    })?;
    relay.ready().await?;
    write(&stage, &format!("00-{TRACE}-{PARENT}-01"), 6000).await?;
    relay.measures("events_total", |count| count == 6000.0).await?;

    proxy.heal();
    relay.logged("spans were dropped").await?;
    let kept = collector.wait_for(4096).await?.len();
    assert!(kept <= 4096 + 512, "{kept} spans were kept");
    Ok(())
}

fn nanos() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()
}
