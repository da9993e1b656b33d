//! Concurrent writers of events. Each locks a key before it writes an event for it.

use std::{fmt, time::Instant};

use outbox_model::Lsn;
use outbox_wire::Frame;

use super::{
    postgres::{Alteration, Postgres, TABLE, TENANTS},
    run::Run,
    setup::Setup,
};

pub const COLUMNS: [&str; 4] = ["id", "aggregate_type", "aggregate_id", "payload"];
/// Kafka refuses a value that starts with this.
pub const POISON: &str = "!";
/// The topics' `max.message.bytes`.
pub const MAX_RECORD_BYTES: usize = 600;
/// A payload of this size is larger than a batch.
pub const LARGE_BYTES: usize = 300;
pub const ROW_KEYS: usize = 4;
/// Rows and messages share no key, since a task may send the rows first.
const MESSAGE_KEYS: usize = 2;
/// Rows that come by a [`Detour`] may come late, so they share no key with others.
const DETOUR_KEY: usize = 99;
/// A tenant's keys are its OID times this, and the next.
const TENANT_KEYS: usize = 100;
const WRITERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    InvalidTopic,
    RefusedByKafka,
    TooLarge,
}

/// A way into the table that the stream does not show. Each such row has a partition of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detour {
    Attached,
    Unlogged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Open,
    Committed(Lsn, Instant),
    RolledBack,
    /// Committed, and then undone by a crash or a failover.
    Lost,
}

/// Its id is its place among all events, which for one key is also their order.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub id: usize,
    pub key: usize,
    /// How many events of its key came before it.
    pub turn: usize,
    pub flaw: Option<Flaw>,
    pub is_large: bool,
    pub xid: u64,
    pub detour: Option<Detour>,
    pub is_deleted: bool,
    /// The stream lacks it: it came by a detour, or while the publication lacked the table.
    pub left_out: bool,
    pub is_parked: bool,
    pub fate: Fate,
}

impl Event {
    pub fn new(id: usize, key: usize, xid: u64) -> Self {
        Self {
            id,
            key,
            turn: 0,
            flaw: None,
            is_large: false,
            xid,
            detour: None,
            is_deleted: false,
            left_out: false,
            is_parked: false,
            fate: Fate::Open,
        }
    }

    pub fn is_message(&self) -> bool {
        (ROW_KEYS..ROW_KEYS + MESSAGE_KEYS).contains(&self.key)
    }

    /// That of a message is the first.
    pub fn table(&self) -> u32 {
        TABLE.max((self.key / TENANT_KEYS) as u32)
    }

    pub fn commit(&self) -> Option<Lsn> {
        let Fate::Committed(position, _) = self.fate else { return None };
        Some(position)
    }

    /// Those of [`COLUMNS`].
    pub fn values(&self) -> [String; 4] {
        let topic =
            if self.flaw == Some(Flaw::InvalidTopic) { "?" } else { ["a", "b"][self.key % 2] };
        let payload = if self.flaw == Some(Flaw::RefusedByKafka) { POISON } else { "p" };
        let payload = payload.repeat(match self.flaw {
            Some(Flaw::TooLarge) => MAX_RECORD_BYTES + self.id % 7,
            _ if self.is_large => LARGE_BYTES,
            _ => 1,
        });
        [self.id.to_string(), topic.into(), self.key.to_string(), payload]
    }

    /// As a query gives it.
    pub fn data_row(&self) -> Frame {
        let mut body = (COLUMNS.len() as u16).to_be_bytes().to_vec();
        for value in self.values() {
            body.extend((value.len() as u32).to_be_bytes());
            body.extend(value.as_bytes());
        }
        Frame::new(b'D', &body)
    }

    /// As a logical message holds it.
    pub fn json(&self) -> String {
        let members =
            COLUMNS.iter().zip(self.values()).map(|(name, value)| format!("{name:?}: {value:?}"));
        format!("{{{}}}", Vec::from_iter(members).join(", "))
    }
}

