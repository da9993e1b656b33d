//! When PostgreSQL's standbys have enough of the WAL for an event to be sent.

mod lag;
mod quorum;

pub use self::quorum::Quorum;
