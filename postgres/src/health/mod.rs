//! The two questions that delivery itself does not answer. The judging is pure.

pub(crate) mod failover;
pub(crate) mod wal;
