//! When a wait for Kafka has become a stall: for an acknowledgement, a commit, the answer to a request, or a record
//! that is held back for any reason.

use std::time::{Duration, Instant};

/// When records wait and none is acknowledged for this long, the source is let go of.
const STALL: Duration = Duration::from_secs(5);
/// The same for one record, however many of other partitions are acknowledged.
const STALL_OF_ONE: Duration = Duration::from_secs(15);
/// The same for a record that is held back, and for a request. Either may take several round trips, such as to
/// create a topic or to fence a producer.
pub const STALL_OF_REQUEST: Duration = Duration::from_secs(15);
/// What is added to the first two where a quota or a slow link may be the cause.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Deadlines {
    /// Since when an acknowledgement has been due.
    due_since: Option<Instant>,
    /// Since when the oldest outstanding record has been the oldest.
    oldest_since: Option<Instant>,
    /// Since when the source has waited to send, with no record acknowledged meanwhile.
    held_since: Option<Instant>,
    /// Since when a request other than a commit has been unanswered.
    asked_since: Option<Instant>,
}

impl Deadlines {
    /// Notes that a stream or scan is waiting to begin. Every timer that is running starts again.
    pub fn restart(&mut self, now: Instant) {
        self.held_since = Some(now);
        for since in [&mut self.due_since, &mut self.oldest_since, &mut self.asked_since] {
            *since = since.and(Some(now));
        }
    }

    /// Notes that the source waits for Kafka.
    pub fn hold(&mut self, now: Instant) {
        self.held_since.get_or_insert(now);
    }

    pub fn release(&mut self) {
        self.held_since = None;
    }

    /// Notes a request that must be answered before more is sent: a lookup, or the opening of a producer.
    pub fn asked(&mut self, now: Instant) {
        self.asked_since.get_or_insert(now);
    }

    pub fn answered(&mut self) {
        self.asked_since = None;
    }

    pub fn sent(&mut self, now: Instant) {
        self.due_since.get_or_insert(now);
        self.oldest_since.get_or_insert(now);
    }

    pub fn acknowledged(&mut self, was_oldest: bool, is_more_due: bool, now: Instant) {
        self.due_since = is_more_due.then_some(now);
        self.held_since = self.held_since.and(Some(now));
        if was_oldest {
            self.oldest_since = self.due_since;
        }
    }

    /// Notes that no acknowledgement or commit is due.
    pub fn settled(&mut self) {
        (self.due_since, self.oldest_since) = (None, None);
    }

    /// When Kafka will count as stalled, if nothing moves until then. `None` if nothing waits for it.
    pub fn stalls_at(&self, is_patient: bool) -> Option<Instant> {
        let patience = if is_patient { PATIENCE } else { Duration::ZERO };
        let waits = [
            (self.due_since, STALL + patience),
            (self.oldest_since, STALL_OF_ONE + patience),
            (self.held_since, STALL_OF_REQUEST),
            (self.asked_since, STALL_OF_REQUEST),
        ];
        waits.into_iter().filter_map(|(since, limit)| Some(since? + limit)).min()
    }
}
