//! The slot and the standbys, and what a crash or a failover leaves of them.

use std::time::Instant;

use outbox_model::{History, Lsn, Snapshot};
use outbox_wire::{Error, Result, SqlState};

use super::{Change, Postgres, position, records_before};

const PAGE_BYTES: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Slot {
    pub confirmed: Lsn,
    /// What a crash leaves of `confirmed`.
    pub(super) saved: Lsn,
    pub is_invalid: bool,
    /// Someone other than the relay has made or moved it, so it may be ahead of the row.
    pub is_foreign: bool,
    /// It looks whole, and its WAL is gone.
    pub is_unreadable: bool,
    /// A partition was added while it was made, so it leaves out all rows.
    pub is_blind: bool,
    pub(super) synced: bool,
}

impl Slot {
    pub(super) fn new(start: Lsn) -> Self {
        Self {
            confirmed: start,
            saved: start,
            is_invalid: false,
            is_foreign: false,
            is_unreadable: false,
            is_blind: false,
            synced: false,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Standby {
    pub(super) flushed: Lsn,
    pub(super) copy: Option<Slot>,
    pub away_until: Instant,
}

impl Postgres {
    /// Gives where a new slot starts, and a snapshot of exactly the commits before that, visible or not.
    pub fn make_slot(&mut self, is_temporary: bool) -> Result<(Lsn, Snapshot)> {
        if !is_temporary && self.slot.is_some() {
            return Err(Error::server(SqlState::new("42710"), "the slot exists"));
        }
        self.write(Change::Other);
        if !is_temporary {
            self.slot = Some(Slot::new(self.head()));
        }
        Ok((self.head(), self.snapshot(|open| !open.has_committed)))
    }

    pub fn remove_slot(&mut self) -> Result<()> {
        self.require_idle_slot().map(|()| self.slot = None)
    }

    pub fn require_idle_slot(&self) -> Result<()> {
        match self.backends.sender {
            Some(_) => Err(Error::server(SqlState::new("55006"), "the slot is active")),
            None => Ok(()),
        }
    }

    pub(super) fn replicate(&mut self) {
        let run = &self.run;
        for standby in &mut self.standbys {
            if !run.one_in(self.setup.standby_pace) || run.now() < standby.away_until {
                continue;
            }
            let had = records_before(standby.flushed);
            let end = position(self.flushed - run.below(2) * run.below(self.flushed - had + 1));
            // What is sent may end with a page, in the middle of a record.
            let page = Lsn(end.0 - end.0 % PAGE_BYTES);
            standby.flushed = standby.flushed.max(if run.one_in(3) { page } else { end });
            let whole = position(records_before(standby.flushed));
            if self.setup.copies_slot && self.slot.is_none_or(|slot| slot.confirmed <= whole) {
                standby.copy = self.slot;
            }
        }
    }

    /// Brings them back, and ends their lagging.
    pub fn heal_standbys(&mut self) {
        self.setup.standby_pace = 2;
        self.standbys.iter_mut().for_each(|standby| standby.away_until = self.run.now());
    }

    pub fn crash(&mut self) {
        self.restart(self.flushed);
        if let Some(slot) = self.slot.as_mut().filter(|slot| slot.saved < slot.confirmed) {
            slot.confirmed = slot.saved;
            self.run.cover("the slot goes backwards");
        }
    }

    /// Promotes a standby, which if events wait for one is the most advanced. The rest are rewound to it.
    pub fn fail_over(&mut self) {
        let [first, second] = self.standbys;
        let prefers_first = match self.setup.waits() {
            false => self.run.one_in(2),
            true => first.flushed >= second.flushed,
        };
        let (promoted, other) = if prefers_first { (first, second) } else { (second, first) };
        let fork = position(records_before(promoted.flushed));
        self.restart(records_before(fork));

        // A standby that is far behind may not have reached the present timeline.
        self.ancestors.push((self.timeline, Lsn(u64::MAX)));
        let left = self.ancestors.partition_point(|(_, end)| *end <= fork);
        self.ancestors.truncate(left + 1);
        self.ancestors[left].1 = fork;
        self.timeline += 1;

        // Patroni's copies are not marked as synchronized.
        let synced = !self.run.one_in(4);
        self.slot = promoted.copy.map(|copy| Slot { saved: copy.confirmed, synced, ..copy });
        self.run.cover(match self.slot {
            Some(_) => "a failover keeps the slot",
            None => "a failover loses the slot",
        });
        // A slot is copied once the standby has the WAL up to its position, and the row's write comes after that.
        let delivered = self.row().delivered;
        if let Some(slot) = self.slot.as_mut().filter(|slot| Some(slot.confirmed) > delivered)
            && !self.setup.holds_stream
        {
            slot.is_foreign = true;
            self.run.cover("a slot's copy is ahead of the row");
        }
        let copy = other.copy.filter(|copy| copy.confirmed <= fork);
        self.standbys = [
            Standby { flushed: other.flushed.min(fork), copy, ..other },
            Standby { flushed: fork, copy: None, away_until: self.run.within(5000) },
        ];
    }

    pub fn history(&self) -> History {
        let lines =
            self.ancestors.iter().map(|(id, end)| format!("{id}\t{end}\tno recovery target\n"));
        History::new(self.timeline, self.flushed(), &String::from_iter(lines))
    }
}
