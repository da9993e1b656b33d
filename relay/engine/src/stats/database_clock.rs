//! The database's clock, followed on our own monotonic one. Commit times are held against this, so skew between
//! the two machines is in no figure.

use std::time::Instant;

#[derive(Clone, Copy, Default)]
pub struct DatabaseClock {
    /// One instant, and the database's time at it.
    anchor: Option<(Instant, i64)>,
}

impl DatabaseClock {
    /// Takes a reading in Unix microseconds, made at some time between `asked` and `answered`. The estimate
    /// moves only as far as that requires, so a slow answer spoils no quick one.
    pub fn set(&mut self, reading: i64, asked: Instant, answered: Instant) {
        let latest = reading.saturating_add(micros(asked, answered));
        let estimate = self.at(answered).unwrap_or(reading);
        self.anchor = Some((answered, estimate.min(latest).max(reading)));
    }

    /// Seconds from a time of the database, in Unix milliseconds, until `now`.
    pub fn since(&self, unix_millis: i64, now: Instant) -> Option<f64> {
        Some(self.at(now)?.saturating_sub(unix_millis.saturating_mul(1000)).max(0) as f64 / 1e6)
    }

    fn at(&self, now: Instant) -> Option<i64> {
        self.anchor.map(|(then, time)| time.saturating_add(micros(then, now)))
    }
}

fn micros(from: Instant, to: Instant) -> i64 {
    to.saturating_duration_since(from).as_micros().try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_keeps_the_best_reading_and_follows_a_step_in_either_direction() {
        let (mut clock, start) = (DatabaseClock::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert_eq!(clock.since(0, start), None);
        let mut after = |reading: i64, asked, answered| {
            clock.set(reading * 1000, at(asked), at(answered));
            clock.since(0, at(10_000)).unwrap()
        };
        // The database is 50 s ahead.
        assert_eq!(after(50_000, 0, 500), 59.5);
        assert_eq!(after(51_000, 1000, 1000), 60.0);
        assert_eq!(after(52_000, 2000, 2900), 60.0);
        assert_eq!(after(3000, 3000, 3000), 10.0);
        assert_eq!(after(94_000, 4000, 4000), 100.0);
        assert_eq!(clock.since(500_000, at(4000)), Some(0.0));
    }
}
