//! Which rows a scan reads, and what it ranks them by, as SQL about a row called `outbox`. No I/O.

use std::collections::BTreeSet;

use jiff::Timestamp;
use outbox_crds::{Identifier, Pipeline, Problem, Reason, task::Replay};
use outbox_model::{Column, RecoveryScope, ScanColumns, Selection, Table, TablePrint};
use outbox_records::Part;
use outbox_wire::Charset;

use super::{Marks, array, uncovered_by_tx, uncovered_by_xmin};
use crate::{journal, xid::hides};

/// The year 1, before which PostgreSQL would need another notation.
const EARLIEST: Timestamp = Timestamp::constant(-62_135_596_800, 0);
/// Of a longer value of the order column, only the start counts.
const ORDER_CHARACTERS: usize = 256;

pub struct ScanQuery {
    /// Quoted, like `journal`.
    pub(super) table: String,
    pub(super) journal: String,
    /// Those that the stream carries.
    pub(super) columns: String,
    pub(super) condition: String,
    pub(super) has_tx: bool,
    pub(super) narrowing: Option<Narrowing>,
    pub(super) order: Option<Column>,
    /// Not of a recovery.
    pub(super) time: Option<String>,
    pub(super) recovery: Option<RecoveryScope>,
    /// Takes the place of the order column.
    mark: Option<String>,
}

/// How an index, where a leaf has it, finds the blocks with rows to read.
pub(super) struct Narrowing {
    pub name: String,
    /// The column, in SQL.
    pub key: String,
    /// The aggregate for its highest value.
    pub highest: String,
    pub range: String,
}

