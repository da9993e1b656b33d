//! Which ranges of time need a partition. All of it is in UTC, where every day has 24 hours.

use jiff::{SignedDuration, Timestamp};
use outbox_crds::spec::{Interval, PartitionsSpec};
use serde::Deserialize;

use crate::stats::PartitionStats;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// From `from` up to, and without, `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(crate) struct Range {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Range {
    fn is_one(self, seconds: i64) -> bool {
        self.to.duration_since(self.from) == SignedDuration::from_secs(seconds)
            && self.from.as_nanosecond() % (i128::from(seconds) * 1_000_000_000) == 0
    }

    pub fn is_day_or_hour(self) -> bool {
        self.is_one(DAY) || self.is_one(HOUR)
    }

    /// What follows the table's name in the name of a partition that we make.
    pub fn suffix(self) -> String {
        let format = match (self.is_one(DAY), self.is_one(HOUR)) {
            (true, _) => "_%Y%m%d",
            (_, true) => "_%Y%m%d_%H",
            _ => "_%Y%m%d_%H%M%S",
        };
        self.from.strftime(format).to_string()
    }

    pub fn bounds(self) -> String {
        format!("FOR VALUES FROM ({}) TO ({})", literal(self.from), literal(self.to))
    }
}

/// Reads as the same moment in any session, whether as `timestamptz`, `timestamp` or `date`.
pub(crate) fn literal(time: Timestamp) -> String {
    time.strftime("'%Y-%m-%d %H:%M:%S%.f+00'").to_string()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Calendar {
    now: i64,
    interval_seconds: i64,
    ahead_seconds: i64,
}

impl Calendar {
    pub const MAX_AHEAD: i64 = 1000;

    pub fn new(spec: PartitionsSpec, now: Timestamp) -> Self {
        let interval_seconds = match spec.interval {
            Interval::Day => DAY,
            Interval::Hour => HOUR,
        };
        let ahead = spec.ahead.map_or(7 * DAY, |ahead| ahead.get().as_secs().cast_signed());
        Self { now: now.as_second(), interval_seconds, ahead_seconds: ahead.max(interval_seconds) }
    }

    pub fn is_too_long(self) -> bool {
        self.ahead_seconds > Self::MAX_AHEAD * self.interval_seconds
    }

    /// Whether `range` came into view within the last minute, so that no pass need have seen it yet.
    pub fn is_fresh(self, range: Range) -> bool {
        range.from.as_second() > self.now + self.ahead_seconds - 60
    }

    /// The present day or hour, and each that begins within the time ahead.
    pub fn periods(self) -> impl Iterator<Item = Range> {
        let step = self.interval_seconds;
        let start = move |index: i64| Timestamp::from_second(index * step).ok();
        (self.now / step..=(self.now + self.ahead_seconds) / step)
            .map_while(move |index| Some(Range { from: start(index)?, to: start(index + 1)? }))
    }

    /// The parts of those periods that lie in none of `taken`, which is in order, and are not over yet.
    pub fn missing(self, taken: &[Range]) -> Vec<Range> {
        let mut missing = Vec::new();
        for Range { mut from, to } in self.periods() {
            let first = taken.partition_point(|other| other.to <= from);
            for other in taken[first..].iter().take_while(|other| other.from < to) {
                missing.push(Range { from, to: other.from });
                from = other.to;
            }
            missing.push(Range { from, to });
        }
        missing.retain(|range| range.from < range.to && range.to.as_second() > self.now);
        missing
    }

    /// How far `taken`, which is in order, reaches from now without a hole.
    pub fn stats(self, taken: &[Range]) -> PartitionStats {
        let now = Timestamp::from_second(self.now).unwrap_or_default();
        let present = merged(taken).into_iter().find(|run| run.from <= now && now < run.to);
        let horizon = present.map_or(now, |run| run.to);
        PartitionStats { horizon, ahead_seconds: self.ahead_seconds }
    }
}

/// Joins the ranges that touch. They are in order.
pub(crate) fn merged(ranges: &[Range]) -> Vec<Range> {
    let runs = ranges.chunk_by(|earlier, later| earlier.to == later.from);
    runs.filter_map(|run| Some(Range { from: run.first()?.from, to: run.last()?.to })).collect()
}
