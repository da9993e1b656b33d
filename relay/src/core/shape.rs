//! Rows with one list of columns, from the bytes that PostgreSQL sends to records.

use std::{fmt, ops::Range};

use outbox_crds::{Problem, Reason, spec::RecordSpec};
use outbox_postgres::{Frame, catalog::Table};

use super::{
    mapper::{Column, Mapper, Origin, Row},
    pgoutput::{self, Encoding},
    record::{Record, name_event},
};

pub struct Shape {
    mapper: Mapper,
    cells: Vec<Option<Range<usize>>>,
}

impl Shape {
    pub fn new(
        spec: &RecordSpec,
        columns: &[Column],
        table: Option<&Table>,
    ) -> Result<Self, Problem> {
        Ok(Self { mapper: Mapper::new(spec, columns, table)?, cells: Vec::new() })
    }

    /// `oversize` is the row's size if `bytes` is only its start. `place` names an event that has no id.
    pub fn map<'a>(
        &'a mut self,
        encoding: Encoding,
        bytes: &'a [u8],
        oversize: Option<usize>,
        origin: Origin,
        place: impl fmt::Display,
    ) -> Result<Record<'a>, Problem> {
        let whole = pgoutput::split(encoding, bytes, &mut self.cells);
        let row = Row { bytes, cells: &self.cells };
        let id = self.mapper.id(row).filter(|_| !self.mapper.id_columns().is_empty());
        let bad = |why: &str| {
            let event = id.as_deref().map_or_else(|| place.to_string(), name_event);
            Problem::new(Reason::BadEvent, format!("{event} {why}"))
        };
        if let Some(size) = oversize {
            let limit = Frame::MAX_BYTES >> 20;
            return Err(bad(&format!("is a row of {size} bytes, and the limit is {limit} MiB"))
                .with_remedy(
                    "Delete or shrink the row, drop the slot, and run a recover task if asked.",
                ));
        }
        if !whole {
            return Err(bad("is a malformed row"));
        }
        self.mapper.map(row, origin).map_err(|why| bad(&why))
    }
}
