//! What deleting a pipeline does in its database. The table and the row stay, so it can be applied again.

use outbox_crds::{Pipeline, spec::DeletionPolicy};

use crate::{
    Lsn, Result, Session,
    catalog::{Sample, Slot},
    state::{self, Lease, Row},
};

/// What dropping the slot would cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    /// Nothing: all is delivered, or the pipeline has no slot that holds anything.
    None,
    /// The slot may hold events, which the pipeline would find in the table if it were applied again.
    Rereadable,
    /// The slot may hold events that no re-read is sure to find, for this reason.
    OnlyInSlot(&'static str),
}

/// Whether events committed before `until` may still be waiting. See [`crate::catalog::flushed`].
pub async fn backlog(session: &Session, pipeline: &Pipeline, until: Lsn) -> Result<Backlog> {
    let row = Row::read(session, pipeline).await?.filter(|row| row.belongs_to(&pipeline.owner));
    let slot = Slot::read(session, &pipeline.slot).await?.filter(|slot| slot.invalidated.is_none());
    let Some((Row { progress, .. }, _)) = row.zip(slot) else { return Ok(Backlog::None) };
    if !progress.started || (progress.delivered >= Some(until) && progress.gap.is_none()) {
        return Ok(Backlog::None);
    }
    let now = Sample::read(session, pipeline).await?.fingerprint;
    Ok(progress.doubt(pipeline, &now).map_or(Backlog::Rereadable, Backlog::OnlyInSlot))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The row was never this pipeline's, or another has taken it over. Nothing was touched.
    NotOurs,
    Removed,
    /// Under `Retain`. A slot that is left goes on keeping WAL.
    Retained {
        slot_left: bool,
    },
}

/// Releases the row, ends the relay's connections, and drops what the deletion policy says.
/// It can be repeated after any failure.
pub async fn release(session: &Session, pipeline: &Pipeline) -> Result<Outcome> {
    let is_ours = |row: &Row| row.was_claimed_by(&pipeline.owner);
    if !Row::read(session, pipeline).await?.is_some_and(|row| is_ours(&row)) {
        return Ok(Outcome::NotOurs);
    }
    state::release(session, pipeline).await?;
    let Some(row) = Row::read(session, pipeline).await?.filter(is_ours) else {
        return Ok(Outcome::NotOurs);
    };
    Lease::evict(session, pipeline).await?;
    let has_slot =
        row.owns_slot() && Slot::read(session, &pipeline.slot).await?.is_some_and(|slot| slot.fits);
    if pipeline.spec.deletion_policy == DeletionPolicy::Retain {
        return Ok(Outcome::Retained { slot_left: has_slot });
    }
    if has_slot {
        Slot::remove(session, &pipeline.slot).await?;
    }
    let shared = format!(
        "EXISTS (SELECT FROM {}.pipelines WHERE publication = $1 AND NOT released)",
        pipeline.state_schema
    );
    if row.made(pipeline)
        && !session.value::<bool>(&shared, &[&pipeline.publication.as_str()]).await?
    {
        let owner = session.as_owner().await?;
        let owner = owner.as_ref().unwrap_or(session);
        owner.batch(&format!("DROP PUBLICATION IF EXISTS {}", pipeline.publication)).await?;
    }
    Ok(Outcome::Removed)
}
