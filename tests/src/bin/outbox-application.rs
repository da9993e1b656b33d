//! An application on `outbox-client`, whose logic is two SQL functions that a test defines.
//! `client/typescript/test/application.ts` is its twin, and `Application` runs either.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
use outbox_client::{Consumer, Event, HandlerError, Outbox, Record};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio_postgres::{NoTls, Transaction};
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

#[derive(Deserialize)]
#[serde(tag = "role", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Role {
    Writer { uri: String, schema: String, table: String, aggregate_type: String },
    Consumer { uri: String, topic: String, kafka: BTreeMap<String, String>, retention_ms: u64 },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(tracing_subscriber::fmt::layer().with_ansi(false))
        .with(tracing_opentelemetry::layer())
        .init();
    match serde_json::from_str(&std::env::var("APPLICATION").context("APPLICATION")?)? {
        Role::Writer { uri, schema, table, aggregate_type } => {
            write(&uri, &Outbox::new(&schema, &table), &aggregate_type).await
        }
        Role::Consumer { uri, topic, kafka, retention_ms } => {
            let mut terminate = signal(SignalKind::terminate())?;
            let shutdown = async {
                terminate.recv().await;
            };
            let consumer = Consumer::new(kafka.into_iter().collect(), uri.parse()?, NoTls)
                .retention(Duration::from_millis(retention_ms));
            Ok(consumer.run(&[&topic], handle, shutdown).await?)
        }
    }
}

async fn write(uri: &str, outbox: &Outbox, aggregate_type: &str) -> Result<()> {
    let (mut client, connection) = tokio_postgres::connect(uri, NoTls).await?;
    tokio::spawn(connection);
    loop {
        let transaction = client.transaction().await?;
        let change = transaction.query_one("SELECT * FROM change()", &[]).await?;
        let key: &str = change.try_get("key")?;
        let event = Event::new(aggregate_type, key, "Changed", change.try_get("payload")?);
        let span = span_in(TraceId::from_hex(change.try_get("trace")?)?)?;
        outbox.write(&transaction, event.header("tenant", "acme")).instrument(span).await?;
        // Most kills are to find an event written and not committed.
        tokio::time::sleep(Duration::from_millis(10)).await;
        if change.try_get("keep")? {
            transaction.commit().await?;
        } else {
            transaction.rollback().await?;
        }
    }
}

fn span_in(trace: TraceId) -> Result<Span> {
    let state = "vendor=1".parse()?;
    let caller = SpanContext::new(trace, SpanId::from(1), TraceFlags::SAMPLED, true, state);
    let span = tracing::info_span!("request");
    span.set_parent(opentelemetry::Context::new().with_remote_span_context(caller))?;
    Ok(span)
}

async fn handle(transaction: &mut Transaction<'_>, record: &Record) -> Result<(), HandlerError> {
    let value = str::from_utf8(record.value().unwrap_or_default())?;
    let trace = Span::current().context().span().span_context().trace_id().to_string();
    let call = "SELECT handle($1, $2, $3)";
    match (transaction.execute(call, &[&record.id(), &value, &trace]).await, value) {
        (Err(_), "swallow") => Ok(()),
        (Err(_), "roll back") => Ok(transaction.batch_execute("ROLLBACK").await?),
        (outcome, _) => Ok(outcome.map(drop)?),
    }
}
