//! `record.schema` with a real Apicurio. Confluent's own deserializers read the records.

mod formats;
mod logins;
mod properties;
mod versions;

use anyhow::{Context, Result};
use outbox_tests::*;
use serde_json::{Value, json};

use crate::stage::*;

/// A record with these fields, and an `n`. The subject's name keeps its id apart from those of other tests.
fn order(subject: &str, more: &[Value]) -> String {
    let fields = [&[json!({"name": "n", "type": "long"})], more].concat();
    json!({"type": "record", "name": "Order", "doc": subject, "fields": fields}).to_string()
}

fn note() -> Value {
    json!({"name": "note", "type": "string", "default": "none"})
}

fn schema_id(record: &Record) -> Option<u32> {
    outbox_schemas::schema_id(record.value.as_deref()?)
}

impl Stage {
    /// A pipeline with the default subject, which is not registered yet.
    async fn encoding() -> Result<(Self, &'static Registry)> {
        let (mut stage, registry) =
            tokio::try_join!(Self::new(NEWEST_POSTGRES, Table::Created), Registry::shared())?;
        stage.spec(json!({"record": {"schema": {}}}));
        stage.reach_registry("http", registry.address());
        Ok((stage, registry))
    }

    fn reach_registry(&mut self, scheme: &str, address: std::net::SocketAddr) {
        let url = format!("{scheme}://{address}{}", Registry::PATH);
        self.spec(json!({"kafka": {"schemaRegistry": {"url": {"value": url}}}}));
    }

    fn subject(&self) -> String {
        format!("{}-value", self.outbox.topic())
    }

    /// Registers an [`order`] under the default subject, and gives its id.
    async fn register(&self, more: &[Value]) -> Result<u32> {
        let subject = self.subject();
        Registry::shared().await?.register(&subject, ("AVRO", &order(&subject, more)), &[]).await
    }

    /// Commits one event, and gives its id. All have one key.
    async fn emit(&self, payload: Value) -> Result<String> {
        self.outbox.insert_payload(&self.postgres.client().await?, "key", &payload).await
    }

    /// Waits for the topic's record with this number, from 1.
    async fn nth_record(&self, number: usize) -> Result<Record> {
        let records = self.kafka.wait_for(&self.outbox.topic(), number).await?;
        records.into_iter().nth(number - 1).context("there is no such record")
    }
}
