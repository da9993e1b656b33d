//! The WAL sender, which writes pgoutput's bytes.

use std::collections::VecDeque;

use outbox_postgres::Lsn;

use super::{Change, Commit, Postgres, position, records_before, sample::TABLE};
use crate::{
    core::pgoutput::write,
    simulator::{application::COLUMNS, setup::PREFIX},
};

pub struct Sender {
    /// The record that it reads next.
    next: usize,
    /// It passes over the commits before this.
    from: Lsn,
    has_described: bool,
    /// What has reached the client, and outlasts the server.
    pub arrived: VecDeque<Vec<u8>>,
}

impl Sender {
    /// `None` if the slot cannot be read. Where it is past `from`, the stream starts there without a word.
    pub fn start(postgres: &mut Postgres<'_>, pid: i32, from: Lsn) -> Option<Self> {
        let confirmed = postgres.slot.filter(|slot| !slot.is_invalid)?.confirmed;
        postgres.backends.sender = Some(pid);
        let (next, from) = (records_before(confirmed), from.max(confirmed));
        Some(Self { next, from, has_described: false, arrived: VecDeque::new() })
    }

    /// Sends some of what it may, whether or not that is visible.
    pub fn send(&mut self, postgres: &Postgres<'_>) {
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

    fn decode(&mut self, postgres: &Postgres<'_>) {
        let (Commit { xid, micros, change }, Lsn(start)) =
            (&postgres.wal[self.next], position(self.next));
        self.has_described &= !matches!(change, Change::Publication);
        let ids = if let Change::Events(ids) = change { &ids[..] } else { &[] };
        let mut events =
            ids.iter().map(|id| postgres.events[*id]).filter(|event| !event.left_out).peekable();
        if events.peek().is_none() && !postgres.setup.sends_empty_transactions {
            return;
        }
        self.arrived.push_back(write::begin_at(start, *micros, *xid as u32));
        for event in events {
            let values = event.values();
            if event.is_message() {
                let members =
                    COLUMNS.iter().zip(values).map(|(name, value)| format!("{name:?}: {value:?}"));
                let content = format!("{{{}}}", Vec::from_iter(members).join(", "));
                self.arrived.push_back(write::message(PREFIX, &content));
            } else {
                if !std::mem::replace(&mut self.has_described, true) {
                    self.arrived.push_back(write::relation(TABLE, &COLUMNS));
                }
                self.arrived.push_back(write::insert(
                    TABLE,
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

impl Postgres<'_> {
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
