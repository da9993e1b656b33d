//! The server's settings, the role's rights, and the transactions that hold things back.

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_model::{OpenWriters, Platform, Slot, Synchronous, Writer};
use outbox_wire::{Result, Session};
use serde::Deserialize;

use super::platform::PLATFORM;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Server {
    pub(crate) now: jiff::Timestamp,
    /// Quoted for SQL, like `database`.
    pub(crate) role: String,
    pub(crate) database: String,
    pub(crate) may_create: bool,
    /// The relay's role, quoted, if it is known to lack `REPLICATION`.
    pub(crate) denied_replication: Option<String>,
    /// Whether the role may create in the state schema; `None` if there is no such schema.
    pub(crate) state_schema: Option<bool>,
    /// The same for the schema of the outbox table.
    pub(crate) table_schema: Option<bool>,
    pub(crate) platform: Option<Platform>,
    pub(crate) wal_level: String,
    pub(crate) free_slots: i64,
    pub(crate) free_senders: i64,
    pub(crate) wal_cap_bytes: Option<i64>,
    pub(crate) slot_idle_limit_seconds: Option<i64>,
    pub(crate) synchronized_standby_slots: Option<String>,
    pub tracks_commit_time: bool,
}

impl Server {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let may_create_in =
            "SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
            FROM pg_namespace WHERE nspname";
        let statement = format!(
            "SELECT now(), quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
                has_database_privilege(current_database(), 'CREATE') AS may_create,
                (SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = coalesce($3::text, current_user)
                    AND NOT (rolreplication OR rolsuper) AND ({PLATFORM}) IS NULL) AS denied_replication,
                ({may_create_in} = $1) AS state_schema, ({may_create_in} = $2) AS table_schema,
                {PLATFORM} AS platform, current_setting('wal_level') AS wal_level,
                current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
                current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_get_wal_senders()) AS free_senders,
                nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1) AS wal_cap_bytes,
                (SELECT nullif(setting::bigint, 0) FROM pg_settings
                 WHERE name = 'idle_replication_slot_timeout') AS slot_idle_limit_seconds,
                current_setting('synchronized_standby_slots', true) AS synchronized_standby_slots,
                current_setting('track_commit_timestamp')::bool AS tracks_commit_time"
        );
        let table_schema = pipeline.table.as_ref().map(|table| table.schema.as_str());
        session
            .row(&statement, &[&pipeline.state_schema.as_str(), &table_schema, &session.acts_for()])
            .await
    }

    pub(crate) fn require_logical(&self) -> std::result::Result<(), Problem> {
        if self.wal_level == "logical" {
            return Ok(());
        }
        let reason = Reason::WalLevelNotLogical;
        let remedy = self.platform.map_or(reason.remedy(), Platform::wal_level_remedy);
        Err(Problem::new(reason, format!("wal_level is {}", self.wal_level)).with_remedy(remedy))
    }

    /// A warning if the pipeline has taken the last slot or WAL sender, or is about to.
    pub fn last_slot_taken(&self, slot: Option<&Slot>) -> Option<Problem> {
        let is_streaming = slot.is_some_and(|slot| slot.active_pid.is_some());
        let what = if self.free_slots <= i64::from(slot.is_none()) {
            "slot that max_replication_slots"
        } else if self.free_senders <= i64::from(!is_streaming) {
            "WAL sender that max_wal_senders"
        } else {
            return None;
        };
        Some(Problem::new(
            Reason::LastSlotTaken,
            format!("the pipeline takes the last {what} allows"),
        ))
    }
}

/// Fails if commits would wait for the relay, and so for Kafka.
pub async fn refuse_synchronous(session: &Session) -> Result<()> {
    let settings =
        "ARRAY[current_setting('synchronous_standby_names'), current_setting('application_name')]";
    let [names, relay]: [String; 2] = session.value(settings, &[]).await?;
    if takes_in(&names, &relay) {
        let cause = format!("synchronous_standby_names is {names:?}, which takes in the relay");
        return Err(Problem::new(Reason::SynchronousStandby, cause).into());
    }
    Ok(())
}

fn takes_in(synchronous_standby_names: &str, application_name: &str) -> bool {
    let standbys = Synchronous::parse(synchronous_standby_names);
    standbys.and_then(|it| it.priority(application_name)).is_some()
}

/// The oldest, unless it is known to have begun within the last second.
pub async fn oldest_writer(session: &Session) -> Result<Option<Writer>> {
    let statement = "SELECT pid, coalesce(name, '') AS name, coalesce(database, '') AS database,
            coalesce(role, '') AS role
        FROM (SELECT pid, application_name, datname, usename, backend_xid, xact_start FROM pg_stat_activity
              WHERE backend_xid IS NOT NULL AND pid <> pg_backend_pid()
              UNION ALL SELECT NULL, gid, database, owner, transaction, prepared FROM pg_prepared_xacts)
            AS writers (pid, name, database, role, xid, began)
        WHERE (began > now() - interval '1s') IS NOT TRUE ORDER BY age(xid) DESC LIMIT 1";
    session.optional(statement, &[]).await
}

/// A transaction keeps its locks until it is visible. Of its ids, the oldest is that of the whole.
pub async fn open_writers(session: &Session, relations: &[u32]) -> Result<OpenWriters> {
    let locks = "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
        SELECT ARRAY(SELECT DISTINCT ON (relation, virtualtransaction) json_build_array(relation::bigint, xid::text::bigint)
            FROM locks JOIN (SELECT virtualtransaction, transactionid AS xid FROM locks
                WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock') writers USING (virtualtransaction)
            WHERE locktype = 'relation' AND relation = ANY ($1)
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
            ORDER BY relation, virtualtransaction, age(xid) DESC)";
    let locks = session.value(locks, &[&relations]).await?;
    Ok(OpenWriters { locks, lsn: session.value("pg_current_wal_insert_lsn()", &[]).await? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_or_our_own_name_would_make_the_relay_synchronous() {
        let refused = |names| takes_in(names, "outbox-relay");
        for names in ["*", "ANY 1 (*)", "a, \"*\"", "FIRST 2 (a, \"Outbox-Relay\")"] {
            assert!(refused(names), "{names}");
        }
        for names in ["", "a,b", "ANY 1 (\"outbox-relay-2\", b)"] {
            assert!(!refused(names), "{names}");
        }
    }
}
