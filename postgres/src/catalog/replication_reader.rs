//! Reads the standbys' positions cheaply enough to do it hundreds of times a second.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outbox_model::{Lsn, Platform, Replication, Standby, Synchronous};
use outbox_wire::{Result, Session};
use serde::Deserialize;
use tokio_postgres::{Row, types::PgLsn};

use super::platform::PLATFORM;

/// Reads only shared memory, and joins nothing. The views over these functions would copy the status of every
/// backend.
const EVERYTHING: &str = "SELECT 'sender', pid, state, flush_lsn, replay_lsn IS NOT NULL
    FROM pg_stat_get_wal_senders()
    UNION ALL SELECT 'slot', active_pid, slot_name::text, coalesce(confirmed_flush_lsn, restart_lsn), datoid IS NULL
    FROM pg_get_replication_slots()
    UNION ALL SELECT 'server', NULL, current_setting('synchronous_standby_names'), pg_current_wal_flush_lsn(), false";
/// How long after [`EVERYTHING`] one of the next two will do. They run hundreds of times a second.
const EVERYTHING_LASTS: Duration = Duration::from_millis(100);
const SENDER_POSITIONS: &str =
    "SELECT pid, flush_lsn, pg_current_wal_flush_lsn() FROM pg_stat_get_wal_senders()";
/// For a role that is not in `pg_read_all_stats`.
const SLOT_POSITIONS: &str =
    "SELECT active_pid, coalesce(confirmed_flush_lsn, restart_lsn), pg_current_wal_flush_lsn()
    FROM pg_get_replication_slots()";
/// Names are read again this often, in case a process id has been used twice.
const NAMES_LAST: Duration = Duration::from_secs(30);
/// How long a new WAL sender may take to acquire its slot.
const STARTUP: Duration = Duration::from_secs(2);
/// Neon's storage is known by this slot. Its WAL sender is not in `pg_stat_activity`.
const NEON_STORAGE_SLOT: &str = "wal_proposer_slot";

/// Remembers what seldom changes, such as who is behind each WAL sender.
#[derive(Default)]
pub struct ReplicationReader {
    clients: HashMap<i32, SenderClient>,
    /// When each WAL sender was first seen.
    arrivals: HashMap<i32, Instant>,
    role: String,
    platform: Option<Platform>,
    named_at: Option<Instant>,
    last: Option<Reading>,
}

struct Reading {
    replication: Replication,
    /// The WAL sender of each of `replication.connected`.
    pids: Vec<i32>,
    /// The statement that gives their positions.
    positions: &'static str,
    read_at: Instant,
}

impl Reading {
    /// Reads only the positions again. Gives false if a standby has left.
    async fn update(&mut self, session: &Session) -> Result<bool> {
        let mut positions = HashMap::<i32, Lsn>::new();
        let rows = session.prepared(self.positions).await?;
        for row in &rows {
            positions.extend(row.try_get::<_, Option<i32>>(0)?.zip(lsn(row, 1)?));
            self.replication.end = lsn(row, 2)?.unwrap_or_default();
        }
        for (pid, standby) in self.pids.iter().zip(&mut self.replication.connected) {
            if standby.flushed.is_some() != positions.contains_key(pid) {
                return Ok(false);
            }
            standby.flushed = positions.get(pid).copied();
        }
        Ok(!rows.is_empty())
    }
}

fn lsn(row: &Row, column: usize) -> Result<Option<Lsn>> {
    Ok(row.try_get::<_, Option<PgLsn>>(column)?.map(|lsn| Lsn(lsn.into())))
}

#[derive(Deserialize)]
struct SenderClient {
    name: String,
    is_logical: bool,
    has_archiver_name: bool,
}

impl ReplicationReader {
    pub async fn read(&mut self, session: &Session) -> Result<Replication> {
        let mut recent = self.last.take().filter(|last| last.read_at.elapsed() < EVERYTHING_LASTS);
        if let Some(reading) = &mut recent
            && !reading.update(session).await?
        {
            recent = None;
        }
        let reading = match recent {
            Some(reading) => reading,
            None => self.read_everything(session).await?,
        };
        Ok(self.last.insert(reading).replication.clone())
    }

    async fn read_everything(&mut self, session: &Session) -> Result<Reading> {
        let (mut replication, now) = (Replication::default(), Instant::now());
        let (mut senders, mut slots) = (Vec::new(), HashMap::new());
        let mut neon_storage = None;
        for row in session.prepared(EVERYTHING).await? {
            let (pid, text): (Option<i32>, Option<String>) = (row.try_get(1)?, row.try_get(2)?);
            let position = lsn(&row, 3)?;
            // A sender's client replays WAL, or a slot is physical.
            let is_physical: bool = row.try_get(4)?;
            match (row.try_get(0)?, pid) {
                ("sender", Some(pid)) => senders.push((pid, text, position, is_physical)),
                ("slot", Some(pid)) => {
                    slots.extend(position.map(|position| (pid, position)));
                    if text.as_deref() == Some(NEON_STORAGE_SLOT) {
                        neon_storage = Some(pid);
                    }
                }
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
        let clients =
            senders.iter().map(|sender| sender.0).filter(|pid| Some(*pid) != neon_storage);
        self.identify(session, clients.collect(), now).await?;
        replication.role.clone_from(&self.role);
        replication.platform = self.platform;
        let sees_senders = senders.iter().any(|(_, state, ..)| state.is_some());
        let positions = if sees_senders { SENDER_POSITIONS } else { SLOT_POSITIONS };
        let mut pids = Vec::new();
        for (pid, state, flushed, replays) in senders {
            // Without pg_read_all_stats, a sender shows nothing but its process id.
            let is_hidden = state.is_none();
            let flushed = if is_hidden { slots.get(&pid).copied() } else { flushed };
            if Some(pid) == neon_storage {
                pids.push(pid);
                let name = Standby::NEON_STORAGE.into();
                replication.connected.push(Standby { name, flushed, ..Standby::default() });
                continue;
            }
            let Some(client) = self.clients.get(&pid) else { continue };
            // One that is about to take its slot must not pass for one that has none.
            let may_take_slot = (client.is_logical || !replication.inactive_slots.is_empty())
                && self.arrivals.get(&pid).is_some_and(|arrival| now - *arrival < STARTUP);
            if flushed.is_some() || (is_hidden && !may_take_slot) {
                pids.push(pid);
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
        Ok(Reading { replication, pids, positions, read_at: now })
    }

    /// Asks `pg_stat_activity` who the clients are, if one is new.
    async fn identify(&mut self, session: &Session, pids: Vec<i32>, now: Instant) -> Result<()> {
        if pids.iter().all(|pid| self.clients.contains_key(pid))
            && self.named_at.is_some_and(|named_at| now - named_at < NAMES_LAST)
        {
            return Ok(());
        }
        let expression = format!("json_build_array(quote_ident(current_user), {PLATFORM}, (
            SELECT coalesce(json_object_agg(pid, json_build_object(
                'name', application_name, 'is_logical', datid IS NOT NULL,
                'has_archiver_name', application_name ~ '^(pg_receivewal|pg_basebackup|barman_|wal-g)')), '{{}}')
            FROM pg_stat_activity WHERE pid = ANY ($1)))");
        (self.role, self.platform, self.clients) = session.value(&expression, &[&pids]).await?;
        let arrival = |pid: i32| (pid, self.arrivals.get(&pid).copied().unwrap_or(now));
        self.arrivals = pids.into_iter().map(arrival).collect();
        self.named_at = Some(now);
        Ok(())
    }
}
