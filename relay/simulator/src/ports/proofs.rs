//! The port that keeps the proofs of a detached pipeline. A commit's position stands for its place in the journal.

use outbox_crds::TableName;
use outbox_engine::ports::ProofStore;
use outbox_model::{DeliveredRows, Mark};
use outbox_wire::Result;

use super::store::Session;
use crate::application::Event;

/// Rows are numbered as they are inserted, so one whose transaction stays open has a low mark when it commits.
pub fn mark(row: &Event) -> Mark {
    let hash = (row.id as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let hash = (hash ^ hash >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 4;
    Mark((row.id as u128) << Mark::HASH_BITS | u128::from(hash))
}

impl ProofStore for Session {
    async fn journal_position(&self, _: &TableName) -> Result<i64> {
        self.connection
            .call(|postgres| {
                let visible = postgres.events.iter().filter(|row| postgres.sees(row));
                visible.filter_map(Event::commit).max().map_or(0, |last| last.0.cast_signed())
            })
            .await
    }

    async fn store_proof(&self, table: &TableName, proof: &DeliveredRows) -> Result<()> {
        self.connection
            .call(|postgres| {
                postgres.update(|state| drop(state.proofs.insert(table.clone(), proof.clone())))
            })
            .await
    }

    async fn read_proof(&self, table: &TableName) -> Result<Option<DeliveredRows>> {
        self.connection.call(|postgres| postgres.state().proofs.get(table).cloned()).await
    }

    async fn remove_proofs(&self) -> Result<()> {
        self.connection.call(|postgres| postgres.update(|state| state.proofs.clear())).await
    }

    async fn forget_positions(&self) -> Result<()> {
        self.connection
            .call(|postgres| {
                postgres.update(|state| {
                    state.tasks.iter_mut().for_each(|task| (task.progress, task.events) = (None, 0))
                })
            })
            .await
    }
}
