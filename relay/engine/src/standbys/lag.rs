//! How far in time a standby is behind, from where the primary's WAL ended at earlier looks.
//!
//! PostgreSQL's own `flush_lag` needs a grant, and stands still while a standby is silent.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use outbox_model::Lsn;

/// A standby that is no further behind has caught up.
const TOLERANCE: Duration = Duration::from_secs(1);
/// The end of the WAL is noted no more often than this.
const RESOLUTION: Duration = Duration::from_millis(100);
/// Two looks this far apart say nothing of the time between them.
const BREAK: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct StandbyLag {
    /// Oldest first. Only the first is older than [`TOLERANCE`].
    ends: VecDeque<(Instant, Lsn)>,
    behind_since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Lag {
    CaughtUp,
    /// For this long without a break, which is zero if the looks cannot tell yet.
    Behind(Duration),
}

impl StandbyLag {
    /// `best` is the position of the most advanced standby, if one is connected.
    pub fn observe(&mut self, end: Lsn, best: Option<Lsn>, now: Instant) -> Lag {
        if self.ends.back().is_some_and(|(time, _)| now - *time > BREAK) {
            *self = Self::default();
        }
        if self.ends.back().is_none_or(|(time, _)| now - *time >= RESOLUTION) {
            self.ends.push_back((now, end));
        }
        let is_old = |(time, _): &&(Instant, Lsn)| now - *time >= TOLERANCE;
        while self.ends.get(1).filter(is_old).is_some() {
            self.ends.pop_front();
        }
        let old = self.ends.front().filter(is_old).map(|(_, end)| *end);
        let recent = self.ends.iter().find(|it| !is_old(it)).map_or(end, |(_, end)| *end);
        let is_behind = best.is_none() || best < old;
        self.behind_since = self.behind_since.or(Some(now)).filter(|_| is_behind);
        match self.behind_since {
            None if best >= Some(recent) => Lag::CaughtUp,
            since => Lag::Behind(since.map_or(Duration::ZERO, |since| now - since)),
        }
    }
}
