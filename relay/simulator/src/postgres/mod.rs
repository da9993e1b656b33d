//! A primary: its WAL, its transactions, and what the relay keeps in it. All that is durable is in the WAL,
//! so whatever cuts that short takes rows, dead letters and the pipeline's row back together.

mod catalog;
mod connection;
mod copies;
mod sender;
mod tenants;

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use outbox_crds::TableName;
use outbox_model::{DeliveredRows, Lsn, NewSlot, Progress, Report, TablePrint, Task};

use self::{catalog::CatalogVersion, connection::Backends, copies::Standby, tenants::Altered};
pub use self::{
    catalog::{TABLE, is_visible, leaf_of},
    connection::Connection,
    copies::Slot,
    sender::Sender,
    tenants::{Alteration, TENANTS, name},
};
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
    State(Box<State>),
    /// Parks an event, or with `false` removes its dead letter.
    DeadLetter(usize, bool),
    Delete(usize),
    /// Adds an empty partition.
    Partition,
    /// `VACUUM FULL`.
    Rewrite,
    /// Takes the table out of the publication, or puts it back.
    Publication,
    Other,
}

/// The pipeline's row, its open tasks and its proofs.
#[derive(Clone, Default)]
pub struct State {
    pub progress: Progress,
    pub report: Option<Report>,
    pub epoch: i64,
    pub heartbeat_at: Duration,
    pub tasks: Vec<Task>,
    pub proofs: BTreeMap<TableName, DeliveredRows>,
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
    pub alters_tenant: Option<(u32, Alteration)>,
    pub has_committed: bool,
}

pub struct Postgres {
    run: Rc<Run>,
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
    altered: Vec<Altered>,
    /// The last of each table, which is costly to make.
    prints: BTreeMap<u32, (CatalogVersion, TablePrint)>,
    pub slot: Option<Slot>,
    pub standbys: [Standby; 2],
    pub backends: Backends,
    pub down_until: Instant,
    /// Until then, the WAL sender says nothing.
    pub silent_until: Instant,
    /// Until then, every answer is slow in coming.
    pub slow_until: Instant,
    /// Until then, the slot's WAL cannot be read.
    pub unreadable_until: Instant,
    /// Until then, someone has the table locked.
    pub locked_until: Instant,
    /// Someone does so between the relay's last look at the slot and its next stream.
    pub advances_slot_before_stream: bool,
    /// A slot is being made.
    pub is_making_slot: bool,
}

fn position(record: usize) -> Lsn {
    Lsn(FIRST_POSITION + record as u64 * RECORD_BYTES)
}

/// How many whole records lie before `end`.
fn records_before(end: Lsn) -> usize {
    ((end.0 - FIRST_POSITION) / RECORD_BYTES) as usize
}

impl Postgres {
    /// The pipeline is provisioned, and every standby has that.
    pub fn new(run: Rc<Run>, setup: Setup) -> Self {
        let fingerprint = catalog::first_fingerprint(&setup);
        let progress = Progress { fingerprint: Some(fingerprint), ..Progress::default() };
        let state = State { progress, ..State::default() };
        let standby = Standby { flushed: position(1), copy: None, away_until: run.now() };
        Self {
            setup,
            events: Vec::new(),
            running: Vec::new(),
            next_xid: 2,
            wal: vec![Commit { xid: 1, micros: 0, change: Change::State(state.into()) }],
            flushed: 1,
            lost: Vec::new(),
            timeline: 1,
            ancestors: Vec::new(),
            alterations: 0,
            altered: Vec::new(),
            prints: BTreeMap::new(),
            slot: setup.adopts.then(|| Slot { is_foreign: true, ..Slot::new(position(1)) }),
            standbys: [standby; 2],
            backends: Backends::default(),
            down_until: run.now(),
            silent_until: run.now(),
            slow_until: run.now(),
            unreadable_until: run.now(),
            locked_until: run.now(),
            advances_slot_before_stream: false,
            is_making_slot: false,
            run,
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

    pub fn flushed_on_standbys(&self) -> Lsn {
        self.standbys.iter().map(|standby| standby.flushed).fold(self.flushed(), Lsn::min)
    }

    /// That of the table.
    pub fn file(&self) -> u32 {
        self.wal.iter().filter(|commit| matches!(commit.change, Change::Rewrite)).count() as u32
    }

    fn states(&self) -> impl DoubleEndedIterator<Item = &State> {
        self.wal.iter().filter_map(|commit| match &commit.change {
            Change::State(state) => Some(&**state),
            _ => None,
        })
    }

    pub fn state(&self) -> &State {
        self.states().next_back().expect("no failover goes back before the first")
    }

    pub fn row(&self) -> &Progress {
        &self.state().progress
    }

    pub fn update(&mut self, change: impl FnOnce(&mut State)) {
        let mut state = self.state().clone();
        change(&mut state);
        self.write(Change::State(state.into()));
    }

    /// Where the first slot that was fit for use began.
    pub fn first_slot(&self) -> Option<Lsn> {
        self.states().find_map(|state| match state.progress.new_slot()? {
            NewSlot::Made(start) => Some(*start),
            NewSlot::Begun(_) => None,
        })
    }

    /// Whether the transaction has committed for all to see.
    pub fn sees(&self, event: &Event) -> bool {
        event.commit().is_some() && self.running.iter().all(|open| open.xid != event.xid)
    }

    /// Whether the WAL has the commit of `xid` at `commit`.
    pub fn has_commit(&self, commit: Lsn, xid: u32) -> bool {
        self.wal.get(records_before(commit)).is_some_and(|found| found.xid == u64::from(xid))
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
        let is_published = match event.table() {
            TABLE => self.is_published() || event.is_message(),
            tenant => {
                let mut earlier = self.running[writer].events.iter().map(|id| &self.events[*id]);
                self.tenant_at(tenant, self.wal.len()).entry.is_some()
                    && !earlier.any(|row| row.table() == tenant && row.left_out)
            }
        };
        let left_out = event.detour.is_some() || !is_published;
        if left_out {
            self.run.cover("a row is left out of the stream");
        }
        self.running[writer].events.push(event.id);
        let turn = self.events.iter().filter(|earlier| earlier.key == event.key).count();
        self.events.push(Event { left_out, turn, ..event });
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
                self.run.cover("another event's commit reuses a position");
            }
        }
        if let Some((table, alteration)) = open.alters_tenant {
            self.run.log(format_args!(
                "postgres: commits at {head}: {alteration:?} of {}",
                name(table)
            ));
            self.altered.push(Altered { record: self.wal.len(), xid: open.xid, table, alteration });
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
        match change {
            Change::DeadLetter(id, is_parked) => self.events[id].is_parked = is_parked,
            Change::Delete(id) => self.events[id].is_deleted = true,
            _ => {}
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
        for (record, commit) in (records..self.wal.len()).zip(self.wal.drain(records..)).rev() {
            match commit.change {
                Change::Events(ids) => {
                    self.lost.push(position(record));
                    ids.into_iter().for_each(|id| self.events[id].fate = Fate::Lost);
                }
                Change::DeadLetter(id, is_parked) => self.events[id].is_parked = !is_parked,
                Change::Delete(id) => self.events[id].is_deleted = false,
                Change::Publication => self.alterations -= 1,
                _ => {}
            }
        }
        self.altered.retain(|altered| altered.record < records);
        // Transaction ids are used again, as positions are.
        self.next_xid = self.wal.iter().map(|commit| commit.xid + 1).max().unwrap_or_default();
        self.flushed = records;
        self.backends.end_all();
        self.down_until = self.run.within(2000);
    }
}
