//! The standbys, as their physical slots show them.

use outbox_model::Lsn;
use outbox_wire::{Result, Session};

/// The slots in `synchronized_standby_slots` that no standby is using, or that have not reached `end`.
/// A failover slot waits for each.
pub async fn awaited_standbys(session: &Session, end: Lsn) -> Result<Vec<String>> {
    let expression = r#"ARRAY(SELECT name FROM
        unnest(string_to_array(lower(current_setting('synchronized_standby_slots', true)), ',')) listed,
        btrim(listed, ' "') name
        WHERE NOT EXISTS (SELECT FROM pg_replication_slots
            WHERE slot_name = name AND active AND restart_lsn >= $1::text::pg_lsn))"#;
    session.value(expression, &[&end.to_string()]).await
}

/// How far this server's WAL is on disk, and how far every standby has it that could copy a slot. No way of
/// copying one works without a physical slot, so with none of those the two are the same.
pub async fn flushed_here_and_on_standbys(session: &Session) -> Result<(Lsn, Lsn)> {
    let both = "SELECT json_build_array(here, least(here,
        (SELECT min(restart_lsn) FROM pg_get_replication_slots() WHERE datoid IS NULL))) FROM pg_current_wal_flush_lsn() here";
    session.value(both, &[]).await
}
