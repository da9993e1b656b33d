//! Keeps out of a database that is being restored, or is about to be. Whatever we made would be in the dump's way.

use outbox_crds::{Past, Pipeline, Problem, Reason};
use outbox_model::PipelineState;
use outbox_wire::{Result, Session};
use serde::Deserialize;

use super::Inventory;

/// A session that seems to be restoring a dump.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Restorer {
    pid: i32,
    program: String,
}

impl Restorer {
    /// `psql` is taken for one only between the pipeline's row and its publication, which comes late in a dump.
    pub async fn find(
        session: &Session,
        row: Option<&PipelineState>,
        has_publication: bool,
    ) -> Result<Option<Self>> {
        if row.is_some_and(|row| !row.progress.is_void()) {
            return Ok(None);
        }
        let statement = "SELECT pid, application_name AS program FROM pg_stat_activity WHERE datname = current_database()
            AND (application_name = 'pg_restore' OR (application_name = 'psql' AND $1)) ORDER BY pid LIMIT 1";
        session.optional(statement, &[&(row.is_some() && !has_publication)]).await
    }
}

pub(super) fn require_none(
    pipeline: &Pipeline,
    seen: &Inventory,
) -> std::result::Result<(), Problem> {
    if let Some(Restorer { pid, program }) = &seen.restorer {
        let cause =
            format!("{program} is connected as pid {pid}, and may be restoring the database");
        return Err(Problem::new(Reason::RestoreRunning, cause));
    }
    if seen.row.is_none() && pipeline.past == Past::HadState {
        let Pipeline { slot, state_schema, .. } = pipeline;
        let cause = format!(
            "the pipeline has delivered events, and its row {slot} is not in {state_schema}.pipelines, so nothing is made in this database"
        );
        return Err(Problem::new(Reason::StateVanished, cause));
    }
    Ok(())
}
