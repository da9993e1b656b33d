//! The topics that a pipeline has written to.

use jiff::Timestamp;
use outbox_crds::Pipeline;
use outbox_model::verify::{Loss, Marks, WrittenTopic};
use outbox_wire::{Result, Session};
use tokio_postgres::types::Json;

pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Vec<WrittenTopic>> {
    let statement = format!(
        "SELECT topic, marks, loss, topic IN (SELECT topic FROM {0}.topics WHERE slot <> $1) AS is_shared
         FROM {0}.topics WHERE slot = $1",
        pipeline.state_schema
    );
    session.rows(&statement, &[&pipeline.slot.as_str()]).await
}

/// With no `loss`, the stored one stays.
pub async fn store(
    session: &Session,
    pipeline: &Pipeline,
    topic: &str,
    marks: &Marks,
    loss: Option<&Loss>,
) -> Result<()> {
    let statement = format!(
        "INSERT INTO {}.topics AS old (slot, topic, marks, loss) VALUES ($1, $2, $3, $4)
         ON CONFLICT (slot, topic) DO UPDATE SET marks = excluded.marks, loss = coalesce(excluded.loss, old.loss)",
        pipeline.state_schema
    );
    let slot = pipeline.slot.as_str();
    session.execute(&statement, &[&slot, &topic, &Json(marks), &loss.map(Json)]).await.map(drop)
}

/// Forgets the losses that were noticed before `to`, of the topics that were first written to after `from`.
pub async fn forget_losses(
    session: &Session,
    pipeline: &Pipeline,
    from: Timestamp,
    to: Timestamp,
) -> Result<()> {
    let statement = format!(
        "UPDATE {}.topics SET loss = NULL WHERE slot = $1 AND extract(epoch FROM first_written_at) > $2::bigint
            AND (loss ->> 'noticed_at')::timestamptz <= $3::text::timestamptz",
        pipeline.state_schema
    );
    let to = to.max(Timestamp::UNIX_EPOCH).to_string();
    session.execute(&statement, &[&pipeline.slot.as_str(), &from.as_second(), &to]).await.map(drop)
}
