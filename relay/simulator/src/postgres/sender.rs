//! The WAL sender, which writes pgoutput's bytes.

use std::collections::VecDeque;

use outbox_model::Lsn;
use outbox_wire::{Error, Result, SqlState, pgoutput::write};

use super::{Change, Commit, Postgres, Slot, TABLE, name, position, records_before};
use crate::{
    application::{COLUMNS, Event},
    setup::PREFIX,
};

pub struct Sender {
    /// The record that it reads next.
    next: usize,
    /// It passes over the commits before this.
    from: Lsn,
    described: Vec<u32>,
    is_blind: bool,
    /// The tables that it takes for unpublished, since it has met a writer from before their `ADD TABLE`.
    stale: Vec<u32>,
    /// What has reached the client, and outlasts the server.
    pub arrived: VecDeque<Vec<u8>>,
}

impl Sender {
    /// Where the slot is past `from`, the stream starts there without a word.
    pub fn start(postgres: &mut Postgres, pid: i32, from: Lsn) -> Result<Self> {
        postgres.require_idle_slot()?;
        let flushed = postgres.flushed();
        if let Some(slot) = &mut postgres.slot
            && std::mem::take(&mut postgres.advances_slot_before_stream)
        {
            (slot.confirmed, slot.is_foreign) = (flushed, true);
        }
        let refusal = |code| Error::server(code, "the slot cannot be read");
        let Slot { confirmed, is_blind, .. } = match postgres.slot {
            None => return Err(refusal(SqlState::UNDEFINED_OBJECT)),
            Some(slot) if slot.is_invalid => {
                return Err(refusal(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE));
            }
            Some(slot) if slot.is_unreadable || postgres.run.now() < postgres.unreadable_until => {
                return Err(refusal(SqlState::UNDEFINED_FILE));
            }
            Some(slot) => slot,
        };
        postgres.backends.sender = Some(pid);
        let (next, from) = (records_before(confirmed), from.max(confirmed));
        Ok(Self {
            next,
            from,
            is_blind,
            described: Vec::new(),
            stale: Vec::new(),
            arrived: VecDeque::new(),
        })
    }

    /// Sends some of what it may, whether or not that is visible.
    pub fn send(&mut self, postgres: &Postgres) {
        let end = records_before(postgres.released());
        if self.next >= end || postgres.run.now() < postgres.silent_until {
            return;
        }
        let enough = postgres.run.pick(&[1, 8, 40]);
        while self.next < end && self.arrived.len() < enough {
            if position(self.next) >= self.from {
                self.decode(postgres);
            }
            self.next += 1;
        }
        if self.next == end || postgres.run.one_in(2) {
            self.arrived.push_back(write::keepalive(position(self.next).0));
        }
    }

    /// Whether it has yet to read any write of the row that stored `delivered`.
    pub fn is_short_of_write(&self, postgres: &Postgres, delivered: Lsn) -> bool {
        let stores = |commit: &Commit| matches!(&commit.change, Change::State(state) if state.progress.delivered >= Some(delivered));
        delivered != Lsn(0) && !postgres.wal.iter().take(self.next).rev().any(stores)
    }

    pub fn answer_ping(&mut self, postgres: &Postgres) {
        if self.arrived.is_empty() && postgres.run.now() >= postgres.silent_until {
            self.arrived.push_back(write::keepalive(position(self.next).0));
        }
    }

    fn decode(&mut self, postgres: &Postgres) {
        let (Commit { xid, micros, change }, Lsn(start)) =
            (&postgres.wal[self.next], position(self.next));
        if matches!(change, Change::Publication) {
            self.described.clear();
        }
        let ids = if let Change::Events(ids) = change { &ids[..] } else { &[] };
        for table in
            ids.iter().map(|id| &postgres.events[*id]).filter(|it| it.left_out).map(Event::table)
        {
            if table != TABLE
                && postgres.tenant_at(table, self.next).entry.is_some()
                && postgres.run.one_in(2)
            {
                postgres.run.cover("a sender takes a new table for unpublished");
                self.stale.push(table);
            }
        }
        let is_hidden = |row: &Event| self.is_blind || self.stale.contains(&row.table());
        let is_streamed =
            |event: &Event| !event.left_out && (event.is_message() || !is_hidden(event));
        let mut events = ids.iter().map(|id| postgres.events[*id]).filter(is_streamed).peekable();
        if events.peek().is_none() && !postgres.setup.sends_empty_transactions {
            return;
        }
        self.arrived.push_back(write::begin_at(start, *micros, *xid as u32));
        for event in events {
            let values = event.values();
            if event.is_message() {
                self.arrived.push_back(write::message(PREFIX, &event.json()));
            } else {
                let table = event.table();
                if !self.described.contains(&table) {
                    self.described.push(table);
                    self.arrived.push_back(write::relation_in(
                        name(table).schema.as_str(),
                        table,
                        &COLUMNS,
                    ));
                }
                self.arrived.push_back(write::insert(
                    table,
                    &values.each_ref().map(|value| Some(&**value)),
                ));
            }
            if postgres.run.one_in(10) {
                self.arrived.push_back(write::keepalive(start));
            }
        }
        self.arrived.push_back(write::commit(position(self.next + 1).0));
    }
}

impl Postgres {
    /// How far a sender may go.
    pub fn released(&self) -> Lsn {
        let awaited = self.standbys.iter().filter(|_| self.setup.holds_stream);
        awaited.map(|standby| standby.flushed).min().unwrap_or(self.flushed())
    }

    /// Any position is taken, except a lower one.
    pub fn confirm(&mut self, position: Lsn) {
        self.slot.iter_mut().for_each(|slot| slot.confirmed = slot.confirmed.max(position));
    }
}