impl ScanQuery {
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        selection: Selection<'_>,
        charset: &Charset,
    ) -> Result<Self, Problem> {
        let ScanColumns { time, order } = ScanColumns::new(pipeline, table)?;
        let columns: Result<Vec<_>, _> = table.streamed().map(|it| column(&it.name)).collect();
        let all_rows = Self {
            table: table.name.to_string(),
            journal: journal::name(&table.name).to_string(),
            columns: columns?.join(", "),
            condition: "true".into(),
            has_tx: table.tx().is_some(),
            narrowing: None,
            order,
            time: None,
            recovery: None,
            mark: None,
        };
        match selection {
            Selection::Recovery(scope, catalog) => {
                let mut query = all_rows.for_recovery(table, scope, catalog);
                if let Some(only) = &scope.only {
                    query.condition = Marks::new(table, &only.columns, charset)?.within(only);
                }
                Ok(query)
            }
            Selection::Marks(columns) => {
                let mark = Some(Marks::new(table, columns, charset)?.value());
                Ok(Self { order: None, mark, ..all_rows })
            }
            Selection::Replay(request, to) => {
                all_rows.for_replay(pipeline, table, time, (request, to), charset)
            }
            Selection::Whole => {
                let is_time =
                    |it: &Column| matches!(&*it.type_name, "timestamptz" | "timestamp" | "date");
                let time = time.filter(is_time).map(|it| column(&it.name)).transpose()?;
                Ok(Self { time: time.map(|time| format!("{time}::timestamptz")), ..all_rows })
            }
        }
    }

    fn for_recovery(mut self, table: &Table, scope: &RecoveryScope, catalog: &TablePrint) -> Self {
        self.recovery = Some(scope.clone());
        let Some(since) = &scope.since else { return self };
        self.condition = match table.tx() {
            None => uncovered_by_xmin(since),
            Some(_) if scope.is_proven => {
                self.narrowing = Some(Narrowing {
                    name: "tx".into(),
                    key: "outbox.tx".into(),
                    highest: "max(key::text::numeric)".into(),
                    range: format!("outbox.tx >= '{}'", since.xmin),
                });
                uncovered_by_tx(since)
            }
            // An insert can give `tx` any value. So it counts only where `xmin` bears it out, or says nothing
            // because the table was rewritten.
            Some(_) => format!(
                "{} AND (NOT ({}) AND (outbox.xmin = outbox.tx::xid OR outbox.xmin = ANY ('{}'))) IS NOT TRUE",
                uncovered_by_xmin(since),
                hides(since, "outbox.tx"),
                array(BTreeSet::from_iter(catalog.rewriters())),
            ),
        };
        self
    }

    fn for_replay(
        self,
        pipeline: &Pipeline,
        table: &Table,
        time_column: Option<Column>,
        (request, to): (&Replay, Timestamp),
        charset: &Charset,
    ) -> Result<Self, Problem> {
        let unusable = |cause: String| {
            Problem::new(Reason::ColumnUnsupported, cause)
                .with_remedy("Set outbox.timeColumn to a timestamptz, timestamp or date.")
        };
        let time_column = time_column.ok_or_else(|| {
            unusable(format!("a replay needs a time column, and {} has none", table.name.path()))
        })?;
        // With the column's own kind of time, a partition can be ruled out by its bounds.
        let kind = match time_column.type_name.as_str() {
            "timestamptz" => "timestamptz",
            "timestamp" | "date" => "timestamp",
            other => {
                return Err(unusable(format!("the time column {:?} is {other}", time_column.name)));
            }
        };
        let literal = |time: Timestamp| format!("'{}'::{kind}", time.max(EARLIEST));
        let time = column(&time_column.name)?;
        let range = format!("{time} >= {} AND {time} < {}", literal(request.from), literal(to));
        let condition = match &request.key {
            Some(key) => {
                format!("{range} AND {} = {}", key_of_row(pipeline, table, charset)?, bytes(key))
            }
            None => range.clone(),
        };
        let name = time_column.name.clone();
        Ok(Self {
            condition,
            narrowing: Some(Narrowing {
                name,
                key: time.clone(),
                highest: "max(key)".into(),
                range,
            }),
            order: self.order.or(Some(time_column)),
            time: Some(format!("{time}::timestamptz")),
            ..self
        })
    }

    /// Whether every row of `leaf` is read, whatever the condition.
    pub(super) fn takes_whole(&self, leaf: u32) -> bool {
        self.recovery.as_ref().is_some_and(|scope| scope.joined.contains(&leaf))
    }

    pub(super) fn has_integer_order(&self) -> bool {
        self.order.as_ref().is_some_and(Column::is_integer)
    }

    /// An integer, or a text whose bytes are in the order of the values.
    pub(super) fn order_value(&self) -> Result<String, Problem> {
        let Some(Column { name, type_name, .. }) = &self.order else {
            return Ok(self.mark.clone().unwrap_or("NULL".into()));
        };
        let value = column(name)?;
        // The sum is positive, and always has as many digits before the point.
        let digits = |number: String| format!("left(({number} + 2e40)::text, {ORDER_CHARACTERS})");
        Ok(match type_name.as_str() {
            "int2" | "int4" | "int8" | "timestamptz" | "timestamp" | "date" | "uuid" => value,
            "numeric" | "float4" | "float8" | "oid" | "xid8" => {
                digits(format!("{value}::text::numeric"))
            }
            "pg_lsn" => digits(format!("{value} - '0/0'")),
            _ => format!("left({value}::text, {ORDER_CHARACTERS})"),
        })
    }
}

pub(super) fn column(name: &str) -> Result<String, Problem> {
    let quoted =
        Identifier::new(name).map_err(|why| Problem::new(Reason::ColumnUnsupported, why))?;
    Ok(format!("outbox.{quoted}"))
}

fn bytes(text: &str) -> String {
    format!("decode('{}', 'hex')", hex::encode(text))
}

/// The bytes that the mapper gives as the key, so that no other row need leave the server.
fn key_of_row(pipeline: &Pipeline, table: &Table, charset: &Charset) -> Result<String, Problem> {
    let parts = outbox_records::key_parts(&pipeline.spec.record, table)?.ok_or_else(|| {
        Problem::invalid("replay.key", "the pipeline's records have no key")
            .with_remedy("Replay with no key.")
    })?;
    let part = |part: &Part| {
        match part {
            Part::Text(text) => Ok(bytes(text)),
            Part::Column(name) if table.type_of(name) == Some("bytea") => column(name),
            // Unlike a cast, format gives the text that the stream does.
            Part::Column(name) => column(name).map(|value| {
                let bytes = charset.utf8_sql(&format!("format('%s', {value})"));
                format!("CASE WHEN num_nulls({value}) = 0 THEN {bytes} END")
            }),
        }
    };
    let parts: Result<Vec<_>, _> = parts.iter().map(part).collect();
    Ok(format!("({})", parts?.join(" || ")))
}
