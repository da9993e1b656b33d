//! Turns the pages of one cursor into acknowledged records.

use std::collections::BTreeMap;

use outbox_crds::Problem;
use outbox_model::Lsn;
use outbox_records::Origin;
use outbox_wire::Frame;

use crate::{
    kafka::{KafkaSink, Position},
    ports::Environment,
    stream::{Event, RelationMapper},
};

pub(super) struct PageSender<'a, E: Environment> {
    mapper: RelationMapper,
    sink: KafkaSink<'a, E>,
    /// How many rows came before the page in hand.
    earlier_rows: u64,
    /// What is wrong with each bad event of that page.
    bad: BTreeMap<Position, String>,
}

impl<'a, E: Environment> PageSender<'a, E> {
    pub fn new(mapper: RelationMapper, sink: KafkaSink<'a, E>) -> Self {
        Self { mapper, sink, earlier_rows: 0, bad: BTreeMap::new() }
    }

    /// Returns once each row is acknowledged or bad, and gives what is wrong with the bad ones. After a failure it
    /// is given the same page again, and goes on from the first row that is neither.
    pub async fn deliver(&mut self, rows: &[Frame]) -> Result<Vec<String>, Problem> {
        self.sink.prepare().await?;
        self.sink.parts().0.begin();
        let acknowledged = self.sink.dispatcher().acknowledged();
        for (row, index) in rows.iter().zip(self.earlier_rows + 1..) {
            let position = Position { commit: Lsn(0), index };
            if position <= acknowledged || self.bad.contains_key(&position) {
                continue;
            }
            let origin = Origin::Table { resend: Some("replay") };
            let event = Event { bytes: row.body(), oversize: row.oversize(), origin, position };
            let sent = self.sink.send(|dispatcher, producer, now| {
                self.mapper.offer(event, (dispatcher, producer), now)
            });
            if let Some(letter) = sent.await? {
                self.bad.insert(position, letter.reason);
            }
        }
        self.sink.drain().await?;
        self.earlier_rows += rows.len() as u64;
        Ok(std::mem::take(&mut self.bad).into_values().collect())
    }
}
