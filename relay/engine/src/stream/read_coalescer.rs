//! When to leave the replication stream unread.
//!
//! The server writes each message to its socket by itself, and sending those packets costs it more than decoding. Its
//! kernel joins them only while our receive window is full. So a relay that is behind reads each change a little late,
//! and one that is caught up reads at once. The right delay fills our buffer and not the server's, and is found by trial.
//!
//! Plain numbers are milliseconds of the server's clock.

use std::time::{Duration, Instant};

use outbox_model::Lsn;
use outbox_wire::FixedBuffer;

/// The two clocks are taken to drift apart by no more than one part in this.
const DRIFT: u32 = 1000;
/// The delay is adjusted once in this time.
const ROUND: i64 = 25;
/// A server that sends nothing for this long may be waiting for room in its buffer.
const SILENCE: i64 = 3;
/// A server is taken to be at work, and not silent, for as long as it needs to pass the WAL at this slow rate.
const WAL_BYTES_PER_MILLI: u64 = 64 << 10;
/// A much longer delay would grow by more between two silences than one of them takes off.
const LONGEST: i64 = 100;
/// A delay has most of its effect once it is this long, and lets our buffer fill `AMPLE_FILLS` times.
const AMPLE: i64 = 20;
const AMPLE_FILLS: i64 = 3;
/// From there it grows by one millisecond in so many rounds, since the server waits for as long as it grows too far.
const ROUNDS_PER_MILLI: i64 = 4;
/// The delay adds at most this part to the one that events have anyway.
const SHARE: i64 = 8;
/// The rate is measured over this time.
const SAMPLE: i64 = 200;
/// Up to this much of the stream is read in one go, which makes large batches for Kafka.
const BURST: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct ReadCoalescer {
    /// Without it, the kernel or a proxy takes up all that is left unread. The server then joins nothing, and a
    /// delay only slows it.
    pub fixed_buffer: Option<FixedBuffer>,
    /// How long after its commit the last change was sent.
    lag: i64,
    sent: i64,
    commit: Lsn,
    read: Option<Instant>,
    /// How much longer the last change was under way than the quickest. This needs no clocks that agree.
    queued: Duration,
    /// How long the present round has lasted, and for how much of that the server was silent.
    round: i64,
    silence: i64,
    /// How long the present sample of the rate has lasted, and how much was sent in it.
    sample: i64,
    sample_bytes: i64,
    /// How long our buffer takes to fill at the rate of the last sample.
    millis_to_fill: Option<i64>,
    /// Rounds with an ample delay and no silence, since the delay last grew.
    ample_rounds: i64,
    /// How long a change is to be queued.
    delay: i64,
}

impl ReadCoalescer {
    /// Takes a change of so many `bytes`, with the position and the time of its commit.
    pub fn observe(
        &mut self,
        bytes: usize,
        sent: i64,
        (commit, committed): (Lsn, i64),
        now: Instant,
    ) {
        self.sample_bytes = self.sample_bytes.saturating_add_unsigned(bytes as u64);
        if (sent, Some(now)) != (self.sent, self.read) {
            let gap = sent.saturating_sub(self.sent);
            let ours = self.read.replace(now).map_or(Duration::ZERO, |read| now - read);
            let theirs = Duration::from_millis(u64::try_from(gap).unwrap_or(u64::MAX));
            self.queued = (self.queued + ours).saturating_sub(theirs + ours / DRIFT);
            let at_work = commit.0.saturating_sub(self.commit.0) / WAL_BYTES_PER_MILLI;
            let silent = gap.saturating_sub_unsigned(at_work);
            self.adjust(gap.clamp(0, ROUND), silent.clamp(0, ROUND));
            self.sample += gap.clamp(0, SAMPLE);
            if self.sample >= SAMPLE {
                self.raise_delay_to_fill_window();
            }
        }
        (self.sent, self.commit, self.lag) = (sent, commit, sent.saturating_sub(committed));
    }

