//! Which records go by themselves, so that a failure names its record and harms no other.

use std::collections::BTreeMap;

use super::{
    Position,
    in_flight::MAX_RECORDS,
    limits::{Objection, Traits},
};

/// No service hangs up on a record for its size unless it is larger than this.
const LARGE_BYTES: usize = 256 << 10;

/// The one record that is on its way.
pub struct IsolatedSend {
    pub position: Position,
    pub traits: Traits,
    /// Of its batch, with the value as it was sent.
    pub bytes: usize,
    /// The text completes a sentence about the event.
    pub refusal: Option<(Objection, String)>,
}

#[derive(Default)]
pub struct Isolation {
    pub current: Option<IsolatedSend>,
    /// The records that Kafka has refused, alone or with their batch, and for what each time.
    refused: BTreeMap<Position, Vec<Objection>>,
    /// A record that Kafka would neither take nor refuse. It goes by a producer that gives up, and so learns why.
    pub stuck: Option<Position>,
    /// A broker has hung up on a large record, as some do in place of refusing it.
    has_met_hang_up: bool,
    /// The size of the largest record that Kafka has taken uncompressed.
    largest_taken: usize,
    pub is_compressed: bool,
}

impl Isolation {
    pub fn require(&mut self, position: Position, objection: Objection) {
        if self.refused.len() >= MAX_RECORDS {
            self.refused.clear();
        }
        let objections = self.refused.entry(position).or_default();
        match objections.contains(&objection) || objection == Objection::Other {
            true => *objections = vec![Objection::Other],
            false => objections.push(objection),
        }
    }

    /// A record that `is_clear_of` what its batch was refused for may go in a batch once more.
    pub fn is_required(&self, position: Position, is_clear_of: impl Fn(Objection) -> bool) -> bool {
        self.stuck == Some(position)
            || self
                .refused
                .get(&position)
                .is_some_and(|objections| !objections.iter().copied().all(is_clear_of))
    }

    /// `bytes` is the size of a record that is on its way.
    pub fn holds_large_record(&self, bytes: usize) -> bool {
        self.current.is_some() && bytes > self.largest_taken.max(LARGE_BYTES)
    }

    /// Judges a hang-up on a record of this size, and remembers one that the size explains.
    pub fn blames_size_for_hang_up(&mut self, bytes: usize) -> bool {
        self.has_met_hang_up |= self.holds_large_record(bytes);
        self.holds_large_record(bytes)
    }

    /// Spares a record that may meet the same fate the stalls that showed the first to be stuck.
    pub fn expect_hang_up(&mut self, position: Position, bytes: usize) {
        if self.has_met_hang_up && bytes > self.largest_taken.max(LARGE_BYTES) {
            self.stuck = Some(position);
        }
    }

    /// Notes that the record at `position` is acknowledged.
    pub fn settle(&mut self, position: Position, bytes: usize) {
        if !self.is_compressed {
            self.largest_taken = self.largest_taken.max(bytes);
        }
        self.refused.remove(&position);
        self.stuck.take_if(|stuck| *stuck == position);
    }
}

#[cfg(test)]
mod tests {
    use outbox_records::Record;

    use super::*;

    #[test]
    fn a_hang_up_is_blamed_only_on_a_lone_record_larger_than_any_that_was_taken() {
        let (position, headers) = (Position::default(), &Default::default());
        let record = Record {
            topic: "t",
            id: b"",
            key: None,
            value: None,
            subject: None,
            timestamp: None,
            partition: None,
            headers,
        };
        let mut isolation = Isolation::default();
        assert!(!isolation.blames_size_for_hang_up(1 << 20));
        isolation.current = Some(IsolatedSend {
            position,
            traits: Traits::of(&record, false),
            bytes: 0,
            refusal: None,
        });
        assert!(!isolation.blames_size_for_hang_up(LARGE_BYTES));
        isolation.settle(position, 900_000);
        assert!(!isolation.blames_size_for_hang_up(300_000));
        assert!(isolation.blames_size_for_hang_up(1 << 20));
    }
}
