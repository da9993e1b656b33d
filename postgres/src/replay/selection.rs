//! Which rows a replay asks for, and in which order, as SQL about a row called `outbox`. No I/O.

use jiff::Timestamp;
use outbox_crds::{Identifier, Pipeline, Problem, Reason, task::Replay};
use outbox_model::Table;
use outbox_records::Part;

use crate::scan::ScanQuery;

/// The year 1, before which PostgreSQL would need another notation.
const EARLIEST: Timestamp = Timestamp::constant(-62_135_596_800, 0);

pub struct Selection {
    /// Quoted.
    pub(super) table: String,
    /// What follows `FROM`.
    pub(super) source: String,
    pub(super) columns: String,
    pub(super) time_name: String,
    pub(super) time: String,
    pub(super) in_range: String,
    pub(super) has_key: String,
    /// The order column in an array, which unlike the column itself compares when it is NULL.
    pub(super) rank: String,
    /// Ranks compare only where this is the same.
    pub(super) order: String,
}

impl Selection {
    /// `to` is the request's, or else the time at which it was recorded.
    pub fn new(
        pipeline: &Pipeline,
        table: &Table,
        request: &Replay,
        to: Timestamp,
    ) -> Result<Self, Problem> {
        let scan = ScanQuery::new(pipeline, table, false)?;
        let unusable = |cause: String| {
            Problem::new(Reason::ColumnUnsupported, cause)
                .with_remedy("Set outbox.timeColumn to a timestamptz, timestamp or date.")
        };
        let time_column = scan.time.as_ref().ok_or_else(|| {
            unusable(format!("a replay needs a time column, and {} has none", table.path))
        })?;
        // With the column's own kind of time, partitions are ruled out before they are locked.
        let kind = match time_column.type_name.as_str() {
            "timestamptz" => "timestamptz",
            "timestamp" | "date" => "timestamp",
            other => {
                return Err(unusable(format!("the time column {:?} is {other}", time_column.name)));
            }
        };
        let literal = |time: Timestamp| format!("'{}'::{kind}", time.max(EARLIEST));
        let (time, order) =
            (column(&time_column.name)?, scan.order.as_ref().unwrap_or(time_column));
        let columns: Result<Vec<_>, _> = table.streamed().map(|it| column(&it.name)).collect();
        Ok(Self {
            table: pipeline.outbox(),
            columns: columns?.join(", "),
            time_name: time_column.name.clone(),
            in_range: format!("{time} >= {} AND {time} < {}", literal(request.from), literal(to)),
            time,
            has_key: match &request.key {
                Some(key) => format!("{} = {}", key_of_row(pipeline, table)?, bytes(key)),
                None => "true".into(),
            },
            rank: format!("ARRAY[{}]", column(&order.name)?),
            order: format!("{} {}", order.name, order.type_name),
            source: scan.source,
        })
    }
}

fn column(name: &str) -> Result<String, Problem> {
    let quoted =
        Identifier::new(name).map_err(|why| Problem::new(Reason::ColumnUnsupported, why))?;
    Ok(format!("outbox.{quoted}"))
}

fn bytes(text: &str) -> String {
    format!("decode('{}', 'hex')", hex::encode(text))
}

/// The bytes that the mapper gives as the key, so that no other row need leave the server.
fn key_of_row(pipeline: &Pipeline, table: &Table) -> Result<String, Problem> {
    let parts = outbox_records::key_parts(&pipeline.spec.record)?.ok_or_else(|| {
        Problem::invalid("replay.key", "the pipeline's records have no key")
            .with_remedy("Replay with no key.")
    })?;
    let part = |part: &Part| {
        match part {
        Part::Text(text) => Ok(bytes(text)),
        Part::Column(name) if table.type_of(name) == Some("bytea") => column(name),
        // Unlike a cast, format gives the text that the stream does.
        Part::Column(name) => column(name).map(|value| {
            format!("CASE WHEN num_nulls({value}) = 0 THEN convert_to(format('%s', {value}), 'UTF8') END")
        }),
    }
    };
    let parts: Result<Vec<_>, _> = parts.iter().map(part).collect();
    Ok(format!("({})", parts?.join(" || ")))
}
