//! Requests to the relay. One is recorded by name and action, so it runs once however often it is made.

use outbox_crds::{
    Pipeline,
    task::{Action, Phase},
};
use serde::Deserialize;
use tokio_postgres::types::Json;

use crate::{Result, Session};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Task {
    pub id: i64,
    pub action: Action,
    pub phase: Phase,
    pub events: i64,
    /// What came of it, once it has ended.
    pub message: String,
}

impl Task {
    /// Records the task unless it is known, and gives its state.
    pub async fn submit(
        session: &Session,
        pipeline: &Pipeline,
        name: &str,
        action: &Action,
    ) -> Result<Self> {
        let (schema, slot, action) = (&pipeline.state_schema, pipeline.slot.as_str(), Json(action));
        let select =
            format!("SELECT * FROM {schema}.tasks WHERE slot = $1 AND name = $2 AND action = $3");
        if let Some(known) = session.optional(&select, &[&slot, &name, &action]).await? {
            return Ok(known);
        }
        let insert = format!(
            "INSERT INTO {schema}.tasks (slot, name, action) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
        );
        session.execute(&insert, &[&slot, &name, &action]).await?;
        session.row(&select, &[&slot, &name, &action]).await
    }

    /// The tasks that have not ended, oldest first. Those of a newer version are left for it.
    pub async fn open(session: &Session, pipeline: &Pipeline) -> Result<Vec<Self>> {
        let statement = format!(
            "SELECT * FROM {}.tasks WHERE slot = $1 AND phase IN ('Pending', 'Running') ORDER BY id LIMIT 100",
            pipeline.state_schema
        );
        let rows: Vec<serde_json::Value> =
            session.rows(&statement, &[&pipeline.slot.as_str()]).await?;
        Ok(rows.into_iter().flat_map(serde_json::from_value).collect())
    }

    /// Does nothing to a task that has ended.
    pub async fn advance(
        session: &Session,
        pipeline: &Pipeline,
        id: i64,
        (phase, events, message): (Phase, u64, &str),
    ) -> Result<()> {
        let statement = format!(
            "UPDATE {}.tasks SET phase = $2, events = $3, message = $4
             WHERE id = $1 AND phase IN ('Pending', 'Running')",
            pipeline.state_schema
        );
        let (phase, events) = (format!("{phase:?}"), i64::try_from(events).unwrap_or(i64::MAX));
        session.execute(&statement, &[&id, &phase, &events, &message]).await.map(drop)
    }

    /// Like [`Task::advance`], for a task that counts its events as it sends them.
    pub async fn tell(
        session: &Session,
        pipeline: &Pipeline,
        id: i64,
        phase: Phase,
        message: &str,
    ) -> Result<()> {
        let statement = format!(
            "UPDATE {}.tasks SET phase = $2, message = $3 WHERE id = $1 AND phase IN ('Pending', 'Running')",
            pipeline.state_schema
        );
        session.execute(&statement, &[&id, &format!("{phase:?}"), &message]).await.map(drop)
    }
}