    /// `gap` is the time between the last two changes, and `silent` the part of it that no WAL accounts for.
    fn adjust(&mut self, gap: i64, silent: i64) {
        self.round += gap;
        self.silence += if silent >= SILENCE { silent } else { 0 };
        if self.round >= ROUND {
            self.delay = match self.silence {
                0 => (self.delay + self.growth()).min(LONGEST),
                // A server that only waited for a core must not undo the long delay that a long link needs.
                silence => self.delay - silence.min(self.delay / 5),
            };
            (self.round, self.silence) = (0, 0);
        }
    }

    /// What a round with no silence adds to the delay.
    fn growth(&mut self) -> i64 {
        if self.millis_to_fill.is_some_and(|fill| self.delay > AMPLE.max(AMPLE_FILLS * fill)) {
            self.ample_rounds = (self.ample_rounds + 1) % ROUNDS_PER_MILLI;
            i64::from(self.ample_rounds == 0)
        } else {
            (self.delay / 16).max(2)
        }
    }

    /// Over a long link, packets that are not joined can fill the server's buffer before they fill our window. The
    /// server then falls silent because the delay is too short, and the trial would never leave that state.
    fn raise_delay_to_fill_window(&mut self) {
        let bytes_per_milli = (self.sample_bytes / self.sample).max(1);
        (self.sample, self.sample_bytes) = (0, 0);
        if let Some(FixedBuffer { bytes, round_trip }) = self.fixed_buffer {
            let millis_to_fill = i64::from(bytes) / bytes_per_milli;
            self.millis_to_fill = Some(millis_to_fill);
            let round_trip = i64::try_from(round_trip.as_millis()).unwrap_or(i64::MAX);
            // At a rate so low that no delay fills the window, waiting gains nothing.
            if (self.delay + 1..=LONGEST).contains(&(millis_to_fill - round_trip)) {
                self.delay = (millis_to_fill * 3 / 2).min(LONGEST);
            }
        }
    }

    pub fn caught_up(&mut self) {
        self.lag = 0;
    }

