//! SQL about transaction ids.

use outbox_model::Snapshot;

/// The first transaction that the statement's snapshot cannot see, as a `bigint`.
pub(crate) const NEXT_XID: &str =
    "(SELECT greatest(pg_snapshot_xmin(s), pg_snapshot_xmax(s))::text::bigint
    FROM pg_current_snapshot() s)";

/// The 32-bit transaction id of a visible row, in 64 bits.
pub(crate) fn widened(xid: &str) -> String {
    format!("{NEXT_XID} - (({NEXT_XID} - {xid}::text::bigint) & 4294967295)")
}

/// What [`widened`] gives, where `next` is [`NEXT_XID`] or later.
pub(crate) fn widen(xid: u32, next: u64) -> u64 {
    next.saturating_sub((next as u32).wrapping_sub(xid).into())
}

/// Holds if `snapshot` does not see the top-level transaction `tx`, an `xid8`. An index on that serves it.
pub(crate) fn hides(snapshot: &Snapshot, tx: &str) -> String {
    format!("{tx} >= '{}' AND NOT pg_visible_in_snapshot({tx}, '{snapshot}')", snapshot.xmin)
}
