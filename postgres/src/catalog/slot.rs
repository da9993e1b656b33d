//! A replication slot, on the primary or a standby.

use outbox_crds::{Problem, Reason, SlotName};
use serde::Deserialize;

use crate::{Lsn, Result, Session};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Slot {
    /// It is a pgoutput slot of this database.
    pub fits: bool,
    pub active_pid: Option<i32>,
    /// `None` while it is being made.
    pub confirmed: Option<Lsn>,
    /// Why PostgreSQL has given it up.
    pub invalidated: Option<String>,
    pub failover: bool,
    /// It is, or was before a promotion, a copy that PostgreSQL synchronizes.
    pub synced: bool,
    pub(crate) temporary: bool,
    /// WAL since `restart_lsn`, which an open transaction holds back however much is confirmed.
    pub(crate) retained_bytes: i64,
    pub(crate) unconfirmed_bytes: i64,
    /// `None` with no `max_slot_wal_keep_size`, and once the slot is lost. Negative past the limit.
    pub(crate) safe_bytes: Option<i64>,
    pub(crate) idle_seconds: Option<i64>,
}

impl Slot {
    pub async fn read(session: &Session, name: &SlotName) -> Result<Option<Self>> {
        // Later versions have more columns, so those are read by way of JSON.
        let statement = "SELECT coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS fits,
                active_pid, confirmed_flush_lsn AS confirmed, temporary,
                coalesce(newer ->> 'invalidation_reason', CASE WHEN wal_status = 'lost' THEN 'wal_removed' END) AS invalidated,
                (newer ->> 'failover')::bool IS TRUE AS failover, (newer ->> 'synced')::bool IS TRUE AS synced,
                coalesce(head - restart_lsn, 0)::bigint AS retained_bytes,
                coalesce(head - confirmed_flush_lsn, 0)::bigint AS unconfirmed_bytes, safe_wal_size AS safe_bytes,
                extract(epoch FROM now() - (newer ->> 'inactive_since')::timestamptz)::bigint AS idle_seconds
            FROM pg_replication_slots s, to_jsonb(s) newer,
                (SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn() END AS head) wal
            WHERE slot_name = $1";
        session.optional(statement, &[&name.as_str()]).await
    }

    pub fn require_fit(&self, name: &SlotName) -> std::result::Result<(), Problem> {
        if self.fits {
            return Ok(());
        }
        let cause = format!("the slot {name} is not a pgoutput slot of this database");
        Err(Problem::new(Reason::SlotUnusable, cause))
    }

    /// Whether this is what a former primary kept, given where the pipeline's timeline began.
    /// A copy that anyone maintains soon passes that point.
    pub fn is_leftover(&self, timeline_start: Option<Lsn>) -> bool {
        !self.synced && self.confirmed.zip(timeline_start).is_some_and(|(at, start)| at <= start)
    }

    /// Does nothing if there is no such slot, and fails if it is in use.
    pub async fn remove(session: &Session, name: &SlotName) -> Result<()> {
        let statement = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
        session.execute(statement, &[&name.as_str()]).await.map(drop)
    }
}
