//! Writing an event.

use serde_json::{Map, Value};
use tokio_postgres::Transaction;
use tokio_postgres::types::Type;

use crate::trace;

/// Something that happened to an aggregate, such as an order.
#[derive(Clone, Debug)]
pub struct Event {
    aggregate_type: String,
    aggregate_id: String,
    event_type: String,
    payload: Value,
    headers: Map<String, Value>,
}

impl Event {
    /// By default its record goes to the topic `events.AGGREGATE_TYPE`, with `aggregate_id` as the
    /// key, `event_type` as the header `eventType`, and `payload` as the value.
    pub fn new(
        aggregate_type: impl Into<String>,
        aggregate_id: impl Into<String>,
        event_type: impl Into<String>,
        payload: Value,
    ) -> Self {
        Self {
            aggregate_type: aggregate_type.into(),
            aggregate_id: aggregate_id.into(),
            event_type: event_type.into(),
            payload,
            headers: Map::new(),
        }
    }

    /// Adds a header to its record.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), Value::String(value.into()));
        self
    }
}

/// An outbox table with the columns that `outbox.create` gives it. The default is
/// `public.outbox_events`.
///
/// ```no_run
/// use outbox_client::{Event, Outbox};
/// use serde_json::json;
///
/// # async fn example(client: &mut tokio_postgres::Client) -> Result<(), tokio_postgres::Error> {
/// let transaction = client.transaction().await?;
/// transaction.execute("UPDATE orders SET paid = true WHERE id = 42", &[]).await?;
/// let event = Event::new("order", "42", "OrderPaid", json!({"total": 30}));
/// Outbox::default().write(&transaction, event).await?;
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Outbox {
    insert: String,
}

impl Default for Outbox {
    fn default() -> Self {
        Self::new("public", "outbox_events")
    }
}

impl Outbox {
    /// Give both names as the catalog holds them, with no quotes.
    pub fn new(schema: &str, table: &str) -> Self {
        let [schema, table] = [schema, table].map(|name| name.replace('"', "\"\""));
        // RETURNING would need the right to read the table.
        let insert = format!(
            r#"WITH event AS (SELECT gen_random_uuid() AS id), written AS (
                INSERT INTO "{schema}"."{table}"
                    (id, aggregate_type, aggregate_id, event_type, payload, headers, traceparent)
                SELECT id, $1, $2, $3, $4, $5, $6 FROM event)
            SELECT id::text FROM event"#
        );
        Self { insert }
    }

    /// Inserts `event` with the current trace context, and returns its id. The event is published
    /// if, and only if, `transaction` commits.
    pub async fn write(
        &self,
        transaction: &Transaction<'_>,
        mut event: Event,
    ) -> Result<String, tokio_postgres::Error> {
        let (parent, state) = trace::current().unzip();
        if let Some(state) = state.filter(|state| !state.is_empty()) {
            event.headers.insert("tracestate".into(), state.into());
        }
        let headers = (!event.headers.is_empty()).then_some(Value::Object(event.headers));
        let row = transaction
            .query_typed_one(
                &self.insert,
                &[
                    (&event.aggregate_type, Type::TEXT),
                    (&event.aggregate_id, Type::TEXT),
                    (&event.event_type, Type::TEXT),
                    (&event.payload, Type::JSONB),
                    (&headers, Type::JSONB),
                    (&parent, Type::TEXT),
                ],
            )
            .await?;
        row.try_get(0)
    }
}
