//! The standbys that PostgreSQL itself makes a slot wait for.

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
