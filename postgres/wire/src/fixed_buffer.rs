//! What the reader of a replication stream needs to know of its socket.

use std::time::Duration;

/// A receive buffer that the kernel does not enlarge. The window that it allows is somewhat larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedBuffer {
    pub bytes: u32,
    /// How long connecting took.
    pub round_trip: Duration,
}
