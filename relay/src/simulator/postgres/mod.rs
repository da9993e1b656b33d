//! A primary: its WAL, its transactions, and what the relay keeps in it. All that is durable is in the WAL,
//! so whatever cuts that short takes rows, dead letters and the pipeline's row back together.

mod connection;
mod copies;
mod sample;
mod sender;

use std::time::Instant;

use outbox_postgres::{
    Lsn,
    catalog::Sample,
    state::{Progress, Task},
};

use self::{connection::Backends, copies::Standby};
pub use self::{connection::Connection, copies::Slot, sample::is_visible, sender::Sender};
use super::{
    application::{Event, Fate},
    run::Run,
    setup::Setup,
};

/// All records have this size, so that after a fork each position is used again. Some span two pages.
const RECORD_BYTES: u64 = 120;
const FIRST_POSITION: u64 = 1 << 25;

pub enum Change {
    Events(Vec<usize>),
    Row(Box<Progress>),
    Letter(usize),
    /// Takes the table out of the publication, or puts it back.
    Publication,
    Other,
}

struct Commit {
    xid: u64,
    micros: u64,
    change: Change,
}

/// A transaction that no snapshot sees yet.
#[derive(Default)]
pub struct Open {
    pub xid: u64,
    pub events: Vec<usize>,
    pub alters_publication: bool,
    pub has_committed: bool,
}

pub struct Postgres<'a> {
    run: &'a Run,
    setup: Setup,
    pub events: Vec<Event>,
    pub running: Vec<Open>,
    next_xid: u64,
    wal: Vec<Commit>,
    /// How many records are on disk.
    flushed: usize,
    /// The positions of the commits of events that were lost.
    lost: Vec<Lsn>,
    timeline: u32,
    /// Each earlier timeline, and where it was left.
    ancestors: Vec<(u32, Lsn)>,
    /// How many changes to the publication the WAL has. An odd number leaves the table out.
    alterations: usize,
    /// What a sample shows after so many of them.
    catalog: (usize, Sample),
    pub slot: Option<Slot>,
    pub standbys: [Standby; 2],
    pub tasks: Vec<Task>,
    pub backends: Backends,
    pub down_until: Instant,
    /// Until then, the WAL sender says nothing.
    pub silent_until: Instant,
}

fn position(record: usize) -> Lsn {
    Lsn(FIRST_POSITION + record as u64 * RECORD_BYTES)
}

/// How many whole records lie before `end`.
fn records_before(end: Lsn) -> usize {
    ((end.0 - FIRST_POSITION) / RECORD_BYTES) as usize
}

