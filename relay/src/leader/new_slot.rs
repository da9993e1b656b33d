//! Makes a slot, and sees that it is fit for use.
//!
//! PostgreSQL can miss DDL that commits while it makes a slot. It would then leave a new partition's rows out of
//! the stream, with no error. So the table's definition is stored before, and compared after, also by a later try.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason, SlotName, status::Activity};
use outbox_postgres::{
    Lsn, Snapshot, SqlState, Wire,
    catalog::{Sample, Slot, Writer},
    state::NewSlot,
};
use tokio::time::sleep;

use super::Term;
use crate::walsender;

const MAX_PATIENCE: Duration = Duration::from_secs(640);

impl Term<'_> {
    /// Replaces the pipeline's slot, and leaves a transaction open on `wire` that sees what precedes the new one.
    /// Gives `None`, and leaves no slot, if the table was altered meanwhile.
    pub(super) async fn replace_slot(
        &self,
        wire: &mut Wire,
        sample: &Sample,
        patience: &mut Duration,
    ) -> Result<Option<(Lsn, Snapshot)>, Problem> {
        Slot::remove(self.session(), &self.pipeline.slot).await?;
        self.note_new_slot(Some(NewSlot::Begun(sample.definition(self.session()).await?))).await?;
        let made = self.create_slot(wire, None, patience).await?;
        self.settle_new_slot().await?;
        if self.progress().new_slot().is_some() {
            return Ok(Some(made));
        }
        wire.run("COMMIT").await?;
        Ok(None)
    }

    /// Keeps or drops the slot that a recovery has begun to make.
    pub(super) async fn settle_new_slot(&self) -> Result<(), Problem> {
        let (session, slot) = (self.session(), &self.pipeline.slot);
        let Some(NewSlot::Begun(definition)) = self.progress().new_slot().cloned() else {
            return Ok(());
        };
        let made = Slot::read(session, slot).await?.filter(|slot| slot.fits);
        let Some(start) = made.and_then(|slot| slot.confirmed) else {
            return self.note_new_slot(None).await;
        };
        if Sample::read(session, self.pipeline).await?.definition(session).await? == definition {
            return self.note_new_slot(Some(NewSlot::Made(start))).await;
        }
        tracing::info!("the table was altered while the slot was made, so it is made again");
        Slot::remove(session, slot).await?;
        self.note_new_slot(None).await
    }

    async fn note_new_slot(&self, new_slot: Option<NewSlot>) -> Result<(), Problem> {
        self.record(|checkpoints| {
            if let Some(recovery) = &mut checkpoints.progress.recovery {
                recovery.new_slot = new_slot;
            }
        })
        .await
    }

    pub(super) async fn create_slot(
        &self,
        wire: &mut Wire,
        temporary: Option<&SlotName>,
        patience: &mut Duration,
    ) -> Result<(Lsn, Snapshot), Problem> {
        let slot = (temporary.unwrap_or(&self.pipeline.slot), temporary.is_some());
        let made = tokio::select! {
            made = walsender::create_slot(wire, slot, self.session().version(), *patience) => made,
            Err(problem) = self.name_blockers() => return Err(problem),
        };
        match made {
            Err(error) if error.is(&SqlState::LOCK_NOT_AVAILABLE) => {
                // Where long transactions are the rule, a fixed limit would never be enough.
                *patience = (*patience * 2).min(MAX_PATIENCE);
                Err(self.blocker().await?.unwrap_or(error.problem))
            }
            made => Ok(made.map_err(|error| error.during("could not create the slot"))?),
        }
    }

    async fn name_blockers(&self) -> Result<Infallible, Problem> {
        loop {
            sleep(Duration::from_secs(1)).await;
            if let Some(problem) = self.blocker().await? {
                self.post(Activity::stopped(problem));
            }
        }
    }

    async fn blocker(&self) -> Result<Option<Problem>, Problem> {
        let blocked = |writer| {
            Problem::new(Reason::SlotCreationBlocked, format!("the new slot waits for {writer}"))
        };
        Ok(Writer::oldest(self.session()).await?.map(blocked))
    }
}
