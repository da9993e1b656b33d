//! Which transactions had ended at some moment, as `pg_current_snapshot()` gives it.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Snapshot {
    /// Every transaction below this had ended.
    pub xmin: u64,
    /// None from this on had.
    pub xmax: u64,
    /// In order.
    running: Vec<u64>,
}

impl Snapshot {
    /// Sees every transaction below `xid`, and no other.
    pub fn before(xid: u64) -> Self {
        Self { xmin: xid, xmax: xid, running: Vec::new() }
    }

    /// Whether it sees `xid`, if that has committed.
    pub fn sees(&self, xid: u64) -> bool {
        xid < self.xmin || (xid < self.xmax && self.running.binary_search(&xid).is_err())
    }

    /// The same for an id of 32 bits, as the stream gives it.
    pub fn sees_short(&self, xid: u32) -> bool {
        let behind = (self.xmax as u32).wrapping_sub(xid).cast_signed();
        behind > 0 && self.sees(self.xmax.saturating_sub(behind.unsigned_abs().into()))
    }

    /// Whether the top-level transaction `xid` had begun and not ended.
    pub fn has_running(&self, xid: u64) -> bool {
        self.running.binary_search(&xid).is_ok()
    }

    /// Whether it sees all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.running.iter().copied().chain(self.xmax..other.xmax).all(|xid| !other.sees(xid))
    }

    /// Whether it was surely taken before `other`.
    pub fn precedes(&self, other: &Self) -> bool {
        self.xmin < other.xmin || self.xmax < other.xmax
    }
}

impl FromStr for Snapshot {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (xmin, rest) = text.split_once(':')?;
            let (xmax, running) = rest.split_once(':')?;
            let xmin: u64 = xmin.parse().ok()?;
            let running = running.split_terminator(',').map(|xid| xid.parse().ok());
            Some(Self {
                xmin,
                // A new slot's snapshot can have xmax below xmin, which pg_snapshot refuses to read.
                xmax: xmin.max(xmax.parse().ok()?),
                running: running.collect::<Option<_>>()?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is no snapshot"))
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let running: Vec<String> = self.running.iter().map(u64::to_string).collect();
        write!(f, "{}:{}:{}", self.xmin, self.xmax, running.join(","))
    }
}

impl TryFrom<String> for Snapshot {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Snapshot> for String {
    fn from(snapshot: Snapshot) -> Self {
        snapshot.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_that_is_not_visible_yet_keeps_a_later_snapshot_from_covering_that_of_a_slot() {
        let snapshot = |text: &str| text.parse::<Snapshot>().unwrap();
        let slot = snapshot("10:14:10,12");
        let later = ["11:20:11", "10:13:10", "10:20:10,12,15", "20:20:"];
        assert_eq!(later.map(|it| snapshot(it).covers(&slot)), [false, false, true, true]);
    }

    #[test]
    fn is_written_so_that_postgresql_reads_it_back() {
        for (given, written) in [("10:20:10,14", "10:20:10,14"), ("7:7:", "7:7:"), ("9:8:", "9:9:")]
        {
            assert_eq!(given.parse::<Snapshot>().unwrap().to_string(), written);
        }
        assert!("1:2:'".parse::<Snapshot>().is_err());
    }
}
