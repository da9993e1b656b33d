//! The right to write a pipeline's progress and to touch its slot.

use crate::StandbyWait;
use std::time::Duration;

#[derive(Debug)]
pub struct Lease {
    /// Every write compares it with the row's.
    pub epoch: i64,
    /// From the report of the holder before.
    pub undelivered_since: Option<i64>,
    /// Likewise.
    pub standby_wait: Option<StandbyWait>,
}

impl Lease {
    /// A holder that has written nothing for this long is taken for dead.
    pub const STALE: Duration = Duration::from_secs(10);
}

/// The server's end of the connection that the holder has marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum WalSender {
    Gone,
    /// It waits for its client or for WAL.
    Waiting,
    /// It waits for a lock.
    Blocked,
    Busy,
}

impl WalSender {
    /// Whether its silence says nothing of the connection.
    pub fn is_at_work(self) -> bool {
        matches!(self, Self::Blocked | Self::Busy)
    }
}
