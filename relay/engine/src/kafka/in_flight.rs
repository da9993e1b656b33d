//! The records that Kafka has yet to acknowledge, oldest first.
//! A position counts as delivered only when Kafka has everything that precedes it.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

use outbox_model::Lsn;

use super::{receipts::Receipt, routes::Route};

/// However small they are, each takes memory here and in the producer.
pub const MAX_RECORDS: usize = 20_000;

/// Where an event stands in the stream: its transaction, and its place in that, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub commit: Lsn,
    pub index: u64,
}

#[derive(Clone, Copy)]
pub struct Sent {
    pub position: Position,
    pub route: Route,
    pub bytes: usize,
    pub at: Instant,
}

struct Entry {
    sent: Sent,
    /// Given up when Kafka acknowledges the record.
    receipt: Option<Receipt>,
    /// What is delivered once this and all before it are.
    completes: Lsn,
}

impl Entry {
    fn acknowledge(&mut self) -> Option<(Receipt, usize)> {
        Some((self.receipt.take()?, self.sent.bytes))
    }
}

#[derive(Default)]
pub struct InFlight {
    entries: VecDeque<Entry>,
    /// The sequence number of the oldest entry. No sequence number is used twice.
    first_sequence: usize,
    bytes: usize,
    unacknowledged_bytes: usize,
    /// Past the watermark, and acknowledged to a producer that has been given up.
    acknowledged_early: BTreeSet<Position>,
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

    /// `admits` says whether so many bytes may be on their way in all.
    pub fn has_room(&self, bytes: usize, admits: impl FnOnce(usize) -> bool) -> bool {
        self.is_empty() || (self.entries.len() < MAX_RECORDS && admits(self.bytes + bytes))
    }

    pub fn unacknowledged_bytes(&self) -> usize {
        self.unacknowledged_bytes
    }

    pub fn was_acknowledged_early(&mut self, position: Position) -> bool {
        if self.acknowledged_early.last().is_some_and(|last| *last <= self.watermarks.acknowledged)
        {
            self.acknowledged_early.clear();
        }
        self.acknowledged_early.contains(&position)
    }

    pub fn first_sequence(&self) -> usize {
        self.first_sequence
    }

    pub fn next_sequence(&self) -> usize {
        self.first_sequence.wrapping_add(self.entries.len())
    }

    pub fn push(&mut self, sent: Sent, receipt: Receipt) {
        self.bytes += sent.bytes;
        self.unacknowledged_bytes += sent.bytes;
        self.entries.push_back(Entry { sent, receipt: Some(receipt), completes: Lsn(0) });
    }

    /// Notes that every event committed before `lsn` has been pushed.
    pub fn pass(&mut self, lsn: Lsn) {
        let mark = self
            .entries
            .back_mut()
            .map_or(&mut self.watermarks.delivered, |last| &mut last.completes);
        *mark = lsn.max(*mark);
    }

    pub fn sent(&self, sequence: usize) -> Option<Sent> {
        Some(self.entries.get(sequence.wrapping_sub(self.first_sequence))?.sent)
    }

    pub fn oldest(&self) -> Option<Sent> {
        self.sent(self.first_sequence)
    }

    /// The commit time of the oldest outstanding record.
    pub fn oldest_commit(&self) -> Option<i64> {
        self.entries.front()?.receipt?.committed
    }

    pub fn acknowledge(&mut self, sequence: usize) -> Option<Receipt> {
        let (receipt, bytes) =
            self.entries.get_mut(sequence.wrapping_sub(self.first_sequence))?.acknowledge()?;
        self.unacknowledged_bytes -= bytes;
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.receipt.is_none()) {
            self.first_sequence = self.first_sequence.wrapping_add(1);
            self.bytes -= entry.sent.bytes;
            self.watermarks.acknowledged = entry.sent.position;
            self.watermarks.delivered = self.watermarks.delivered.max(entry.completes);
        }
        Some(receipt)
    }

    /// Gives up on all that is outstanding. `keeps_acknowledged` unless a transaction takes that with it.
    pub fn abandon(&mut self, keeps_acknowledged: bool) {
        self.first_sequence = self.next_sequence();
        let acknowledged =
            self.entries.drain(..).filter(|entry| keeps_acknowledged && entry.receipt.is_none());
        self.acknowledged_early.extend(acknowledged.map(|entry| entry.sent.position));
        self.acknowledged_early.retain(|position| *position > self.watermarks.acknowledged);
        while self.acknowledged_early.len() > 2 * MAX_RECORDS {
            self.acknowledged_early.pop_last();
        }
        (self.bytes, self.unacknowledged_bytes) = (0, 0);
    }

    /// For a stream that may number the events of the transactions up to `commit` in another way.
    pub fn forget_indexes(&mut self, commit: Lsn) {
        if self.watermarks.acknowledged.commit <= commit {
            self.watermarks.acknowledged.index = 0;
            self.acknowledged_early.retain(|position| position.commit > commit);
        }
    }

    /// For a source whose positions are not those of the last.
    pub fn rewind(&mut self) {
        self.watermarks = Watermarks::default();
        self.acknowledged_early.clear();
    }
}
