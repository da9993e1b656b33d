//! When errors of the stream prove the slot unreadable, and when to try such a slot again.
//!
//! On Aurora and Neon a WAL segment can be missing for a moment, and to give up a slot may cost its events.

use std::time::{Duration, Instant};

use outbox_model::Lsn;
use outbox_wire::{Error, SqlState};

const MIN_TRIES: u32 = 3;
const MIN_SPAN: Duration = Duration::from_secs(10);
const SOONEST_RETRY: Duration = Duration::from_secs(2);
/// Each try makes the server decode up to the fault, so tries get a twentieth of the time at most.
const REST_FACTOR: u32 = 20;

/// Whether `error` can come from a slot that looks whole: its WAL is gone, or holds a change from when there was
/// no publication, or one that the server fails to decode.
pub fn may_be_of_slot(error: &Error) -> bool {
    [
        SqlState::UNDEFINED_FILE,
        SqlState::UNDEFINED_OBJECT,
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
        SqlState::INTERNAL_ERROR,
        SqlState::DATA_CORRUPTED,
    ]
    .into_iter()
    .any(|code| error.is(code))
}

#[derive(Default)]
pub struct SlotErrors {
    /// Where the failed streams began, when the first failed, and how many have.
    run: Option<(Lsn, Instant, u32)>,
    retries_at: Option<Instant>,
}

impl SlotErrors {
    /// Notes that a stream from `from` has failed, and gives whether the slot now counts as unreadable.
    pub fn proves_unreadable(&mut self, from: Lsn, now: Instant) -> bool {
        self.run.take_if(|(start, ..)| *start != from);
        let (_, since, tries) = self.run.get_or_insert((from, now, 0));
        *tries += 1;
        let is_proven = *tries >= MIN_TRIES && now - *since >= MIN_SPAN;
        self.run.take_if(|_| is_proven).is_some()
    }

    pub fn is_retry_due(&self, now: Instant) -> bool {
        self.retries_at.is_none_or(|at| at <= now)
    }

    /// Notes a try at an unreadable slot that lasted from `began` until `now`.
    pub fn retried(&mut self, began: Instant, now: Instant) {
        self.retries_at = Some(now + SOONEST_RETRY.max((now - began) * REST_FACTOR));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_that_last_at_one_position_prove_a_slot_unreadable() {
        let (mut errors, start) = (SlotErrors::default(), Instant::now());
        let mut fail = |from, seconds| {
            errors.proves_unreadable(Lsn(from), start + Duration::from_secs(seconds))
        };
        assert_eq!([fail(1, 0), fail(1, 1), fail(1, 2), fail(1, 9)], [false; 4]);
        assert_eq!([fail(2, 20), fail(2, 40), fail(2, 41)], [false, false, true]);
    }
}
