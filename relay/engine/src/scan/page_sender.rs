//! Turns the pages of one scan into acknowledged records. A failure of Kafka repeats only what it left in doubt.

use std::collections::BTreeSet;

use outbox_crds::{Pipeline, Problem};
use outbox_model::{DeadLetter, Lsn, StreamColumn, Table};
use outbox_records::Origin;
use outbox_wire::{Frame, pgoutput::Encoding};

use crate::{
    kafka::{KafkaSink, Position},
    ports::{Clock, Environment},
    stream::{Event, RelationMapper},
};

/// The next page is read, and the heartbeat has its turn, after this many rows.
const ROWS_PER_TURN: usize = 256;

pub(crate) struct PageSender {
    pub mapper: RelationMapper,
    origin: Origin,
    /// How many rows came before the page in hand.
    earlier_rows: u64,
    /// The index of the row to offer next. `None` at the start of a page, and after a failure.
    next: Option<usize>,
    /// The bad events of that page which have been dealt with.
    passed: BTreeSet<usize>,
}

impl PageSender {
    /// `resend` is the value of the header `outbox-resend`.
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        resend: Option<&'static str>,
    ) -> Result<Self, Problem> {
        let columns = StreamColumn::all(table);
        Ok(Self {
            mapper: RelationMapper::new(
                &pipeline.spec.record,
                &columns,
                Encoding::DataRow,
                Some(table),
            )?,
            origin: Origin::Table { resend },
            earlier_rows: 0,
            next: None,
            passed: BTreeSet::new(),
        })
    }

    /// Gives the next bad event of `rows`, or `None` once Kafka has all that were not [passed](Self::pass).
    /// Until then, it must be given the same page again.
    pub async fn send<E: Environment>(
        &mut self,
        sink: &mut KafkaSink<'_, E>,
        clock: &E::Clock,
        rows: &[Frame],
    ) -> Result<Option<DeadLetter>, Problem> {
        let from = self.next.take();
        if from.is_none() {
            sink.prepare().await?;
            sink.parts().0.begin();
        }
        for (index, row) in rows.iter().enumerate().skip(from.unwrap_or(0)) {
            let position = Position { commit: Lsn(0), index: self.earlier_rows + index as u64 + 1 };
            if position <= sink.dispatcher().acknowledged() || self.passed.contains(&index) {
                continue;
            }
            let event = Event {
                bytes: row.body(),
                oversize: row.oversize(),
                origin: self.origin,
                position,
            };
            let sent = sink.send(|dispatcher, producer, now| {
                self.mapper.offer(event, (dispatcher, producer), now)
            });
            if let Some(letter) = sent.await? {
                self.next = Some(index);
                return Ok(Some(letter));
            }
            if (index + 1).is_multiple_of(ROWS_PER_TURN) {
                clock.yield_now().await;
            }
        }
        sink.drain().await?;
        self.earlier_rows += rows.len() as u64;
        self.passed.clear();
        Ok(None)
    }

    /// The index in the page of the bad event that was just given.
    pub fn bad_row(&self) -> Option<usize> {
        self.next
    }

    /// Goes on past the bad event that was just given.
    pub fn pass(&mut self) {
        self.passed.extend(self.next);
    }

    /// Has that event tried again, once Kafka has all before it. Gives its index in the page.
    pub fn try_again(&mut self) -> usize {
        self.next.take().unwrap_or(0)
    }
}
