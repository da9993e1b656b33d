//! From a row to a Kafka record. Streamed, re-read and retried rows all come through here, so they give the
//! same bytes.

mod cloudevents;
mod debezium;
mod message;
mod native;
mod time;

use std::ops::Range;

use debezium::Debezium;
pub use message::MessageMapper;
use native::Native;
use outbox_crds::{Layout, Problem, spec::RecordSpec};
use outbox_postgres::catalog::{self, Table};

use super::Record;

/// A column as the stream and the catalog both describe it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    /// The `typname` of its type, or of the type beneath a domain: `int4`, `timestamptz`, `_text`.
    pub type_name: String,
    /// `atttypmod`, which holds a precision or a scale.
    pub modifier: i32,
}

impl Column {
    /// Those that the stream carries, in its order.
    pub fn all(table: &Table) -> Vec<Self> {
        let column = |column: &catalog::Column| Self {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            modifier: column.modifier,
        };
        table.streamed().map(column).collect()
    }
}

/// The values of one row in PostgreSQL's text form, in the order of the mapper's columns.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub bytes: &'a [u8],
    pub cells: &'a [Option<Range<usize>>],
}

impl<'a> Row<'a> {
    /// `None` for NULL.
    pub fn text(self, column: usize) -> Option<&'a [u8]> {
        self.bytes.get(self.cells.get(column)?.clone()?)
    }
}

/// Where a row comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    Stream {
        unix_millis: i64,
    },
    /// With the value of the header `outbox-resend`, if Kafka may have it already.
    Table {
        resend: Option<&'static str>,
    },
}

/// Maps rows of one shape. It keeps its buffers, so an ordinary event allocates nothing.
pub struct Mapper(Kind);

enum Kind {
    Native(Box<Native>),
    Debezium(Box<Debezium>),
}

impl Mapper {
    /// `table` is the catalog's present word on the outbox, which may have changed since the rows were written.
    pub fn new(
        spec: &RecordSpec,
        columns: &[Column],
        table: Option<&Table>,
    ) -> Result<Self, Problem> {
        if let Some(mapping) = spec.mapping()? {
            return Ok(Self(Kind::Debezium(Box::new(Debezium::new(mapping, columns, table)?))));
        }
        let layout = Layout::resolve(spec, |name| columns.iter().any(|found| found.name == name))?;
        // Judged by the present, so that to change a column's type mends the backlog too.
        layout.require_types(|name| table?.type_of(name))?;
        layout.refuse_lookalikes(|name| table.is_some_and(|table| table.column(name).is_some()))?;
        Ok(Self(Kind::Native(Box::new(Native::new(&layout, columns)?))))
    }

    /// An error makes it a bad event, and completes a sentence about it: "has no topic".
    pub fn map<'a>(&'a mut self, row: Row<'a>, origin: Origin) -> Result<Record<'a>, String> {
        match &mut self.0 {
            Kind::Native(mapper) => mapper.map(row, origin),
            Kind::Debezium(mapper) => mapper.map(row, origin),
        }
    }

    /// The id of an event that may not map.
    pub fn id(&self, row: Row<'_>) -> Option<Vec<u8>> {
        match &self.0 {
            Kind::Native(mapper) => mapper.id(row),
            Kind::Debezium(mapper) => mapper.id(row),
        }
    }

    /// The places of the columns that the id is made of.
    pub fn id_columns(&self) -> Vec<usize> {
        match &self.0 {
            Kind::Native(mapper) => mapper.id_columns(),
            Kind::Debezium(mapper) => mapper.id_columns(),
        }
    }
}
