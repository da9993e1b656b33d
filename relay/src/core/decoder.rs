//! Follows one replication connection's transactions, and offers the outbox's inserts for dispatch.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use outbox_crds::{Problem, TableName, spec::RecordSpec};
use outbox_postgres::{
    Error, Lsn,
    catalog::{self, Table},
};

use super::{
    Column, Dispatcher, Origin, Position, Quorum, Shape, Sink,
    pgoutput::{self, Encoding, Message},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fed {
    Taken,
    /// Taken, and the server waits for a status.
    Ping,
    /// Taken. The server describes a table anew after any change to its publication, so the fingerprint
    /// must be compared before more is fed. Otherwise later events would overtake those that were left out.
    /// [`Decoder::describe`] must be called too.
    Described,
    /// To be fed again after a report or a lookup.
    AwaitsKafka,
    /// To be fed again when the standbys have moved on.
    AwaitsQuorum,
}

struct Transaction {
    /// Of the last event taken.
    position: Position,
    unix_millis: i64,
}

pub struct Decoder {
    record: RecordSpec,
    /// The backlog of a table that has since been replaced still comes under this name.
    table: TableName,
    /// The OIDs of the table and its partitions. An adopted publication may carry other tables.
    relations: HashSet<u32>,
    shapes: HashMap<u32, Result<Shape, Problem>>,
    /// The relation that was just described, and has no shape yet.
    described: Option<(u32, Vec<Column>)>,
    /// The names of the types that are not built in.
    types: HashMap<u32, String>,
    transaction: Option<Transaction>,
    /// The stream has passed this position.
    pub received: Lsn,
    /// Changes whenever the server gets on, even through WAL that we have had before.
    pub odometer: (Lsn, u64),
    /// The last commit of which an event was handed to Kafka.
    pub frontier: Option<Lsn>,
}

impl Decoder {
    pub fn new(
        record: RecordSpec,
        table: TableName,
        relations: impl IntoIterator<Item = u32>,
    ) -> Self {
        Self {
            record,
            table,
            relations: relations.into_iter().collect(),
            shapes: HashMap::new(),
            described: None,
            types: HashMap::new(),
            transaction: None,
            received: Lsn(0),
            odometer: (Lsn(0), 0),
            frontier: None,
        }
    }

    /// Whether to stop here would leave a transaction half sent.
    pub fn is_mid_transaction(&self) -> bool {
        self.transaction.as_ref().is_some_and(|open| open.position.index > 0)
    }

    /// Takes what the catalog says of the outbox, after [`Fed::Described`].
    pub fn describe(&mut self, table: Option<&Table>) {
        if let Some((oid, columns)) = self.described.take() {
            self.shapes.insert(oid, Shape::new(&self.record, &columns, table));
        }
    }

    /// Takes the body of a CopyData message, or only its start if it has an `oversize`.
    pub fn feed(
        &mut self,
        (data, oversize): (&[u8], Option<usize>),
        quorum: &mut Quorum,
        (dispatcher, sink): (&mut Dispatcher, &mut impl Sink),
        now: Instant,
    ) -> Result<Fed, Problem> {
        match pgoutput::parse(data)? {
            Message::Keepalive { sent, wants_reply } => {
                self.odometer.0 = sent;
                if self.transaction.is_none() {
                    self.pass(sent, dispatcher);
                }
                return Ok(if wants_reply { Fed::Ping } else { Fed::Taken });
            }
            Message::Begin { commit, unix_millis } => {
                self.transaction =
                    Some(Transaction { position: Position { commit, index: 0 }, unix_millis });
            }
            Message::Commit { end } => {
                self.transaction = None;
                self.pass(end, dispatcher);
            }
            Message::Type { oid, name } => drop(self.types.insert(oid, name.into())),
            Message::Relation { oid, name, columns } => {
                let is_named = name == (self.table.schema.as_str(), self.table.name.as_str());
                if !is_named && !self.relations.contains(&oid) {
                    self.shapes.remove(&oid);
                    return Ok(Fed::Taken);
                }
                let column = |(name, kind, modifier): (&str, u32, i32)| Column {
                    name: name.into(),
                    type_name: self
                        .types
                        .get(&kind)
                        .cloned()
                        .unwrap_or_else(|| catalog::built_in_type(kind)),
                    modifier,
                };
                self.described = Some((oid, columns.into_iter().map(column).collect()));
                return Ok(Fed::Described);
            }
            Message::Insert { relation, tuple }
                if self.relations.contains(&relation) || self.shapes.contains_key(&relation) =>
            {
                let (open, shape) = (self.transaction.as_mut().zip(self.shapes.get_mut(&relation)))
                    .ok_or_else(|| Error::protocol("an insert out of turn"))?;
                let position @ Position { commit, index } =
                    Position { index: open.position.index + 1, ..open.position };
                // After a reconnect, the start of a transaction comes again.
                if position > dispatcher.acknowledged() {
                    if !quorum.admits(commit, now) {
                        return Ok(Fed::AwaitsQuorum);
                    }
                    let origin = Origin::Stream { unix_millis: open.unix_millis };
                    let place =
                        format_args!("event {index} of the transaction committed at {commit}");
                    let shape = shape.as_mut().map_err(|problem| problem.clone())?;
                    if !dispatcher.offer(
                        position,
                        &shape.map(Encoding::Tuple, tuple, oversize, origin, place)?,
                        sink,
                        now,
                    )? {
                        return Ok(Fed::AwaitsKafka);
                    }
                    self.frontier = Some(commit);
                }
                open.position = position;
            }
            _ => {}
        }
        self.odometer.1 += 1;
        Ok(Fed::Taken)
    }

    fn pass(&mut self, lsn: Lsn, dispatcher: &mut Dispatcher) {
        self.received = self.received.max(lsn);
        dispatcher.pass(lsn);
    }
}

#[cfg(test)]
mod tests;