impl<'a> Postgres<'a> {
    /// The pipeline is provisioned, and every standby has that.
    pub fn new(run: &'a Run, setup: Setup) -> Self {
        let catalog = sample::catalog(&setup, 0);
        let row =
            Progress { fingerprint: Some(catalog.fingerprint.clone()), ..Progress::default() };
        let standby = Standby { flushed: position(1), copy: None, away_until: run.now() };
        Self {
            run,
            setup,
            events: Vec::new(),
            running: Vec::new(),
            next_xid: 2,
            wal: vec![Commit { xid: 1, micros: 0, change: Change::Row(row.into()) }],
            flushed: 1,
            lost: Vec::new(),
            timeline: 1,
            ancestors: Vec::new(),
            alterations: 0,
            catalog: (0, catalog),
            slot: setup.adopts.then(|| Slot { is_foreign: true, ..Slot::new(position(1)) }),
            standbys: [standby; 2],
            tasks: Vec::new(),
            backends: Backends::default(),
            down_until: run.now(),
            silent_until: run.now(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.run.now() >= self.down_until
    }

    pub fn head(&self) -> Lsn {
        position(self.wal.len())
    }

    pub fn flushed(&self) -> Lsn {
        position(self.flushed)
    }

    pub fn row(&self) -> &Progress {
        let rows = self.wal.iter().rev().find_map(|commit| match &commit.change {
            Change::Row(progress) => Some(progress),
            _ => None,
        });
        rows.expect("no failover goes back before the first")
    }

    pub fn is_published(&self) -> bool {
        self.alterations.is_multiple_of(2)
    }

    /// Gives its place in `running`.
    pub fn begin(&mut self) -> usize {
        self.running.push(Open { xid: self.next_xid, ..Open::default() });
        self.next_xid += 1;
        self.running.len() - 1
    }

    pub fn insert(&mut self, writer: usize, event: Event) {
        let left_out = !self.is_published() && !event.is_message();
        if left_out {
            self.run.see("a row is left out of the stream");
        }
        self.running[writer].events.push(event.id);
        self.events.push(Event { left_out, ..event });
    }

    /// Begins a transaction that takes the table out or puts it back, unless another has the lock.
    pub fn alter_publication(&mut self) -> bool {
        let is_free = self.is_up() && !self.is_in_flux();
        if is_free {
            let writer = self.begin();
            self.running[writer].alters_publication = true;
        }
        is_free
    }

    pub fn is_in_flux(&self) -> bool {
        self.running.iter().any(|open| open.alters_publication)
    }

    /// Writes the commit record. The transaction is visible after [`Postgres::end`].
    pub fn commit(&mut self, writer: usize, flushes: bool) {
        let (head, open) = (self.head(), &mut self.running[writer]);
        open.has_committed = true;
        for id in &open.events {
            self.events[*id].fate = Fate::Committed(head, self.run.now());
            self.run.log(format_args!("postgres: commits at {head}: {}", self.events[*id]));
            if self.lost.contains(&head) {
                self.run.see("another event's commit reuses a position");
            }
        }
        let (xid, change) = match open.alters_publication {
            true => (open.xid, Change::Publication),
            false => (open.xid, Change::Events(open.events.clone())),
        };
        self.append(xid, change, flushes);
    }

    /// Rolls back, unless the transaction has committed.
    pub fn end(&mut self, writer: usize) {
        let open = self.running.remove(writer);
        if !open.has_committed {
            open.events.iter().for_each(|id| self.events[*id].fate = Fate::RolledBack);
        }
    }

    /// A transaction of one statement.
    pub fn write(&mut self, change: Change) {
        self.next_xid += 1;
        self.append(self.next_xid - 1, change, true);
    }

    fn append(&mut self, xid: u64, change: Change, flushes: bool) {
        if let Change::Publication = change {
            self.alterations += 1;
            let (head, has_table) = (self.head(), self.is_published());
            self.run.log(format_args!("postgres: commits at {head}: published is {has_table}"));
        }
        if let Change::Letter(id) = change {
            self.events[id].is_parked = true;
        }
        self.wal.push(Commit { xid, micros: self.run.elapsed().as_micros() as u64, change });
        if flushes {
            self.flushed = self.wal.len();
        }
    }

    /// What the server and its standbys do unasked.
    pub fn step(&mut self) {
        if !self.is_up() {
            return;
        }
        match self.run.below(24) {
            0..6 => self.flushed = self.wal.len(),
            6 => self.write(Change::Other),
            7 => self.slot.iter_mut().for_each(|slot| slot.saved = slot.confirmed),
            _ => {}
        }
        self.replicate();
    }

    /// Stops at once, and comes up again with the first `records` of the WAL.
    fn restart(&mut self, records: usize) {
        self.run.log(format_args!("postgres: restarts at {}", position(records)));
        while !self.running.is_empty() {
            self.end(0);
        }
        for (record, commit) in (records..).zip(self.wal.drain(records..)) {
            match commit.change {
                Change::Events(ids) => {
                    self.lost.push(position(record));
                    ids.into_iter().for_each(|id| self.events[id].fate = Fate::Lost);
                }
                Change::Letter(id) => self.events[id].is_parked = false,
                Change::Publication => self.alterations -= 1,
                _ => {}
            }
        }
        // Transaction ids are used again, as positions are.
        self.next_xid = self.wal.iter().map(|commit| commit.xid + 1).max().unwrap_or_default();
        self.flushed = records;
        self.backends.end_all();
        self.down_until = self.run.within(2000);
    }
}
