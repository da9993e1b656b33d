//! What the scenarios of partitions and retention share: rows and partitions of other days.

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::{Value, json};
use tokio::{sync::oneshot, task::JoinHandle};

use crate::stage::*;

/// The date in UTC, this many days from today.
pub fn day(offset: i64) -> String {
    (Timestamp::now() + SignedDuration::from_hours(24 * offset)).strftime("%F").to_string()
}

/// The name of that day's partition of `outbox_events`.
pub fn partition(offset: i64) -> String {
    format!("outbox_events_{}", day(offset).replace('-', ""))
}

pub fn bounds(from: i64, to: i64) -> String {
    format!("FOR VALUES FROM ('{} 00:00+00') TO ('{} 00:00+00')", day(from), day(to))
}

/// An application's own partitioned table, with no key, no `tx` column and no partition yet.
pub fn own_table(name: &str, time_type: &str) -> String {
    format!(
        "CREATE TABLE {name} (id uuid NOT NULL, created_at {time_type} NOT NULL DEFAULT now(),
            aggregate_type text, aggregate_id text, event_type text, payload jsonb) PARTITION BY RANGE (created_at);"
    )
}

/// Inserts `count` events for each of `days`, at noon.
pub fn insert(outbox: &Outbox, days: impl IntoIterator<Item = i64>, count: u32) -> String {
    let times: Vec<_> =
        days.into_iter().map(|offset| format!("'{} 12:00+00'", day(offset))).collect();
    format!(
        "INSERT INTO {} (id, created_at, aggregate_type, aggregate_id, event_type, payload)
         SELECT gen_random_uuid(), time, '{}', 'key', 'Created', '{{}}'
         FROM unnest(ARRAY[{}]::timestamptz[]) time, generate_series(1, {count});",
        outbox.table,
        outbox.aggregate_type,
        times.join(", ")
    )
}

/// Waits until `PartitionsReady` has this reason, and a message that holds `part`. Returns the message.
pub async fn says(relay: &Relay, reason: Reason, part: &str) -> Result<String> {
    let what = format!("PartitionsReady has the reason {reason} and says {part:?}");
    let found = relay.until(&what, |status| {
        let condition =
            status.conditions.iter().find(|it| it.kind == ConditionType::PartitionsReady)?;
        (condition.reason == reason && condition.message.contains(part))
            .then(|| condition.message.clone())
    });
    found.await
}

impl Stage {
    /// A stage with no table yet, and a pipeline that does not make one.
    pub async fn bare(version: u32, outbox: Value) -> Result<Self> {
        let mut stage = Self::new(version, Table::Created).await?;
        stage.spec(json!({"outbox": {"create": false}}));
        stage.spec(json!({"outbox": outbox}));
        Ok(stage)
    }

    /// The manifest of another pipeline in the same database.
    pub fn sibling(&self, name: &str, spec: Value) -> Manifest {
        let names = json!({"postgres": {"slot": name, "publication": name}});
        self.manifest.clone().patch(json!({"metadata": {"name": name}})).spec(names).spec(spec)
    }

    pub async fn add_partitions(&self, days: impl IntoIterator<Item = i64>) -> Result<()> {
        let create = |offset| {
            let (name, bounds) = (partition(offset), bounds(offset, offset + 1));
            format!("CREATE TABLE {name} PARTITION OF outbox_events {bounds};")
        };
        self.migrate(&days.into_iter().map(create).collect::<String>()).await
    }

    pub async fn write_on(&self, days: impl IntoIterator<Item = i64>, count: u32) -> Result<()> {
        self.migrate(&insert(&self.outbox, days, count)).await
    }

    pub async fn has(&self, table: &str) -> Result<bool> {
        self.postgres.value(&format!("SELECT to_regclass('{table}') IS NOT NULL")).await
    }

    pub async fn loses(&self, table: &str) -> Result<()> {
        self.postgres.until(&format!("SELECT to_regclass('{table}') IS NULL")).await
    }

    pub async fn rows(&self, table: &str) -> Result<i64> {
        self.postgres.value(&format!("SELECT count(*) FROM {table}")).await
    }

    /// The report once a new event has followed the others, less the `removed` ones that only Kafka has.
    pub async fn delivered_and_removed(&self, removed: usize) -> Result<Report> {
        self.write(1).await?;
        let mut report = self.delivered().await?;
        assert_eq!(self.records().await?.len(), report.committed + removed, "{report:?}");
        assert_eq!(std::mem::take(&mut report.phantom).len(), removed, "{report:?}");
        Ok(report)
    }
}

/// Runs an insert over and over and rolls it back. It fails if the insert does, or waits long for a lock.
pub struct Probe(oneshot::Sender<()>, JoinHandle<Result<()>>);

impl Probe {
    pub async fn start(stage: &Stage, insert: &str) -> Result<Self> {
        let client = stage.postgres.client().await?;
        // Well above the promised 100 ms, for a busy machine, and well below a session's own timeouts.
        client.batch_execute("SET lock_timeout = '700ms'").await?;
        let attempt = format!("BEGIN; {insert} ROLLBACK");
        client.batch_execute(&attempt).await?;
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                client.batch_execute(&attempt).await.context("an insert failed")?;
            }
            Ok(())
        });
        Ok(Self(stop, task))
    }

    pub async fn finish(self) -> Result<()> {
        drop(self.0);
        self.1.await?
    }
}
