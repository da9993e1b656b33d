//! What one pass of upkeep leaves for the next, whichever process makes that. No guarantee rests on it.

use jiff::Timestamp;
use outbox_crds::{Pipeline, Problem};
use outbox_wire::{Result, Session};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    /// Why the last attempt to make partitions fell short.
    pub attach_trouble: Option<Problem>,
    pub drop_trouble: Option<Problem>,
    pub sweep_trouble: Option<Problem>,
    /// Drops rest until then, after one that took long and came to nothing.
    pub drops_resume: Option<Timestamp>,
    /// Where the sweep that is under way goes on.
    pub cursor: Option<SweepCursor>,
    /// When the last sweep ended.
    pub swept: Option<Timestamp>,
    /// The latest transaction whose expired rows the sweep had to leave.
    pub awaited: Option<u64>,
    pub trimming: Option<Trimming>,
}

/// The last walk through a large journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Trimming {
    /// It deletes every entry below this transaction.
    pub horizon: u64,
    /// Where it goes on, unless it has ended.
    pub block: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SweepCursor {
    pub relation: u32,
    pub block: u64,
}

/// A slot's name has no space.
fn key(pipeline: &Pipeline) -> String {
    match pipeline.table.as_ref().filter(|_| pipeline.is_for_table()) {
        Some(table) => format!("{} notes {table}", pipeline.slot.as_str()),
        None => pipeline.slot.as_str().into(),
    }
}

impl Notes {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let notes = format!("SELECT notes FROM {}.upkeep WHERE slot = $1", pipeline.state_schema);
        let found: Option<Self> = session.value(&notes, &[&key(pipeline)]).await?;
        Ok(found.unwrap_or_default())
    }

    pub async fn store(&self, session: &Session, pipeline: &Pipeline) -> Result<()> {
        let statement = format!(
            "INSERT INTO {}.upkeep (slot, notes) VALUES ($1, $2) ON CONFLICT (slot) DO UPDATE SET notes = $2",
            pipeline.state_schema
        );
        session.execute(&statement, &[&key(pipeline), &Json(self)]).await.map(drop)
    }
}
