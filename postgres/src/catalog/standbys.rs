//! The standbys, as the primary sees them.

use serde::Deserialize;

use crate::{Lsn, Result, Session};

#[derive(Clone, Debug, Deserialize)]
pub struct Standby {
    pub name: String,
    /// `None` if it has no slot and the role is not in `pg_read_all_stats`.
    pub flushed: Option<Lsn>,
}

impl Standby {
    /// Those connected now. Logical consumers have a database, and archivers replay nothing.
    pub async fn all(session: &Session) -> Result<Vec<Self>> {
        let statement = "SELECT r.application_name AS name, coalesce(r.flush_lsn, s.restart_lsn) AS flushed
            FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
            LEFT JOIN pg_replication_slots s ON s.active_pid = r.pid
            WHERE a.datid IS NULL AND (r.state IS NULL OR r.replay_lsn IS NOT NULL)
                AND r.application_name !~ '^(pg_receivewal|pg_basebackup|barman_|wal-g)' ORDER BY 1";
        session.rows(statement, &[]).await
    }
}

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
