//! What a failover may cost once the relay has given up waiting for the standby. No I/O.
//!
//! The relay's word is not enough: giving up excuses nothing unless the run really kept the standby away.

use std::collections::HashSet;
use std::ops::Range;

use jiff::{SignedDuration, Timestamp};

const GIVES_UP: &str = "gave up waiting for a standby";
const WAITS: &str = "events now wait for a standby";
/// The relay waits 10 s, of which 2 s may pass between two looks at the standby.
const LEAST_ABSENCE: SignedDuration = SignedDuration::from_secs(8);
/// That absence must lie within this time before the relay gives up, which leaves room for a freeze.
const LOOK_BACK: SignedDuration = SignedDuration::from_secs(30);

/// What the faults did to the standby, by the run's own clock.
#[derive(Default)]
pub(super) struct StandbyHistory {
    pub absences: Vec<Range<Timestamp>>,
    pub promotions: Vec<Promotion>,
}

pub(super) struct Promotion {
    /// The old primary had stopped by then.
    pub at: Timestamp,
    /// The ids of the events that the new primary had, and its checkpoint did not cover.
    pub past_checkpoint: HashSet<String>,
}

impl StandbyHistory {
    /// The times from a relay's giving up, with cause, until any relay waits again.
    pub fn unguarded_times(&self, logs: &[String]) -> Vec<Range<Timestamp>> {
        let times = |text: &str| -> Vec<Timestamp> {
            let lines = logs.iter().flat_map(|log| log.lines()).filter(|line| line.contains(text));
            lines.filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
        };
        let waits = times(WAITS);
        let until_next_wait = |start| {
            start..waits.iter().copied().filter(|end| *end > start).min().unwrap_or(Timestamp::MAX)
        };
        let with_cause = |time: &Timestamp| self.absence_before(*time) >= LEAST_ABSENCE;
        times(GIVES_UP).into_iter().filter(with_cause).map(until_next_wait).collect()
    }

    fn absence_before(&self, time: Timestamp) -> SignedDuration {
        let overlap = |away: &Range<Timestamp>| {
            away.end.min(time).duration_since(away.start.max(time - LOOK_BACK))
        };
        self.absences.iter().map(overlap).filter(SignedDuration::is_positive).sum()
    }

    /// The index of the promotion that undid a commit, if an `unguarded` time allowed its events to be sent.
    pub fn excuse(&self, committed: Timestamp, unguarded: &[Range<Timestamp>]) -> Option<usize> {
        let (index, next) = self.promotions.iter().enumerate().find(|(_, it)| it.at > committed)?;
        unguarded.iter().any(|time| time.start <= next.at && committed <= time.end).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn only_giving_up_with_cause_and_before_the_failover_excuses_a_phantom() {
        for (case, away_from, gives_up, waits, committed, is_excused) in [
            ("a long absence", 100, 110, 130, 105, true),
            ("a short absence", 108, 110, 130, 109, false),
            ("giving up after the failover", 100, 121, 130, 105, false),
            ("a commit after the wait has resumed", 100, 110, 115, 116, false),
            ("a commit that no failover followed", 100, 110, 130, 125, false),
        ] {
            let history = StandbyHistory {
                absences: vec![at(0)..at(20), at(away_from)..at(125)],
                promotions: vec![Promotion { at: at(120), past_checkpoint: HashSet::new() }],
            };
            let logs = [
                format!("{}  WARN {GIVES_UP}", at(gives_up)),
                format!("{}  INFO {WAITS}\n{}  INFO {WAITS}", at(1), at(waits)),
            ];
            let excuse = history.excuse(at(committed), &history.unguarded_times(&logs));
            assert_eq!(excuse.is_some(), is_excused, "{case}");
        }
    }
}
