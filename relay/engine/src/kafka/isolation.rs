//! Which records go by themselves, so that a failure names its record and harms no other.

use std::collections::BTreeSet;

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
    /// The records that Kafka has refused, alone or with their batch.
    refused: BTreeSet<Position>,
    /// A record that Kafka would neither take nor refuse. It goes by a producer that gives up, and so learns why.
    pub stuck: Option<Position>,
}

impl Isolation {
    pub fn require(&mut self, position: Position) {
        if self.refused.len() >= MAX_RECORDS {
            self.refused.clear();
        }
        self.refused.insert(position);
    }

    pub fn is_required(&self, position: Position) -> bool {
        self.stuck == Some(position) || self.refused.contains(&position)
    }

    /// Notes that the record at `position` is acknowledged, or will not be sent.
    pub fn settle(&mut self, position: Position) {
        self.refused.remove(&position);
        self.stuck.take_if(|stuck| *stuck == position);
    }
}
