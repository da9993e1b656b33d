//! Whether the row, slot and publication are this pipeline's to use. It is settled before anything is touched.

use outbox_crds::{Pipeline, Problem, Reason};

use super::Inventory;

/// Whether the row has yet to be claimed.
pub(super) fn settle(pipeline: &Pipeline, seen: &Inventory) -> Result<bool, Problem> {
    let Pipeline { owner, slot, publication, .. } = pipeline;
    let adopt = pipeline.spec.postgres.adopt;
    let conflict = |cause| Err(Problem::new(Reason::OwnershipConflict, cause));
    let row = seen.row.as_ref();

    if let Some(row) = row.filter(|row| !row.belongs_to(owner)) {
        let other = format!("{}/{}", row.owner_namespace, row.owner_name);
        if !row.has_name_of(owner) && !adopt {
            return conflict(format!("the slot {slot} belongs to the pipeline {other}"));
        }
        if !row.released && !row.is_stale() {
            let cause = format!("another pipeline named {other} is using the slot {slot}");
            return Err(Problem::new(Reason::AwaitingTakeover, cause));
        }
    }
    if let Some(found) = &seen.slot {
        found.require_fit(slot)?;
        if !adopt && !row.is_some_and(|row| row.owns_slot()) {
            return conflict(format!("the slot {slot} exists, and this pipeline did not make it"));
        }
        if !row.is_some_and(|row| row.owns_slot()) {
            found.require_adoptable(slot)?;
        }
    }
    let known = row.is_some_and(|row| row.publication == publication.as_str());
    if seen.publication.is_some() && !known && !adopt {
        return conflict(format!(
            "the publication {publication} exists, and this pipeline did not make it"
        ));
    }
    Ok(!(known && row.is_some_and(|row| row.belongs_to(owner))))
}
