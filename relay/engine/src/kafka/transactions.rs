//! What `ExactlyOnce` adds: a record counts as acknowledged only once its Kafka transaction has committed.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use outbox_model::SourceOffset;

use super::in_flight::Watermarks;

/// Nothing is sent during a commit, so a transaction stays open this long for each of its records. One that
/// follows the source commits at once, and one that drains a backlog lasts for [`LONGEST`].
const PER_RECORD: Duration = Duration::from_micros(100);
const LONGEST: Duration = Duration::from_millis(500);

/// Kafka aborts a transaction that is open for longer. So long can a dead relay hold up consumers, unless
/// another takes over.
pub const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);

struct Open {
    since: Instant,
    records: u32,
    topics: BTreeSet<String>,
    /// It takes no more records.
    sealed: bool,
}

/// What goes into a transaction beside its records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub source_offset: Option<SourceOffset>,
    /// The source offset is filed under each of these: at least one, and all that the transaction wrote.
    pub topics: BTreeSet<String>,
    /// False if it only commits the last source offset again.
    pub has_records: bool,
}

#[derive(Default)]
pub struct Transactions {
    open: Option<Open>,
    /// The watermarks at the last commit, while a transaction is open.
    committed: Watermarks,
    /// The last event that is known to have been committed.
    pub source_offset: Option<SourceOffset>,
    /// The last event that was sent.
    sent: Option<SourceOffset>,
}

impl Transactions {
    /// Opens a transaction unless one is open, and adds `topic` to it. `watermarks` are those of the records in flight.
    pub fn open(&mut self, topic: &str, watermarks: Watermarks, now: Instant) {
        if self.open.is_none() {
            (self.committed, self.sent) = (watermarks, self.source_offset);
        }
        let open = self.open.get_or_insert_with(|| Open {
            since: now,
            records: 0,
            topics: BTreeSet::new(),
            sealed: false,
        });
        if !open.topics.contains(topic) {
            open.topics.insert(topic.into());
        }
    }

    /// A row that is re-read has no `source_offset`.
    pub fn add(&mut self, source_offset: Option<SourceOffset>) {
        if let Some(open) = &mut self.open {
            open.records = open.records.saturating_add(1);
            self.sent = source_offset.or(self.sent);
        }
    }

    /// No record may be in the open transaction.
    pub fn set_source_offset(&mut self, source_offset: Option<SourceOffset>) {
        (self.source_offset, self.sent) = (source_offset, source_offset);
    }

    /// The watermarks that count, if they are not those of the records in flight.
    pub fn watermarks(&self) -> Option<Watermarks> {
        self.open.as_ref().map(|_| self.committed)
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.open.as_ref().is_some_and(|open| now - open.since > TRANSACTION_TIMEOUT)
    }

    pub fn flush(&mut self) {
        self.open.iter_mut().for_each(|open| open.sealed = true);
    }

    pub fn is_sealed(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.sealed)
    }

    pub fn seals_at(&self) -> Option<Instant> {
        let open = self.open.as_ref().filter(|open| !open.sealed)?;
        Some(open.since + PER_RECORD.saturating_mul(open.records).min(LONGEST))
    }

    /// Seals the transaction if it is due, and gives what a sealed one is to commit.
    pub fn seal(&mut self, now: Instant) -> Option<Commit> {
        let is_due = self.seals_at().is_none_or(|at| at <= now);
        let open = self.open.as_mut().filter(|_| is_due)?;
        open.sealed = true;
        Some(Commit {
            source_offset: self.sent,
            topics: open.topics.clone(),
            has_records: open.records > 0,
        })
    }

    /// Gives the number of records.
    pub fn commit(&mut self) -> u64 {
        let Some(open) = self.open.take() else { return 0 };
        self.source_offset = self.sent;
        open.records.into()
    }

    /// Gives the watermarks to go back to.
    pub fn abort(&mut self) -> Option<Watermarks> {
        self.open.take().map(|_| self.committed)
    }
}
