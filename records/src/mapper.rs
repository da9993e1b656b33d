//! From a row to a Kafka record. Streamed, re-read and retried rows all come through here, so they give the
//! same bytes.

use outbox_crds::{Problem, RESEND_HEADER, spec::RecordSpec};
use outbox_debezium::{Encoded, Encoder, Mapping};
use outbox_model::{Row, StreamColumn, Table};

use crate::{Headers, Layout, Record, native::Native, screen::Screen};

/// Where a row comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    Stream {
        unix_millis: i64,
        /// Kafka may have it already, so it is marked as a recovery's.
        may_repeat: bool,
    },
    /// With the value of the header `outbox-resend`, if Kafka may have it already.
    Table { resend: Option<&'static str> },
}

impl Origin {
    /// The time of its commit if that is known, and the value of the header `outbox-resend`.
    pub(crate) fn parts(self) -> (Option<i64>, Option<&'static str>) {
        match self {
            Self::Stream { unix_millis, may_repeat } => {
                (Some(unix_millis), may_repeat.then_some("recovery"))
            }
            Self::Table { resend } => (None, resend),
        }
    }
}

/// Maps rows of one shape. It keeps its buffers, so an ordinary event allocates nothing.
pub struct Mapper {
    style: Style,
    screen: Screen,
}

enum Style {
    Native(Box<Native>),
    Debezium(Box<Encoder>, Headers),
}

impl Mapper {
    /// `table` is the catalog's present word on the outbox, which may have changed since the rows were written.
    pub fn new(
        spec: &RecordSpec,
        columns: &[StreamColumn],
        table: Option<&Table>,
    ) -> Result<Self, Problem> {
        if let Some(mapping) = Mapping::of(spec)? {
            table.map_or(Ok(()), |table| mapping.require_routed(&table.name))?;
            let used = Vec::from_iter(mapping.columns().into_iter().map(|(_, name)| name));
            let screen = Screen::new(columns, table, &used, &mapping.router.payload)?;
            let encoder = Box::new(Encoder::new(mapping, columns, table)?);
            return Ok(Self { style: Style::Debezium(encoder, Headers::default()), screen });
        }
        let layout = Layout::resolve(spec, |name| columns.iter().any(|found| found.name == name))?;
        let layout = table.into_iter().fold(layout, Layout::bound_to);
        // Judged by the present, so that to change a column's type mends the backlog too.
        layout.require_types(|name| table?.type_of(name))?;
        layout.refuse_lookalikes(|name| table.is_some_and(|table| table.column(name).is_some()))?;
        let used = Vec::from_iter(layout.columns().into_iter().map(|(_, name)| name));
        let screen = Screen::new(columns, table, &used, &layout.value_column)?;
        Ok(Self { style: Style::Native(Box::new(Native::new(&layout, columns)?)), screen })
    }

    /// An error makes it a bad event, and completes a sentence about it: "has no topic".
    pub fn map<'a>(&'a mut self, row: Row<'a>, origin: Origin) -> Result<Record<'a>, String> {
        self.screen.check(row)?;
        match &mut self.style {
            Style::Native(mapper) => mapper.map(row, origin),
            Style::Debezium(encoder, headers) => {
                headers.clear();
                let Encoded { topic, id, key, value, timestamp, partition } =
                    encoder.encode(row, |name, value| headers.push(name, value))?;
                let (committed, resend) = origin.parts();
                if let Some(why) = resend {
                    headers.push(RESEND_HEADER, Some(why.as_bytes()));
                }
                let timestamp = timestamp.or(committed);
                Ok(Record { topic, id, key, value, subject: None, timestamp, partition, headers })
            }
        }
    }

    /// Gives back the memory that a large event took.
    pub fn shrink(&mut self) {
        match &mut self.style {
            Style::Native(mapper) => mapper.shrink(),
            Style::Debezium(encoder, headers) => {
                encoder.shrink();
                *headers = Headers::default();
            }
        }
    }

    /// The id of an event that may not map.
    pub fn id(&self, row: Row<'_>) -> Option<Vec<u8>> {
        match &self.style {
            Style::Native(mapper) => mapper.id(row),
            Style::Debezium(encoder, _) => encoder.id(row),
        }
    }

    /// The places of the columns that the id is made of.
    pub fn id_columns(&self) -> Vec<usize> {
        match &self.style {
            Style::Native(mapper) => mapper.id_columns(),
            Style::Debezium(encoder, _) => encoder.id_columns(),
        }
    }
}
