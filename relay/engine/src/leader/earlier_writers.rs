//! Waits for the transactions that were writing to a table when it came back into the publication.
//!
//! A WAL sender that meets one of them may take the table for unpublished from then on. So a task that goes on with
//! the old slot begins only after them, and its stream connects anew at that position.

use outbox_crds::{Problem, task::Phase};
use outbox_model::{Fingerprint, ObservedState, Task};

use super::Leader;
use crate::ports::{Catalog, Environment, TaskStore};

/// The catalog, and those of its writers that were still open at the last look.
#[derive(Default)]
pub(super) struct EarlierWriters(Option<(Fingerprint, Vec<u32>)>);

impl EarlierWriters {
    /// Whether all had ended before `observed` was read.
    pub async fn have_ended<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        task: &Task,
        observed: &ObservedState,
    ) -> Result<bool, Problem> {
        let (progress, now) = (leader.progress.get(), &observed.candidate.fingerprint);
        let is_changed = |stored: &Fingerprint| {
            stored.publication != now.publication
                || now.pairs(stored).any(|[now, then]| now.change_since(then).is_some())
        };
        let known = self.0.take().filter(|(then, _)| then == now).map(|(_, writers)| writers);
        if observed.resume_lsn(&progress).is_none()
            || !progress.fingerprint.as_ref().is_some_and(is_changed)
            || known == Some(Vec::new())
        {
            return Ok(true);
        }
        let open = leader
            .store
            .open_writers(&Vec::from_iter(now.tables.iter().flat_map(|table| table.family())))
            .await?;
        let writers =
            Vec::from_iter(now.tables.iter().flat_map(|table| open.of(table, known.as_deref())));
        if let Some(oldest) = writers.iter().min().filter(|_| known.as_ref() != Some(&writers)) {
            let message = format!("Waiting for the open transaction {oldest} to end.");
            leader.store.update_task(task.id, Phase::Pending, None, &message).await?;
        }
        self.0 = Some((now.clone(), writers));
        Ok(false)
    }
}
