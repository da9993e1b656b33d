//! A pipeline's row in the state schema.

use crate::{Lease, Progress, Report, Rows};
use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Owner, Pipeline, Problem, Reason, status::Fork};
use serde::Deserialize;
use std::time::Duration;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct PipelineState {
    /// Tells it from any other row that has had its slot's name, in any database.
    pub id: String,
    pub owner_namespace: String,
    pub owner_name: String,
    pub owner_uid: String,
    /// Its pipeline was deleted.
    pub released: bool,
    pub publication: String,
    /// The publication that we made, and so may narrow and drop.
    pub made_publication: Option<String>,
    /// The table was absent or empty when first seen.
    pub found_empty: bool,
    pub epoch: i64,
    pub holder: Option<String>,
    /// Changes with every heartbeat.
    pub heartbeat_at: String,
    pub silent_seconds: f64,
    /// Some session has the lease's lock.
    pub held: bool,
    pub report: Option<Report>,
    pub fork: Option<Fork>,
    /// Counted up to 10,000.
    pub dead_letters: i64,
    /// [`Progress::was_detached`], also where the fingerprint was not read.
    #[serde(default)]
    pub was_detached: bool,
    #[serde(flatten)]
    pub progress: Progress,
}

impl PipelineState {
    pub fn has_name_of(&self, owner: &Owner) -> bool {
        (&self.owner_namespace, &self.owner_name) == (&owner.namespace, &owner.name)
    }

    pub fn was_claimed_by(&self, owner: &Owner) -> bool {
        self.has_name_of(owner) && self.owner_uid == owner.uid
    }

    pub fn belongs_to(&self, owner: &Owner) -> bool {
        self.was_claimed_by(owner) && !self.released
    }

    pub fn is_stale(&self) -> bool {
        self.silent_seconds > Lease::STALE.as_secs_f64()
    }

    /// When it was read, by the database's clock.
    pub fn read_at(&self) -> Option<Timestamp> {
        let silence = SignedDuration::try_from_secs_f64(self.silent_seconds).ok()?;
        self.heartbeat_at.parse::<Timestamp>().ok()?.checked_add(silence).ok()
    }

    /// The holder's report, unless the holder is gone or has fallen silent.
    pub fn fresh_report(&self) -> Option<&Report> {
        let fresh = self.silent_seconds < (Lease::STALE + Duration::from_secs(5)).as_secs_f64();
        self.report.as_ref().filter(|_| self.held && self.holder.is_some() && fresh)
    }

    /// Whether the publication is one that the pipeline made.
    pub fn made_publication_of(&self, pipeline: &Pipeline) -> bool {
        self.made_publication.as_deref() == Some(pipeline.publication.as_str())
    }

    /// Whether a slot of the pipeline's name is one that it made or adopted.
    pub fn owns_slot(&self) -> bool {
        self.progress.started || self.progress.recovery.is_some()
    }

    /// Whether it has been detached, and no relay has begun to attach it.
    pub fn is_detached(&self) -> bool {
        self.was_detached && self.progress.recovery.is_none()
    }

    /// Whether a pipeline with this `row`, or with none, has nothing left in the database to deliver or give up.
    pub fn has_let_go(row: Option<&Self>, has_slot: bool) -> bool {
        row.is_none_or(|row| !row.owns_slot() || ((row.is_detached() || row.released) && !has_slot))
    }

    /// Which rows precede the first slot.
    pub fn existing_rows(&self, pipeline: &Pipeline) -> Result<Rows, Problem> {
        use outbox_crds::spec::ExistingRows::{Publish, Skip};
        let first = self.progress.tables().first().map(|table| &table.name);
        let Some(table) = pipeline.table.as_ref().or(first) else { return Ok(Rows::None) };
        match pipeline.spec.outbox.existing_rows {
            Some(Skip) => Ok(Rows::None),
            Some(Publish) => Ok(Rows::All),
            None if self.found_empty && first.is_some_and(|first| first != table) => {
                let cause = format!(
                    "outbox.table became {table} before the pipeline had a slot, and that may hold rows"
                );
                Err(Problem::new(Reason::ExistingRows, cause))
            }
            None if self.found_empty => Ok(Rows::All),
            None => Err(crate::waiting::existing_rows_problem(table)),
        }
    }
}
