//! Requests to the relay. One is recorded by name and action, so it runs once however often it is made.

use outbox_crds::{
    Pipeline,
    task::{Action, Phase},
};
use outbox_model::{ReplayProgress, Task};
use outbox_wire::{Result, Session};
use tokio_postgres::types::Json;

use super::text::storable;

/// Records the task unless it is known, and gives its state.
pub async fn submit(
    session: &Session,
    pipeline: &Pipeline,
    name: &str,
    action: &Action,
) -> Result<Task> {
    let (schema, slot, action) = (&pipeline.state_schema, pipeline.slot.as_str(), Json(action));
    let select =
        format!("SELECT * FROM {schema}.tasks WHERE slot = $1 AND name = $2 AND action = $3");
    if let Some(known) = session.optional(&select, &[&slot, &name, &action]).await? {
        return Ok(known);
    }
    if let Action::Cancel(other) = action.0 {
        cancel(session, pipeline, (name, action.0), &other.task).await?;
    } else {
        let insert = format!(
            "INSERT INTO {schema}.tasks (slot, name, action) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
        );
        session.execute(&insert, &[&slot, &name, &action]).await?;
    }
    session.row(&select, &[&slot, &name, &action]).await
}

/// Done as it is recorded, so that it needs no relay, and none can begin the replay first.
async fn cancel(
    session: &Session,
    pipeline: &Pipeline,
    (name, action): (&str, &Action),
    replay: &str,
) -> Result<()> {
    let statement = format!(
        "WITH stopped AS (UPDATE {0}.tasks SET phase = 'Failed', message = CASE WHEN action ? 'verify' THEN 'The verification was cancelled.'
                ELSE 'The replay was cancelled.'
                    || CASE phase WHEN 'Running' THEN ' Kafka may have up to 1,000 events more than its count.' ELSE '' END END
            WHERE slot = $1 AND name = $4 AND action ?| '{{replay,verify}}' AND phase IN ('Pending', 'Running') RETURNING action)
         INSERT INTO {0}.tasks (slot, name, action, phase, message)
         SELECT $1, $2, $3, CASE WHEN count(*) > 0 THEN 'Succeeded' ELSE 'Failed' END,
            format(CASE WHEN bool_or(action ? 'verify') THEN 'The verification %s is cancelled.'
                WHEN count(*) > 0 THEN 'The replay %s is cancelled.'
                ELSE 'No replay named %s is pending or running.' END, to_json($4::text))
         FROM stopped ON CONFLICT DO NOTHING",
        pipeline.state_schema
    );
    let slot = pipeline.slot.as_str();
    session.execute(&statement, &[&slot, &name, &Json(action), &replay]).await.map(drop)
}

/// Stores the progress of a replay. One that was cancelled meanwhile stays so, with a true count.
pub async fn store_replay(
    session: &Session,
    pipeline: &Pipeline,
    id: i64,
    events: u64,
    progress: &ReplayProgress,
    message: &str,
) -> Result<()> {
    let statement = format!(
        "UPDATE {}.tasks SET events = $2, tally = $3, message = CASE phase WHEN 'Running' THEN $4 ELSE message END
         WHERE id = $1",
        pipeline.state_schema
    );
    let events = i64::try_from(events).unwrap_or(i64::MAX);
    let message = storable(session, message).await?;
    session.execute(&statement, &[&id, &events, &Json(progress), &message]).await.map(drop)
}

/// The tasks that have not ended, oldest first. Those of a newer version are left for it.
/// Replays and verifications come last: they may take long, and many would hide the task that mends it.
pub async fn open(session: &Session, pipeline: &Pipeline) -> Result<Vec<Task>> {
    let statement = format!(
        "SELECT * FROM {}.tasks WHERE slot = $1 AND phase IN ('Pending', 'Running')
         ORDER BY action ?| '{{replay,verify}}', id LIMIT 100",
        pipeline.state_schema
    );
    let rows: Vec<serde_json::Value> = session.rows(&statement, &[&pipeline.slot.as_str()]).await?;
    Ok(rows.into_iter().flat_map(serde_json::from_value).collect())
}

/// A task that asks for the event called `name` to be parked. It counts after its end too, since the event can come again.
pub async fn asking_to_park(
    session: &Session,
    pipeline: &Pipeline,
    name: &str,
) -> Result<Option<i64>> {
    let newest = format!(
        "SELECT max(id) FROM {}.tasks WHERE slot = $1 AND action #>> '{{parkEvent,id}}' = $2 AND phase <> 'Failed'",
        pipeline.state_schema
    );
    session.value(&newest, &[&pipeline.slot.as_str(), &name]).await
}

/// Does nothing to a task that has ended. With no `events`, the count stays as it is.
pub async fn update(
    session: &Session,
    pipeline: &Pipeline,
    id: i64,
    phase: Phase,
    events: Option<u64>,
    message: &str,
) -> Result<()> {
    let statement = format!(
        "UPDATE {}.tasks SET phase = $2, events = coalesce($3, events), message = $4
         WHERE id = $1 AND phase IN ('Pending', 'Running')",
        pipeline.state_schema
    );
    let (phase, events) =
        (format!("{phase:?}"), events.map(|count| i64::try_from(count).unwrap_or(i64::MAX)));
    let message = storable(session, message).await?;
    session.execute(&statement, &[&id, &phase, &events, &message]).await.map(drop)
}
