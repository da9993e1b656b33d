//! When to leave the replication stream unread.
//!
//! The server writes each message to its socket by itself, and sending those packets costs it more than
//! decoding. Its kernel joins them only while our receive window is full. So a relay that is behind lets the
//! window fill, and one that is caught up reads at once. All times are milliseconds of the server's clock.

use std::time::Duration;

/// A read this short has emptied the server's queue, if it is not just the start of a burst.
const TRICKLE_BYTES: usize = 8 << 10;
const TRICKLES: u8 = 2;
const LONGEST: i64 = 32;
const STEP: i64 = 2;
/// A pause adds at most this part to the delay that events have anyway.
const SHARE: i64 = 8;

#[derive(Default)]
pub struct Pace {
    /// How long after its commit the last change was sent.
    lag: i64,
    sent: i64,
    /// The longest time between two changes since the last pause.
    silence: i64,
    trickles: u8,
    pause: i64,
}

impl Pace {
    pub fn observe(&mut self, sent: i64, committed: i64) {
        self.silence = self.silence.max(sent - self.sent);
        (self.sent, self.lag) = (sent, sent - committed);
    }

    pub fn caught_up(&mut self) {
        self.lag = 0;
    }

    /// How long to wait after a read of `bytes`.
    pub fn after_read(&mut self, bytes: usize) -> Option<Duration> {
        self.trickles = if bytes < TRICKLE_BYTES { self.trickles % TRICKLES + 1 } else { 0 };
        if self.trickles < TRICKLES {
            return None;
        }
        // A server that fell silent may have had its send buffer full, and then the pause cost it that time.
        let change = match std::mem::take(&mut self.silence) {
            silence if silence > STEP => -silence,
            _ => STEP,
        };
        self.pause = (self.pause + change).clamp(0, LONGEST);
        let millis = u64::try_from(self.pause.min(self.lag / SHARE)).ok();
        millis.filter(|millis| *millis > 0).map(Duration::from_millis)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause after two reads of `bytes`, `silence` after the last change.
    fn round(pace: &mut Pace, bytes: usize, lag: i64, silence: i64) -> u128 {
        let sent = pace.sent + silence;
        pace.observe(sent, sent - lag);
        assert_eq!(pace.after_read(bytes), None);
        pace.after_read(bytes).unwrap_or_default().as_millis()
    }

    #[test]
    fn only_a_trickle_that_is_behind_is_left_to_gather_and_never_so_long_that_the_server_waits() {
        let pace = &mut Pace::default();
        assert_eq!([(); 20].map(|()| round(pace, 600, 1000, 0))[14..17], [30, 32, 32]);
        assert_eq!([round(pace, 600, 7, 0), round(pace, 60_000, 1000, 0)], [0, 0]);
        assert_eq!([round(pace, 600, 80, 0), round(pace, 600, 1000, 20)], [10, 12]);
    }
}
