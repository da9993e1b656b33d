//! One change to the database.

use outbox_crds::Pipeline;
use outbox_wire::{Result, Session};

use super::first_sight;
use crate::state;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    CreateState(String),
    Claim {
        found_empty: bool,
    },
    CreateTable(String),
    CreatePublication(String),
    Grant(String),
    /// Leaves the stored fingerprint as it is, so the relay still sees the gap.
    RepairPublication(String),
    PublishChild {
        name: String,
        sql: String,
    },
}

impl Step {
    /// What it executes, for `check` to show.
    pub fn sql(&self, pipeline: &Pipeline) -> String {
        match self {
            Self::Claim { .. } => {
                format!("-- Claims the row {} in the table of pipelines.", pipeline.slot)
            }
            Self::CreateState(sql)
            | Self::CreateTable(sql)
            | Self::Grant(sql)
            | Self::CreatePublication(sql)
            | Self::PublishChild { sql, .. }
            | Self::RepairPublication(sql) => sql.clone(),
        }
    }

    pub fn describe(&self, pipeline: &Pipeline) -> String {
        let Pipeline { state_schema, slot, publication, .. } = pipeline;
        match self {
            Self::CreateState(_) => format!("create the state tables in {state_schema}"),
            Self::Claim { .. } => format!("claim the row {slot}"),
            Self::CreateTable(_) => format!("create the table {}", pipeline.outbox()),
            Self::Grant(_) => "grant the relay's role what it lacks".into(),
            Self::CreatePublication(_) => format!("create the publication {publication}"),
            Self::PublishChild { name, .. } => {
                format!("add {name} to the publication {publication}")
            }
            Self::RepairPublication(_) => format!("repair the publication {publication}"),
        }
    }

    pub(super) async fn take(&self, session: &Session, pipeline: &Pipeline) -> Result<()> {
        let work = async {
            if let Self::Claim { found_empty } = self {
                let fingerprint = first_sight::read(session, pipeline).await?;
                return state::claim(session, pipeline, *found_empty, &fingerprint).await;
            }
            session.batch(&self.sql(pipeline)).await?;
            if let Self::CreatePublication(_) = self {
                state::note_publication(session, pipeline).await?;
            }
            Ok(())
        };
        let what = self.describe(pipeline);
        work.await.map_err(|error| error.during(format_args!("could not {what}")))?;
        tracing::info!(pipeline = %pipeline.owner, step = what, "provisioned");
        Ok(())
    }
}
