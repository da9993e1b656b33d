//! When to leave the replication stream unread.
//!
//! The server writes each message to its socket by itself, and sending those packets costs it more than
//! decoding. Its kernel joins them only while our receive window is full. So a relay that is behind lets the
//! window fill, and one that is caught up reads at once. All times are milliseconds of the server's clock.

use std::time::{Duration, Instant};

/// A read this short may have emptied the server's queue. On a slow link a burst comes in such reads too.
const TRICKLE_BYTES: usize = 8 << 10;
const TRICKLES: u8 = 2;
/// What was sent longer ago than this has a queue behind it.
const FRESH: Duration = Duration::from_millis(3);
/// The two clocks are taken to drift apart by no more than one part in this.
const DRIFT: u32 = 1000;
const LONGEST: i64 = 32;
const STEP: i64 = 2;
/// A pause adds at most this part to the delay that events have anyway.
const SHARE: i64 = 8;

#[derive(Default)]
pub struct ReadCoalescer {
    /// How long after its commit the last change was sent.
    lag: i64,
    sent: i64,
    read: Option<Instant>,
    /// How much longer the last change was under way than the quickest. This needs no clocks that agree.
    queued: Duration,
    /// The longest time between two changes since the last pause.
    silence: i64,
    trickles: u8,
    pause: i64,
}

impl ReadCoalescer {
    pub fn observe(&mut self, sent: i64, committed: i64, now: Instant) {
        if (sent, Some(now)) != (self.sent, self.read) {
            let ours = self.read.replace(now).map_or(Duration::ZERO, |read| now - read);
            let theirs = Duration::from_millis(u64::try_from(sent - self.sent).unwrap_or(u64::MAX));
            self.queued = (self.queued + ours).saturating_sub(theirs + ours / DRIFT);
        }
        self.silence = self.silence.max(sent - self.sent);
        (self.sent, self.lag) = (sent, sent - committed);
    }

    pub fn caught_up(&mut self) {
        self.lag = 0;
    }

    /// How long to wait after a read of `bytes`.
    pub fn after_read(&mut self, bytes: usize) -> Option<Duration> {
        let is_trickle = bytes < TRICKLE_BYTES && self.queued <= FRESH;
        self.trickles = if is_trickle { self.trickles % TRICKLES + 1 } else { 0 };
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
    fn round(reads: &mut ReadCoalescer, bytes: usize, lag: i64, silence: i64) -> u128 {
        let sent = reads.sent + silence;
        reads.observe(sent, sent - lag, reads.read.unwrap_or_else(Instant::now));
        assert_eq!(reads.after_read(bytes), None);
        reads.after_read(bytes).unwrap_or_default().as_millis()
    }

    #[test]
    fn only_a_trickle_that_is_behind_is_left_to_gather_and_never_so_long_that_the_server_waits() {
        let reads = &mut ReadCoalescer::default();
        assert_eq!([(); 20].map(|()| round(reads, 600, 1000, 0))[14..17], [30, 32, 32]);
        assert_eq!([round(reads, 600, 7, 0), round(reads, 60_000, 1000, 0)], [0, 0]);
        assert_eq!([round(reads, 600, 80, 0), round(reads, 600, 1000, 20)], [10, 12]);
    }

    #[test]
    fn short_reads_of_a_queue_that_is_being_emptied_are_no_trickle() {
        let (reads, start) = (&mut ReadCoalescer::default(), Instant::now());
        let mut pauses = |sent: i64, read: u64| {
            reads.observe(1_000_000 + sent, 0, start + Duration::from_millis(read));
            reads.after_read(1448).or(reads.after_read(1448)).is_some()
        };
        assert!((0..10).filter(|&at| pauses(at, at.cast_unsigned())).count() > 5);
        // After a pause of 30 ms, the link carries two milliseconds' worth in one.
        let mut catching_up = |at: u64| pauses(10 + 2 * at.cast_signed(), 40 + at);
        assert_eq!((0..40).find(|&at| catching_up(at)), Some(27));
    }
}
