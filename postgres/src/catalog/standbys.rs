//! The standbys, as the primary sees them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use serde::Deserialize;
use tokio_postgres::types::PgLsn;

use super::Synchronous;
use crate::{Lsn, Result, Session};

/// Run hundreds of times a second, so it reads only shared memory, and joins nothing. The views over these
/// functions would copy the status of every backend.
const POSITIONS: &str = "SELECT 'sender', pid, state, flush_lsn, replay_lsn IS NOT NULL
    FROM pg_stat_get_wal_senders()
    UNION ALL SELECT 'slot', active_pid, slot_name::text, coalesce(confirmed_flush_lsn, restart_lsn), datoid IS NULL
    FROM pg_get_replication_slots()
    UNION ALL SELECT 'server', NULL, current_setting('synchronous_standby_names'), pg_current_wal_flush_lsn(), false";
/// Names are read again this often, in case a process id has been used twice.
const NAMES_LAST: Duration = Duration::from_secs(30);
/// How long a new WAL sender may take to acquire its slot.
const STARTUP: Duration = Duration::from_secs(2);

/// A client of a WAL sender.
#[derive(Clone, Debug, Default)]
pub struct Standby {
    pub name: String,
    /// `None` if it has no slot and the role is not in `pg_read_all_stats`.
    pub flushed: Option<Lsn>,
    /// False for logical consumers and WAL archivers, which `synchronous_standby_names` may list all the same.
    pub is_promotable: bool,
    /// It is known not to have reached the end of the WAL since it connected.
    pub is_catching_up: bool,
}

/// The primary's replication at one moment.
#[derive(Clone, Debug, Default)]
pub struct Replication {
    /// How far the primary has flushed its WAL.
    pub end: Lsn,
    pub connected: Vec<Standby>,
    pub synchronous: Option<Synchronous>,
    /// The physical slots that keep WAL for a standby that is not connected.
    pub inactive_slots: Vec<String>,
    /// Our own, quoted for SQL.
    pub role: String,
}

impl Replication {
    pub fn promotable(&self) -> impl Iterator<Item = &Standby> {
        self.connected.iter().filter(|standby| standby.is_promotable)
    }

    /// Those that can release a commit now, under `synchronous`.
    pub fn candidates(&self, synchronous: &Synchronous) -> Vec<&Standby> {
        let priority = |standby: &Standby| synchronous.priority(&standby.name);
        let mut listed = Vec::from_iter(self.connected.iter().filter(|it| !it.is_catching_up));
        listed.retain(|standby| priority(standby).is_some());
        if !synchronous.is_any {
            listed.sort_by_key(|standby| priority(standby));
            listed.truncate(synchronous.count);
        }
        listed
    }

    /// The statement that lets our role read every standby's position.
    pub fn grant(&self) -> String {
        format!("GRANT pg_read_all_stats TO {}", self.role)
    }

    /// What to say if `wait: Auto` passes over a standby because its position cannot be read.
    pub fn hidden(&self) -> Option<Problem> {
        let mut hidden = match &self.synchronous {
            Some(synchronous) => self.candidates(synchronous),
            None if self.promotable().any(|standby| standby.flushed.is_some()) => return None,
            None => self.promotable().collect(),
        };
        hidden.retain(|standby| standby.flushed.is_none());
        let names = Vec::from_iter(hidden.iter().map(|standby| &standby.name));
        (!names.is_empty()).then(|| {
            let cause = format!(
                "events do not wait for the standbys {names:?}, whose positions the role may not read"
            );
            Problem::new(Reason::PhantomsPossible, cause)
                .with_remedy(format!("Run: {}", self.grant()))
        })
    }
}

/// Reads [`Replication`] cheaply, by remembering who is behind each WAL sender.
#[derive(Default)]
pub struct ReplicationReader {
    clients: HashMap<i32, Client>,
    /// When each WAL sender was first seen.
    arrivals: HashMap<i32, Instant>,
    role: String,
    named_at: Option<Instant>,
}

#[derive(Deserialize)]
struct Client {
    name: String,
    is_logical: bool,
    has_archiver_name: bool,
}

impl ReplicationReader {
    pub async fn read(&mut self, session: &Session) -> Result<Replication> {
        let (mut replication, now) = (Replication::default(), Instant::now());
        let (mut senders, mut slots) = (Vec::new(), HashMap::new());
        for row in session.prepared(POSITIONS).await? {
            let (pid, text): (Option<i32>, Option<String>) = (row.try_get(1)?, row.try_get(2)?);
            let position = row.try_get::<_, Option<PgLsn>>(3)?.map(|lsn| Lsn(lsn.into()));
            // A sender's client replays WAL, or a slot is physical.
            let is_physical: bool = row.try_get(4)?;
            match (row.try_get(0)?, pid) {
                ("sender", Some(pid)) => senders.push((pid, text, position, is_physical)),
                ("slot", Some(pid)) => slots.extend(position.map(|position| (pid, position))),
                ("slot", None) if is_physical && position.is_some() => {
                    replication.inactive_slots.extend(text);
                }
                ("server", _) => {
                    replication.synchronous = text.as_deref().and_then(Synchronous::parse);
                    replication.end = position.unwrap_or_default();
                }
                _ => {}
            }
        }
        self.identify(session, senders.iter().map(|sender| sender.0).collect(), now).await?;
        replication.role.clone_from(&self.role);
        for (pid, state, flushed, replays) in senders {
            let Some(client) = self.clients.get(&pid) else { continue };
            // Without pg_read_all_stats, a sender shows nothing but its process id.
            let is_hidden = state.is_none();
            let flushed = if is_hidden { slots.get(&pid).copied() } else { flushed };
            // One that is about to take its slot must not pass for one that has none.
            let may_take_slot = (client.is_logical || !replication.inactive_slots.is_empty())
                && self.arrivals.get(&pid).is_some_and(|arrival| now - *arrival < STARTUP);
            if flushed.is_some() || (is_hidden && !may_take_slot) {
                replication.connected.push(Standby {
                    name: client.name.clone(),
                    flushed,
                    is_promotable: !client.is_logical
                        && !client.has_archiver_name
                        && (is_hidden || replays),
                    is_catching_up: state.is_some_and(|state| state == "catchup"),
                });
            }
        }
        Ok(replication)
    }

    /// Asks `pg_stat_activity` who the clients are, if one is new.
    async fn identify(&mut self, session: &Session, pids: Vec<i32>, now: Instant) -> Result<()> {
        if pids.iter().all(|pid| self.clients.contains_key(pid))
            && self.named_at.is_some_and(|named_at| now - named_at < NAMES_LAST)
        {
            return Ok(());
        }
        let expression = "json_build_array(quote_ident(current_user), (
            SELECT coalesce(json_object_agg(pid, json_build_object(
                'name', application_name, 'is_logical', datid IS NOT NULL,
                'has_archiver_name', application_name ~ '^(pg_receivewal|pg_basebackup|barman_|wal-g)')), '{}')
            FROM pg_stat_activity WHERE pid = ANY ($1)))";
        (self.role, self.clients) = session.value(expression, &[&pids]).await?;
        let arrival = |pid: i32| (pid, self.arrivals.get(&pid).copied().unwrap_or(now));
        self.arrivals = pids.into_iter().map(arrival).collect();
        self.named_at = Some(now);
        Ok(())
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
