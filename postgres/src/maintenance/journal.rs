//! Keeps the journal short, and out of the way of new partitions.

use outbox_crds::{Pipeline, Problem, Reason, TableName};
use outbox_wire::{Result, Session};

use crate::{journal, script, state::Notes};

/// Gives what went wrong. The caller has the table's lock, so no other pass writes the notes meanwhile.
pub(super) async fn maintain(
    session: &Session,
    pipeline: &Pipeline,
    outbox: &TableName,
) -> Result<Option<Problem>> {
    journal::grant_to_owner(session, outbox).await?;
    let notes = Notes::read(session, pipeline).await?;
    match journal::trim(session, pipeline, outbox, notes.trimming).await {
        Ok(trimming) if trimming == notes.trimming => Ok(None),
        Ok(trimming) => Notes { trimming, ..notes }.store(session, pipeline).await.map(|()| None),
        Err(error) => {
            let cause =
                format!("could not delete from the journal of {outbox}: {}", script::why(&error));
            Ok(Some(Problem::new(Reason::RetentionFailed, cause)))
        }
    }
}
