//! Holds events until enough standbys have them, so that a failover cannot undo what Kafka holds.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, status::Activity};
use outbox_postgres::{Lsn, catalog::Standby};

/// A shorter wait is ordinary replication lag, and no news.
const NOTABLE: Duration = Duration::from_secs(2);
/// A standby stops in the middle of a record only at the end of a page, whose size is a multiple of this.
const PAGE_BYTES: u64 = 1024;
/// No commit record is longer.
const MAX_COMMIT_BYTES: u64 = 16 << 20;

pub struct Quorum {
    needed: usize,
    timeout: Option<Duration>,
    /// Enough standbys have the whole of every record that starts before this.
    reached: Lsn,
    standbys: Vec<Standby>,
    /// The commit that is waited for, and since when.
    awaited: Option<(Lsn, Instant)>,
    timed_out: bool,
}

impl Quorum {
    pub fn new(needed: usize, timeout: Option<Duration>) -> Self {
        Self {
            needed,
            timeout,
            reached: Lsn(0),
            standbys: Vec::new(),
            awaited: None,
            timed_out: false,
        }
    }

    /// Whether the events of the commit record that starts at `commit` may be sent.
    pub fn admits(&mut self, commit: Lsn, now: Instant) -> bool {
        if self.needed == 0 || commit < self.reached {
            return true;
        }
        let (_, since) = *self.awaited.get_or_insert((commit, now));
        self.timed_out |= self.timeout.is_some_and(|timeout| now - since >= timeout);
        self.timed_out
    }

    /// How long to wait before the standbys are looked at again, if anything depends on them.
    pub fn pause(&self, now: Instant) -> Option<Duration> {
        self.awaited.map(|(_, since)| ((now - since) / 4).min(Duration::from_millis(250)))
    }

    pub fn observe(&mut self, standbys: Vec<Standby>) {
        let sure = |Lsn(lsn)| {
            Lsn(if lsn % PAGE_BYTES == 0 { lsn.saturating_sub(MAX_COMMIT_BYTES) } else { lsn })
        };
        let mut positions: Vec<Lsn> =
            standbys.iter().filter_map(|standby| standby.flushed).map(sure).collect();
        positions.sort_by(|a, b| b.cmp(a));
        let slowest = self.needed.checked_sub(1).and_then(|index| positions.get(index));
        self.reached = self.reached.max(slowest.copied().unwrap_or_default());
        self.standbys = standbys;
        if self.awaited.take_if(|(commit, _)| *commit < self.reached).is_some() {
            self.timed_out = false;
        }
    }

    /// What status should say, if the standbys are keeping events waiting.
    pub fn trouble(&self, now: Instant) -> Option<Activity> {
        self.awaited.filter(|(_, since)| self.timed_out || now - *since >= NOTABLE)?;
        let names: Vec<_> = self.standbys.iter().map(|standby| &standby.name).collect();
        let cause = format!(
            "postgres.standbys.quorum is {}, and fewer standbys than that have the next event; connected: {names:?}",
            self.needed
        );
        let reason =
            if self.timed_out { Reason::QuorumTimedOut } else { Reason::WaitingForStandby };
        let mut detail = Problem::new(reason, cause);
        if self.standbys.iter().any(|standby| standby.flushed.is_none()) {
            detail = detail.with_remedy(
                "The position of a standby without a slot is hidden: grant the role pg_read_all_stats.",
            );
        }
        Some(Activity { flowing: self.timed_out, detail })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(positions: &[u64]) -> Vec<Standby> {
        positions.iter().map(|lsn| Standby { name: "s".into(), flushed: Some(Lsn(*lsn)) }).collect()
    }

    #[test]
    fn a_commit_waits_until_enough_standbys_surely_have_all_of_it() {
        let (mut quorum, now) = (Quorum::new(2, None), Instant::now());
        for (positions, admitted) in [
            (&[9000][..], false),
            (&[9000, 8184], false),
            (&[9000, 8192], false),
            (&[8, 8232, 9000], true),
        ] {
            quorum.observe(at(positions));
            assert_eq!(quorum.admits(Lsn(8184), now), admitted, "{positions:?}");
        }
    }

    #[test]
    fn after_the_timeout_nothing_waits_until_the_standbys_are_back() {
        let (mut quorum, now) = (Quorum::new(1, Some(NOTABLE)), Instant::now());
        assert!(!quorum.admits(Lsn(8), now));
        assert!(quorum.admits(Lsn(8), now + NOTABLE) && quorum.admits(Lsn(80), now + NOTABLE));
        assert_eq!(quorum.trouble(now + NOTABLE).unwrap().detail.reason, Reason::QuorumTimedOut);
        quorum.observe(at(&[88]));
        assert!(!quorum.admits(Lsn(800), now + NOTABLE));
    }
}
