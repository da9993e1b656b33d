//! What explains a row with no record, or a record with no row.

use jiff::Timestamp;
use outbox_crds::Pipeline;
use outbox_model::verify::{BadEvents, Milestone};
use outbox_wire::{Result, Session};
use tokio_postgres::types::Json;

/// Oldest first.
pub async fn milestones(session: &Session, pipeline: &Pipeline) -> Result<Vec<Milestone>> {
    let expression = format!(
        "ARRAY(SELECT milestone || jsonb_build_object('is_from_dump', NOT writer = xmin)
            FROM {}.milestones WHERE slot = $1 ORDER BY seq)",
        pipeline.state_schema
    );
    session.value(&expression, &[&pipeline.slot.as_str()]).await
}

pub async fn add_milestone(
    session: &Session,
    pipeline: &Pipeline,
    milestone: &Milestone,
) -> Result<()> {
    let statement = format!(
        "INSERT INTO {}.milestones (slot, milestone, writer) VALUES ($1, $2, pg_current_xact_id()::xid)",
        pipeline.state_schema
    );
    session.execute(&statement, &[&pipeline.slot.as_str(), &Json(milestone)]).await.map(drop)
}

pub async fn bad_events(session: &Session, pipeline: &Pipeline) -> Result<BadEvents> {
    let statement = format!(
        "SELECT ARRAY(SELECT id FROM {0}.dead_letters WHERE slot = $1) AS parked,
            ARRAY(SELECT event_id FROM {0}.discarded WHERE slot = $1) AS discarded",
        pipeline.state_schema
    );
    session.row(&statement, &[&pipeline.slot.as_str()]).await
}

/// Whether the server has counted a delete in one of these relations. A crash or a failover resets the count.
pub async fn has_deletes(session: &Session, relations: &[u32]) -> Result<bool> {
    let any = "EXISTS (SELECT FROM unnest($1::oid[]) relation WHERE pg_stat_get_tuples_deleted(relation) > 0)";
    session.value(any, &[&relations]).await
}

/// When the oldest open transaction that has written began, among those that the role may see.
pub async fn writing_since(session: &Session) -> Result<Option<Timestamp>> {
    let oldest = "SELECT min(xact_start) FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND datname = current_database()";
    session.value(oldest, &[]).await
}