    /// Nothing is to be read before this.
    pub fn reads_at(&self) -> Option<Instant> {
        let delay = Duration::from_millis(self.delay.min(self.lag / SHARE).try_into().ok()?);
        let burst_ends = (delay / 4).max(delay.saturating_sub(BURST));
        let waits = self.queued < burst_ends && self.fixed_buffer.is_some();
        self.read.filter(|_| waits).map(|read| read + (delay - self.queued))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEHIND: i64 = 60_000;
    const NEAR: FixedBuffer = FixedBuffer { bytes: 200_000, round_trip: Duration::ZERO };

    struct Rig {
        reads: ReadCoalescer,
        change_bytes: usize,
        sent: i64,
        commit: Lsn,
        now: Instant,
    }

    impl Rig {
        fn new() -> Self {
            Self {
                reads: ReadCoalescer { fixed_buffer: Some(NEAR), ..ReadCoalescer::default() },
                change_bytes: 700,
                sent: 1_000_000,
                commit: Lsn(0),
                now: Instant::now(),
            }
        }

        /// Reads a change that was sent `gap` after the last, and `later` than that was read. Gives the pause.
        fn read(&mut self, gap: i64, later: u64, lag: i64) -> u128 {
            (self.sent, self.now) = (self.sent + gap, self.now + Duration::from_millis(later));
            self.reads.observe(
                self.change_bytes,
                self.sent,
                (self.commit, self.sent - lag),
                self.now,
            );
            self.reads.reads_at().map_or(0, |at| (at - self.now).as_millis())
        }

        /// The pause after so many `millis` in which each change was read as it came.
        fn stream(&mut self, millis: i64, lag: i64) -> u128 {
            (0..millis).fold(0, |_, _| self.read(1, 1, lag))
        }
    }

    #[test]
    fn the_delay_grows_to_its_limit_and_shrinks_when_the_server_falls_silent() {
        let mut rig = Rig::new();
        assert_eq!([rig.stream(251, BEHIND), rig.stream(5000, BEHIND)], [20, 100]);
        assert_eq!(rig.read(ROUND, ROUND as u64, BEHIND), 80);
    }

    #[test]
    fn a_server_that_often_waits_for_a_core_still_gets_a_long_delay() {
        let mut rig = Rig::new();
        for _ in 0..20 {
            rig.read(SILENCE, SILENCE as u64, BEHIND);
            rig.stream(5 * ROUND - SILENCE, BEHIND);
        }
        assert!(rig.stream(1, BEHIND) > 90);
    }

    #[test]
    fn a_server_that_passes_over_other_tables_is_not_taken_to_wait() {
        let delays = [0, 1 << 20].map(|others_bytes| {
            let mut rig = Rig::new();
            for _ in 0..200 {
                rig.commit.0 += others_bytes;
                rig.read(5, 5, BEHIND);
                rig.stream(10, BEHIND);
            }
            rig.stream(1, BEHIND)
        });
        assert_eq!(delays, [0, 100]);
    }

    #[test]
    fn a_server_with_a_small_send_buffer_seldom_has_to_wait() {
        // Its buffer and ours hold 50 ms of this stream, and a longer delay stops it for 10 ms.
        let mut rig = Rig { change_bytes: 21_000, ..Rig::new() };
        let (start, mut waited) = (rig.sent, 0);
        while rig.sent - start < 10_000 {
            if rig.reads.delay > 50 {
                rig.read(10, 10, BEHIND);
                waited += 10;
            }
            rig.stream(ROUND, BEHIND);
        }
        assert!((10..=150).contains(&waited), "it waited for {waited} ms of 10 s");
        assert!(rig.reads.delay >= 40, "the delay fell to {} ms", rig.reads.delay);
    }

    /// The longest pause with a server that is silent for a fifth of each round, which alone would allow none.
    fn pause_with_frequent_silence(
        bytes: u32,
        round_trip_millis: u64,
        change_bytes: usize,
    ) -> Option<u128> {
        let mut rig = Rig { change_bytes, ..Rig::new() };
        let round_trip = Duration::from_millis(round_trip_millis);
        rig.reads.fixed_buffer = Some(FixedBuffer { bytes, round_trip });
        let pauses = (0..10 * SAMPLE / ROUND)
            .map(|_| rig.read(5, 5, BEHIND).max(rig.stream(ROUND - 5, BEHIND)));
        pauses.max()
    }

    #[test]
    fn a_delay_too_short_to_fill_the_window_of_a_long_link_is_raised() {
        // At 21 kB a millisecond, this buffer fills in 61 ms, of which the round trip is 20.
        assert!(matches!(pause_with_frequent_silence(1_280_000, 20, 25_000), Some(41..=100)));
        // What is under way fills this one with no delay.
        assert_eq!(pause_with_frequent_silence(200_000, 20, 25_000), Some(0));
    }

    #[test]
    fn a_stream_too_slow_to_fill_the_window_gets_no_delay() {
        assert_eq!(pause_with_frequent_silence(1_280_000, 20, 700), Some(0));
        assert_eq!(pause_with_frequent_silence(200_000, 0, 700), Some(0));
    }

    #[test]
    fn a_relay_that_is_caught_up_reads_at_once_and_one_that_nearly_is_waits_little() {
        let mut rig = Rig::new();
        assert_eq!([0, 7, 80].map(|lag| rig.stream(5000, lag)), [0, 0, 10]);
        rig.reads.caught_up();
        assert_eq!(rig.reads.reads_at(), None);
    }

    #[test]
    fn a_relay_with_no_fixed_buffer_reads_at_once() {
        let mut rig = Rig::new();
        rig.reads.fixed_buffer = None;
        assert_eq!(rig.stream(5000, BEHIND), 0);
    }

    #[test]
    fn after_a_pause_one_burst_is_read_and_the_rest_stays_queued() {
        let mut rig = Rig::new();
        let pause = rig.stream(5000, BEHIND);
        assert_eq!(rig.read(0, pause as u64, BEHIND), 0);
        let burst = (1..).find(|_| rig.read(1, 0, BEHIND) > 0);
        assert_eq!(burst, Some(BURST.as_millis()));
    }

    #[test]
    fn a_server_clock_that_jumps_makes_no_long_pause() {
        let mut rig = Rig::new();
        rig.stream(5000, BEHIND);
        for gap in [-500_000, 1 << 60] {
            assert!(rig.read(gap, 1, BEHIND) <= LONGEST as u128);
        }
    }
}
