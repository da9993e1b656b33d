//! Makes a slot, and sees that it is fit for use.
//!
//! PostgreSQL can miss DDL that commits while it makes a slot. It would then leave a new partition's rows out of
//! the stream, with no error. So the table's definition is stored before, and compared after, also by a later try.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName};
use outbox_model::{CheckpointCandidate, Lsn, NewSlot, Snapshot};
use outbox_wire::SqlState;

use super::Leader;
use crate::ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection};

const FIRST_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOCK_TIMEOUT: Duration = Duration::from_secs(640);

/// A transaction that is kept open for its snapshot.
pub(super) struct HeldSnapshot {
    /// The slot that it has come with, if that was made only for this.
    pub temporary: Option<SlotName>,
}

impl HeldSnapshot {
    pub async fn end(self, connection: &mut impl ReplicationConnection) -> Result<(), Problem> {
        connection.commit().await?;
        if let Some(temporary) = &self.temporary {
            connection.drop_temporary_slot(temporary).await?;
        }
        Ok(())
    }
}

pub(super) struct SlotMaker {
    /// How long a new slot may wait for one transaction.
    lock_timeout: Duration,
}

impl Default for SlotMaker {
    fn default() -> Self {
        Self { lock_timeout: FIRST_LOCK_TIMEOUT }
    }
}

impl SlotMaker {
    /// Replaces the pipeline's slot, and leaves a transaction open on `connection` that sees what precedes the new
    /// one. Gives `None`, and leaves no slot, if the table was altered meanwhile.
    pub async fn replace<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        connection: &mut ConnectionOf<E>,
        candidate: &CheckpointCandidate,
    ) -> Result<Option<(Lsn, Snapshot)>, Problem> {
        leader.store.drop_slot().await?;
        record(leader, Some(NewSlot::Begun(leader.store.table_definition(candidate).await?)))
            .await?;
        let made = self.create(leader, connection, None).await?;
        verify(leader).await?;
        if leader.progress.get().new_slot().is_some() {
            return Ok(Some(made));
        }
        connection.commit().await?;
        Ok(None)
    }

    pub async fn create<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        connection: &mut ConnectionOf<E>,
        temporary: Option<&SlotName>,
    ) -> Result<(Lsn, Snapshot), Problem> {
        let made = tokio::select! {
            biased;
            made = connection.create_slot(temporary, self.lock_timeout) => made,
            Err(problem) = report_blockers(leader) => return Err(problem),
        };
        match made {
            Err(error) if error.is(SqlState::LOCK_NOT_AVAILABLE) => {
                // Where long transactions are the rule, a fixed limit would never be enough.
                self.lock_timeout = (self.lock_timeout * 2).min(MAX_LOCK_TIMEOUT);
                Err(blocker(leader).await?.unwrap_or(error.problem))
            }
            made => Ok(made.map_err(|error| error.during("could not create the slot"))?),
        }
    }
}

/// Keeps or drops the slot that a recovery has begun to make.
pub(super) async fn verify<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    let store = leader.store;
    let Some(NewSlot::Begun(definition)) = leader.progress.get().new_slot().cloned() else {
        return Ok(());
    };
    let made = store.read_slot().await?.filter(|slot| slot.fits);
    let Some(start) = made.and_then(|slot| slot.confirmed) else {
        return record(leader, None).await;
    };
    if store.table_definition(&store.read_candidate(&leader.progress.get().oids()).await?).await?
        == definition
    {
        return record(leader, Some(NewSlot::Made(start))).await;
    }
    tracing::info!("the table was altered while the slot was made, so it is made again");
    store.drop_slot().await?;
    record(leader, None).await
}

async fn record<E: Environment>(
    leader: &Leader<'_, E>,
    new_slot: Option<NewSlot>,
) -> Result<(), Problem> {
    leader.progress.record(|checkpoints| checkpoints.set_new_slot(new_slot)).await
}

async fn report_blockers<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    loop {
        leader.clock.sleep(Duration::from_secs(1)).await;
        if let Some(problem) = blocker(leader).await? {
            leader.set_stopped(problem);
        }
    }
}

async fn blocker<E: Environment>(leader: &Leader<'_, E>) -> Result<Option<Problem>, Problem> {
    let blocked = |writer| {
        Problem::new(Reason::SlotCreationBlocked, format!("the new slot waits for {writer}"))
    };
    Ok(leader.store.oldest_writer().await?.map(blocked))
}
