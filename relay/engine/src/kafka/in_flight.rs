//! The records that Kafka has yet to acknowledge, oldest first.
//! A position counts as delivered only when Kafka has everything that precedes it.

use std::collections::VecDeque;

use outbox_model::Lsn;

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
pub struct InFlight {
    entries: VecDeque<Entry>,
    /// The sequence number of the oldest entry. No sequence number is used twice.
    first_sequence: usize,
    bytes: usize,
    pub watermarks: Watermarks,
}

#[derive(Clone, Copy, Default)]
pub struct Watermarks {
    /// Kafka has every event committed before this.
    pub delivered: Lsn,
    /// Kafka has every event up to this, which may be in the middle of a transaction.
    pub acknowledged: Position,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.is_empty() || (self.bytes + bytes <= MAX_BYTES && self.entries.len() < MAX_RECORDS)
    }

    pub fn first_sequence(&self) -> usize {
        self.first_sequence
    }

    pub fn next_sequence(&self) -> usize {
        self.first_sequence.wrapping_add(self.entries.len())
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
        let mark = self
            .entries
            .back_mut()
            .map_or(&mut self.watermarks.delivered, |last| &mut last.completes);
        *mark = lsn.max(*mark);
    }

    /// An outstanding record, with its size.
    pub fn sent(&self, sequence: usize) -> Option<(Position, Route, usize)> {
        let entry = self.entries.get(sequence.wrapping_sub(self.first_sequence))?;
        Some((entry.position, entry.route, entry.bytes))
    }

    /// The commit time of the oldest outstanding record.
    pub fn oldest_commit(&self) -> Option<i64> {
        self.entries.front()?.receipt?.committed
    }

    pub fn acknowledge(&mut self, sequence: usize) -> Option<Receipt> {
        let receipt =
            self.entries.get_mut(sequence.wrapping_sub(self.first_sequence))?.receipt.take();
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.receipt.is_none()) {
            self.first_sequence = self.first_sequence.wrapping_add(1);
            self.bytes -= entry.bytes;
            self.watermarks.acknowledged = entry.position;
            self.watermarks.delivered = self.watermarks.delivered.max(entry.completes);
        }
        receipt
    }

    /// Gives up on all that is outstanding.
    pub fn abandon(&mut self) {
        self.first_sequence = self.next_sequence();
        self.entries.clear();
        self.bytes = 0;
    }
}
