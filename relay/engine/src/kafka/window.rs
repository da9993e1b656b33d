//! How much may be on its way to Kafka: what Kafka has acknowledged in the last few seconds.
//!
//! With a fast broker that doubles at each round trip. Behind a quota or a slow link, it keeps the wait of a record
//! and the length of a transaction to seconds, and leaves the backlog in PostgreSQL.

use std::time::{Duration, Instant};

/// With one event in hand and the producer's copy of it, this keeps the relay under 64 MiB.
const MAX_BYTES: usize = 8 << 20;
const MIN_BYTES: usize = 256 << 10;
/// In place of [`MIN_BYTES`], while Kafka is slow.
const MIN_BYTES_WHILE_SLOW: usize = 16 << 10;
/// An acknowledgement counts for less by a factor of e after this long.
const MEMORY: Duration = Duration::from_secs(5);
/// A record that waits longer was slow.
const SLOW: Duration = Duration::from_millis(500);
/// Kafka counts as slow for this long after that. A quota is enforced in bursts and pauses of about 10 s.
const SLOW_LASTS: Duration = Duration::from_secs(20);
/// Slowness that has lasted less may be one pause.
const NOTABLE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Window {
    acknowledged_bytes: f64,
    updated_at: Option<Instant>,
    /// The first and the last time in this spell that a record was slow.
    slow: Option<(Instant, Instant)>,
    full_at: Option<Instant>,
}

impl Window {
    pub fn acknowledged(&mut self, bytes: usize, waited: Duration, now: Instant) {
        self.fade(now);
        self.acknowledged_bytes += bytes as f64;
        if waited > SLOW {
            self.was_slow(now);
        }
    }

    pub fn was_slow(&mut self, now: Instant) {
        let since = self.slow.filter(|_| self.is_slow(now)).map_or(now, |(since, _)| since);
        self.slow = Some((since, now));
    }

    /// Whether so many bytes may be on their way.
    pub fn admits(&mut self, bytes: usize, now: Instant) -> bool {
        let least = if self.is_slow(now) { MIN_BYTES_WHILE_SLOW } else { MIN_BYTES };
        if bytes > least {
            self.fade(now);
        }
        bytes <= (self.acknowledged_bytes as usize).clamp(least, MAX_BYTES)
    }

    /// Notes that a record is held back for want of room.
    pub fn was_full(&mut self, now: Instant) {
        self.full_at = Some(now);
    }

    pub fn is_slow(&self, now: Instant) -> bool {
        self.slow.is_some_and(|(_, last)| now - last < SLOW_LASTS)
    }

    /// Whether Kafka has been slow for a while, and events wait because of that.
    pub fn is_throttled(&self, now: Instant) -> bool {
        let has_lasted = self.slow.is_some_and(|(since, last)| last - since >= NOTABLE);
        has_lasted && self.is_slow(now) && self.full_at.is_some_and(|at| now - at < SLOW_LASTS)
    }

    fn fade(&mut self, now: Instant) {
        if let Some(then) = self.updated_at.replace(now).filter(|then| *then != now) {
            self.acknowledged_bytes *= (-(now - then).div_duration_f64(MEMORY)).exp();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_settles_at_a_few_seconds_of_what_kafka_takes_and_says_when_that_holds_events_back() {
        let (mut window, start) = (Window::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        window.acknowledged(100 << 20, Duration::ZERO, start);
        assert!(window.admits(MAX_BYTES, start) && !window.admits(MAX_BYTES + 1, start));
        for second in 1..=60 {
            window.acknowledged(10_000, MEMORY, at(second));
        }
        assert!(window.admits(50_000, at(60)) && !window.admits(60_000, at(60)));
        assert!(!window.is_throttled(at(60)));
        window.was_full(at(60));
        assert!(window.is_throttled(at(61)) && !window.is_throttled(at(80)));
        assert!(window.admits(MIN_BYTES, at(80)));
    }
}