/// Takes one transaction a step further. Without `begins`, it only ends those that are open.
pub fn step(run: &Run, setup: &Setup, postgres: &mut Postgres, begins: bool) {
    if !postgres.is_up() || (begins && !run.one_in(setup.application_pace)) {
        return;
    }
    let writer = run.below(WRITERS.max(postgres.running.len()));
    let Some(open) = postgres.running.get(writer) else {
        if begins {
            let writer = postgres.begin();
            (0..=run.below(2)).for_each(|_| write(run, setup, postgres, writer));
        }
        return;
    };
    if open.has_committed {
        postgres.end(writer);
    } else if open.alters_publication || open.alters_tenant.is_some() || !begins || !run.one_in(4) {
        postgres.commit(writer, !run.one_in(5));
        // Otherwise it is in the WAL and not yet visible, as when it waits for a synchronous standby.
        if !run.one_in(3) {
            postgres.end(writer);
        }
    } else if run.one_in(3) {
        postgres.end(writer);
    } else {
        write(run, setup, postgres, writer);
    }
}

/// Begins a transaction that brings a row by `detour`.
pub fn begin_detour(postgres: &mut Postgres, detour: Detour) {
    let writer = postgres.begin();
    let event = Event::new(postgres.events.len(), DETOUR_KEY, postgres.running[writer].xid);
    postgres.insert(writer, Event { detour: Some(detour), ..event });
}

/// Begins a transaction that makes a table, and may fill it. Gives false if none is left to make.
pub fn begin_tenant(run: &Run, setup: &Setup, postgres: &mut Postgres) -> bool {
    let is_new =
        |table: &u32| !postgres.tenant(*table).exists && !postgres.tenant(*table).was_dropped;
    let Some(table) = TENANTS.into_iter().find(is_new) else { return false };
    let Some(writer) = postgres.alter_tenant(table, Alteration::Create) else { return false };
    (0..run.below(6))
        .for_each(|_| write_to(run, setup, postgres, writer, key_of(table) + run.below(2)));
    true
}

/// The first of a tenant's.
pub fn key_of(table: u32) -> usize {
    table as usize * TENANT_KEYS
}

fn write(run: &Run, setup: &Setup, postgres: &mut Postgres, writer: usize) {
    let tenant =
        (setup.has_tenants && !run.one_in(3)).then(|| run.pick(&TENANTS)).filter(|table| {
            postgres.tenant(*table).exists
                && postgres.open_alteration(*table) != Some(Alteration::Drop)
        });
    let key = match tenant {
        Some(table) => key_of(table) + run.below(2),
        None => run.below(ROW_KEYS + if setup.has_messages { MESSAGE_KEYS } else { 0 }),
    };
    write_to(run, setup, postgres, writer, key);
}

fn write_to(run: &Run, setup: &Setup, postgres: &mut Postgres, writer: usize, key: usize) {
    let xid = postgres.running[writer].xid;
    let locked =
        postgres.running.iter().filter(|open| open.xid != xid).flat_map(|open| &open.events);
    if locked.map(|id| postgres.events[*id].key).all(|locked| locked != key) {
        let flaws = [Flaw::InvalidTopic, Flaw::RefusedByKafka, Flaw::TooLarge];
        let event = Event {
            flaw: run.one_in(setup.bad_events).then(|| run.pick(&flaws)),
            is_large: run.one_in(12),
            ..Event::new(postgres.events.len(), key, xid)
        };
        postgres.insert(writer, event);
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_message() { "message" } else { "row" };
        write!(f, "event {} (a {kind} with key {}", self.id, self.key)?;
        self.flaw.iter().try_for_each(|flaw| write!(f, ", {flaw:?}"))?;
        self.detour.iter().try_for_each(|detour| write!(f, ", {detour:?}"))?;
        f.write_str(if self.left_out { ", left out)" } else { ")" })
    }
}
