//! The standbys, as the primary sees them.

use crate::{Lsn, Platform, Synchronous};
use outbox_crds::{Problem, Reason};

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

impl Standby {
    /// The name of Neon's storage in `synchronous_standby_names`. A commit is safe once that has it.
    pub const NEON_STORAGE: &str = "walproposer";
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
    pub platform: Option<Platform>,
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
