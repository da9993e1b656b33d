//! The records that Kafka has yet to acknowledge, oldest first.
//! A position counts as delivered only when Kafka has everything that precedes it.

use std::collections::VecDeque;

use outbox_postgres::Lsn;

use super::{receipts::Receipt, routes::Route};

/// With one event in hand and the producer's copy of it, these keep the relay under 64 MiB.
const MAX_BYTES: usize = 8 << 20;
pub const MAX_RECORDS: usize = 20_000;

/// Where an event stands in the stream: its transaction, and its place in that, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub commit: Lsn,
    pub index: u64,
}

struct Entry {
    position: Position,
    route: Route,
    bytes: usize,
    /// Given up when Kafka acknowledges the record.
    receipt: Option<Receipt>,
    /// What is delivered once this and all before it are.
    completes: Lsn,
}

#[derive(Default)]
pub struct Ledger {
    entries: VecDeque<Entry>,
    /// The ticket of the oldest entry. No ticket is used twice.
    first_ticket: usize,
    bytes: usize,
    pub marks: Marks,
}

#[derive(Clone, Copy, Default)]
pub struct Marks {
    /// Kafka has every event committed before this.
    pub delivered: Lsn,
    /// Kafka has every event up to this, which may be in the middle of a transaction.
    pub acknowledged: Position,
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.is_empty() || (self.bytes + bytes <= MAX_BYTES && self.entries.len() < MAX_RECORDS)
    }

    pub fn first_ticket(&self) -> usize {
        self.first_ticket
    }

    pub fn next_ticket(&self) -> usize {
        self.first_ticket.wrapping_add(self.entries.len())
    }

    pub fn push(&mut self, position: Position, route: Route, bytes: usize, receipt: Receipt) {
        self.bytes += bytes;
        self.entries.push_back(Entry {
            position,
            route,
            bytes,
            receipt: Some(receipt),
            completes: Lsn(0),
        });
    }

    /// Notes that every event committed before `lsn` has been pushed.
    pub fn pass(&mut self, lsn: Lsn) {
        let mark =
            self.entries.back_mut().map_or(&mut self.marks.delivered, |last| &mut last.completes);
        *mark = lsn.max(*mark);
    }

    /// An outstanding record, with its size.
    pub fn sent(&self, ticket: usize) -> Option<(Position, Route, usize)> {
        let entry = self.entries.get(ticket.wrapping_sub(self.first_ticket))?;
        Some((entry.position, entry.route, entry.bytes))
    }

    /// The commit time of the oldest outstanding record.
    pub fn oldest_commit(&self) -> Option<i64> {
        self.entries.front()?.receipt?.committed
    }

    pub fn acknowledge(&mut self, ticket: usize) -> Option<Receipt> {
        let receipt = self.entries.get_mut(ticket.wrapping_sub(self.first_ticket))?.receipt.take();
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.receipt.is_none()) {
            self.first_ticket = self.first_ticket.wrapping_add(1);
            self.bytes -= entry.bytes;
            self.marks.acknowledged = entry.position;
            self.marks.delivered = self.marks.delivered.max(entry.completes);
        }
        receipt
    }

    /// Gives up on all that is outstanding.
    pub fn abandon(&mut self) {
        self.first_ticket = self.next_ticket();
        self.entries.clear();
        self.bytes = 0;
    }
}
