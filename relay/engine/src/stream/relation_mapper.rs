//! Messages, and rows with one list of columns, from the bytes that PostgreSQL sends to a record or a dead letter.

use std::{ops::Range, time::Instant};

use outbox_crds::{Problem, TableName, spec::RecordSpec};
use outbox_model::{DeadLetter, DeadLetterBody, Row, StreamColumn, Table, Value, Values};
use outbox_records::{Mapper, MessageMapper, Origin, name_event};
use outbox_wire::{
    Frame,
    pgoutput::{self, Encoding},
};

use crate::kafka::{Dispatcher, Position, RecordQueue, SendOutcome};

/// A row or a message, as it came.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub bytes: &'a [u8],
    /// The size of the whole, if `bytes` lacks its long values.
    pub oversize: Option<usize>,
    pub origin: Origin,
    pub position: Position,
}

impl Event<'_> {
    /// `why` completes a sentence about the event.
    pub(super) fn letter(
        &self,
        id: Option<Vec<u8>>,
        why: &str,
        body: DeadLetterBody,
    ) -> Box<DeadLetter> {
        let Position { commit, index } = self.position;
        let name = match (&id, self.origin) {
            (Some(id), _) => name_event(id),
            (None, Origin::Stream { .. }) => {
                format!("event {index} of the transaction committed at {commit}")
            }
            (None, Origin::Table { .. }) => format!("row {index} of those read from the table"),
        };
        let id = id.map(|id| String::from_utf8_lossy(&id).replace('\0', "\u{FFFD}"));
        Box::new(DeadLetter { id, reason: format!("{name} {why}"), body, table: None })
    }

    /// Offers the content of a logical message. One past the size limit has no row to be parked by, and halts.
    pub fn offer_message(
        self,
        mapper: &mut MessageMapper,
        (dispatcher, queue): (&mut Dispatcher, &mut impl RecordQueue),
        now: Instant,
    ) -> Result<SendOutcome<Box<DeadLetter>>, Problem> {
        if let Some(why) = self.too_large() {
            return Ok(SendOutcome::Bad(self.letter(
                None,
                &why,
                DeadLetterBody::Oversize(Values::new(), Vec::new()),
            )));
        }
        let offer = match mapper.map(self.bytes, self.origin) {
            Ok(record) => dispatcher.offer(self.position, &record, queue, now)?,
            Err(why) => SendOutcome::Bad(why),
        };
        Ok(offer.map(|why| {
            self.letter(mapper.id(self.bytes), &why, DeadLetterBody::Message(self.bytes.into()))
        }))
    }

    /// Why it is a bad event, if it is past the size limit.
    pub(super) fn too_large(&self) -> Option<String> {
        let limit = Frame::MAX_BYTES >> 20;
        self.oversize.map(|size| format!("has {size} bytes, and the limit is {limit} MiB"))
    }
}

pub struct RelationMapper {
    mapper: Mapper,
    encoding: Encoding,
    table: Option<TableName>,
    columns: Vec<StreamColumn>,
    cells: Vec<Option<Range<usize>>>,
    /// Takes the place of each record's own.
    pub topic: Option<String>,
}

impl RelationMapper {
    pub fn new(
        spec: &RecordSpec,
        columns: &[StreamColumn],
        encoding: Encoding,
        table: Option<&Table>,
    ) -> Result<Self, Problem> {
        Ok(Self {
            mapper: Mapper::new(spec, columns, table)?,
            encoding,
            table: table.map(|table| table.name.clone()),
            columns: columns.into(),
            cells: Vec::new(),
            topic: None,
        })
    }

    /// The shape and the bytes of a parked row, whose columns have the types that `table` now gives them.
    pub fn of_values(
        spec: &RecordSpec,
        values: &Values,
        table: Option<&Table>,
    ) -> Result<(Self, Vec<u8>), Problem> {
        let known = table.map(StreamColumn::all).unwrap_or_default();
        let column = |(name, value): (&String, &Option<Value>)| {
            let of = |kind: &str| StreamColumn {
                name: name.clone(),
                type_name: kind.into(),
                modifier: -1,
            };
            match (value, known.iter().find(|column| column.name == *name)) {
                (Some(Value::Oid { .. }), _) => of("oid"),
                (_, Some(column)) => column.clone(),
                (_, None) => of("text"),
            }
        };
        let columns = Vec::from_iter(values.iter().map(column));
        let mut bytes = (values.len() as u16).to_be_bytes().to_vec();
        for value in values.values().map(|value| value.as_ref().map(Value::bytes)) {
            bytes.extend(value.as_ref().map_or(-1, |text| text.len() as i32).to_be_bytes());
            bytes.extend(value.as_deref().unwrap_or_default());
        }
        Ok((Self::new(spec, &columns, Encoding::DataRow, table)?, bytes))
    }

    pub fn offer(
        &mut self,
        event: Event<'_>,
        (dispatcher, queue): (&mut Dispatcher, &mut impl RecordQueue),
        now: Instant,
    ) -> Result<SendOutcome<Box<DeadLetter>>, Problem> {
        if !pgoutput::split(self.encoding, event.bytes, &mut self.cells) {
            return Err(outbox_wire::Error::protocol("a malformed row").into());
        }
        let row = Row { bytes: event.bytes, cells: &self.cells };
        let offer = match event.too_large().map_or_else(|| self.mapper.map(row, event.origin), Err)
        {
            Ok(mut record) => {
                record.topic = self.topic.as_deref().unwrap_or(record.topic);
                dispatcher.offer(event.position, &record, queue, now)?
            }
            Err(why) => SendOutcome::Bad(why),
        };
        Ok(offer.map(|why| {
            let mut letter = event.letter(self.mapper.id(row), &why, self.body(row, event));
            letter.table.clone_from(&self.table);
            letter
        }))
    }

    /// The id of the event that has these `bytes`.
    pub fn id(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        pgoutput::split(self.encoding, bytes, &mut self.cells).then_some(())?;
        self.mapper.id(Row { bytes, cells: &self.cells })
    }

    /// Gives back the memory that a large event took.
    pub fn shrink(&mut self) {
        self.mapper.shrink();
    }

    fn body(&self, row: Row<'_>, event: Event<'_>) -> DeadLetterBody {
        let value = |(index, column): (usize, &StreamColumn)| {
            (column.name.clone(), row.text(index).map(|text| Value::new(text, &column.type_name)))
        };
        let values = self.columns.iter().enumerate().map(value).collect();
        let id = self.mapper.id_columns().into_iter().filter_map(|index| self.columns.get(index));
        match event.oversize {
            None => DeadLetterBody::Row(values),
            Some(_) => DeadLetterBody::Oversize(values, id.map(|it| it.name.clone()).collect()),
        }
    }
}
