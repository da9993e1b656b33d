//! The pause before another try.

use std::time::Duration;

use outbox_crds::Reason;

use crate::ports::Clock;

/// The longest pause between two tries of delivery that fail for `reason`.
pub fn longest_pause(reason: Reason) -> Duration {
    let passes_soon =
        !reason.stalls() && !matches!(reason, Reason::DatabaseError | Reason::TopicUnavailable);
    Duration::from_secs(if passes_soon { 1 } else { 5 })
}

/// Lengthens with each failure in a row.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// Doubles the last pause, so that many failures with a low `longest` add nothing to one with a high.
    fn next(&mut self, longest: Duration) -> Duration {
        self.0 = (self.0 * 2).max(Duration::from_millis(100)).min(longest);
        self.0
    }

    /// Sleeps for the next pause, less up to a quarter so that relays drift apart.
    pub async fn wait(&mut self, clock: &impl Clock, longest: Duration) {
        let jitter = f64::from(clock.random()) / f64::from(u32::MAX) / 4.0;
        clock.sleep(self.next(longest).mul_f64(1.0 - jitter)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_outage_does_not_lengthen_the_pause_after_a_failed_recovery() {
        let (mut backoff, second) = (Backoff::default(), Duration::from_secs(1));
        assert!((0..60).all(|_| backoff.next(second) <= second));
        assert!(backoff.next(300 * second) <= 2 * second);
        let later = (0..8).map(|_| backoff.next(300 * second)).max().unwrap();
        assert!((200 * second..=300 * second).contains(&later));
    }
}
