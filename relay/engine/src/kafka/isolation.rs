//! Which records go by themselves, so that a failure names its record and harms no other.

use std::collections::BTreeMap;

use super::{
    Position,
    in_flight::MAX_RECORDS,
    limits::{Objection, Traits},
};

/// The one record that is on its way.
pub struct IsolatedSend {
    pub position: Position,
    pub traits: Traits,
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

    /// Notes that the record at `position` is acknowledged, or will not be sent.
    pub fn settle(&mut self, position: Position) {
        self.refused.remove(&position);
        self.stuck.take_if(|stuck| *stuck == position);
    }
}
