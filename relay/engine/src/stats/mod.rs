//! What the metrics are made of. It lasts as long as the process, and is updated once for each batch.

mod backlog;
mod database_clock;
mod deliveries;
mod written;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use self::{
    backlog::Backlog,
    database_clock::DatabaseClock,
    deliveries::Deliveries,
    written::{OffsetRun, Written},
};

#[derive(Default)]
pub struct Stats {
    pub clock: DatabaseClock,
    pub backlog: Backlog,
    pub deliveries: Deliveries,
    pub written: Written,
    pub recoveries: u64,
    pub dead_letters: u64,
}

#[derive(Clone, Default)]
pub struct SharedStats(Arc<Mutex<Stats>>);

impl SharedStats {
    pub fn lock(&self) -> MutexGuard<'_, Stats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
