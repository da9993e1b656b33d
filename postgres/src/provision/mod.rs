//! Observe, plan, apply: the state tables, the pipeline's row, the outbox table and the publication.
//! The slot is the relay's to make.

mod first_sight;
mod grants;
mod ownership;
mod plan;
mod restore;
mod step;
mod table;
#[cfg(test)]
pub(crate) mod tests;

use outbox_crds::Pipeline;
use outbox_model::{ListedTable, PipelineState, Publication, Slot, Table};
use outbox_wire::{Result, Session};

use crate::{
    catalog::{self, Server},
    journal::{FormerJournal, Journal},
    slot,
    state::{self, Presence},
};

pub(crate) use plan::{Plan, too_many_tables};

/// The key of an advisory lock. Retention shares it, so no pipeline joins a table while rows are removed.
pub(crate) const LOCK: &str = "1869968482, 1870160641";

#[derive(Clone, Debug, Default)]
pub(crate) struct Inventory {
    pub server: Server,
    pub state: Presence,
    pub verify_tables: state::verify::Presence,
    pub row: Option<PipelineState>,
    pub restorer: Option<restore::Restorer>,
    pub table: Option<Table>,
    /// The tables that match `outbox.tables`, unless this is for one of them.
    pub listed: Vec<ListedTable>,
    /// Looked at only while there is no row to remember it.
    pub table_has_rows: bool,
    /// With no table of the pipeline's name: what the one that it was streaming is called now.
    pub moved_to: Option<String>,
    pub journal: Journal,
    pub former_journal: Option<FormerJournal>,
    /// With no journal: a publication through which others would get a new one.
    pub journal_published_by: Option<String>,
    pub publication: Option<Publication>,
    pub slot: Option<Slot>,
    pub missing_grants: Vec<grants::MissingGrant>,
}

impl Inventory {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        // Whoever makes a slot or publication has written the row before, so the row is read after them.
        let slot = slot::read(session, &pipeline.slot).await?;
        let publication = catalog::read_publication(session, pipeline).await?;
        let state = Presence::read(session, pipeline).await?;
        let row = match state {
            Presence::Usable if pipeline.is_for_table() => {
                state::read_summary(session, pipeline).await?
            }
            Presence::Usable => state::read(session, pipeline).await?,
            _ => None,
        };
        let verify_tables = match state {
            Presence::Usable if !pipeline.is_for_table() => {
                state::verify::Presence::read(session, pipeline).await?
            }
            _ => Default::default(),
        };
        let restorer = match pipeline.is_for_table() {
            true => None,
            false => restore::Restorer::find(session, row.as_ref(), publication.is_some()).await?,
        };
        let (table, journal, listed) = match &pipeline.table {
            Some(name) => (
                catalog::read_table(session, name).await?,
                Journal::read(session, name).await?,
                Vec::new(),
            ),
            None => (None, Journal::Absent, catalog::list_tables(session, pipeline).await?),
        };
        let table_has_rows = match (&pipeline.table, &table, &row) {
            (Some(name), Some(Table { readable: true, unlogged: None, .. }), None)
                if !pipeline.is_for_table() =>
            {
                crate::scan::has_rows(session, name).await?
            }
            _ => false,
        };
        let server = Server::read(session, pipeline).await?;
        let moved_to = match (&table, &row) {
            (None, Some(row)) if pipeline.table.is_some() => {
                catalog::present_table_name(session, &row.progress).await?
            }
            _ => None,
        };
        let former_journal = match table.as_ref().filter(|_| journal != Journal::Recording) {
            Some(table) => FormerJournal::find(session, &table.name).await?,
            None => None,
        };
        let journal_published_by = match (journal, &pipeline.table) {
            (Journal::Absent, Some(name))
                if pipeline.spec.outbox.create || former_journal.is_some() =>
            {
                Journal::would_be_published_by(session, pipeline, name).await?
            }
            _ => None,
        };
        let is_about_to_exist = table.is_none() && journal == Journal::Absent;
        let missing_grants =
            grants::MissingGrant::all(session, pipeline, journal.exists() || is_about_to_exist)
                .await?;
        Ok(Self {
            server,
            state,
            verify_tables,
            row,
            restorer,
            table,
            listed,
            table_has_rows,
            moved_to,
            journal,
            former_journal,
            journal_published_by,
            publication,
            slot,
            missing_grants,
        })
    }

    /// Whether the pipeline has its row, and may change the database.
    pub fn is_claimed(&self, pipeline: &Pipeline) -> bool {
        self.row.as_ref().is_some_and(|row| row.belongs_to(&pipeline.owner))
            && self.restorer.is_none()
            && !self.has_let_go(pipeline)
    }

    /// Whether `spec.detached` is set, and nothing is left to deliver or give up.
    pub fn has_let_go(&self, pipeline: &Pipeline) -> bool {
        pipeline.spec.detached
            && self.state != Presence::Forbidden
            && PipelineState::has_let_go(self.row.as_ref(), self.slot.is_some())
    }

    /// Whether the table has a journal that records. Of a list, whether all that are streamed have.
    pub fn has_journal(&self, pipeline: &Pipeline) -> bool {
        match self.row.as_ref().map_or(&[][..], |row| row.progress.tables()) {
            _ if pipeline.table.is_some() => self.journal == Journal::Recording,
            [] => pipeline.spec.outbox.create,
            tables => tables.iter().all(|table| table.has_journal()),
        }
    }
}

/// Takes each step in a transaction of its own, planned afresh under a lock that all provisioners of the
/// database share. So a crash between two steps, or a second replica, does no harm.
pub(crate) async fn apply(session: &Session, pipeline: &Pipeline, steps: usize) -> Result<()> {
    for _ in 0..steps {
        let step = async {
            session.batch(&format!("SELECT pg_advisory_xact_lock({LOCK})")).await?;
            let seen = Inventory::read(session, pipeline).await?;
            match Plan::new(pipeline, &seen).steps.first() {
                Some(step) => step.take(session, pipeline).await,
                None => Ok(()),
            }
        };
        session.transaction(step).await?;
    }
    Ok(())
}
