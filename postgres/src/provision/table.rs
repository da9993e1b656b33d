//! The table that `outbox.create` makes.

use jiff::Timestamp;
use outbox_crds::{Pipeline, TableName};
use outbox_model::{Column, Table};

use crate::{
    calendar::Calendar,
    privileges::{self, Kept},
};

const COLUMNS: [(&str, &str, &str); 10] = [
    ("id", "uuid", " NOT NULL DEFAULT gen_random_uuid()"),
    ("created_at", "timestamptz", " NOT NULL DEFAULT clock_timestamp()"),
    ("aggregate_type", "text", " NOT NULL"),
    ("aggregate_id", "text", " NOT NULL"),
    ("event_type", "text", " NOT NULL"),
    ("payload", "jsonb", ""),
    ("headers", "jsonb", ""),
    ("traceparent", "text", ""),
    ("seq", "bigint", " GENERATED ALWAYS AS IDENTITY"),
    ("tx", "xid8", " NOT NULL DEFAULT pg_current_xact_id()"),
];
/// Upkeep makes the rest.
const FIRST_PARTITIONS: usize = 8;

/// The table with a default partition, so that no insert fails for want of one, and its first partitions.
pub(super) fn ddl(pipeline: &Pipeline, table: &TableName, now: Timestamp) -> String {
    let columns = COLUMNS.map(|(name, kind, rest)| format!("    {name} {kind}{rest},\n")).concat();
    let mut made = vec![table.clone()];
    let mut partition = |suffix: &str, bounds: &str| {
        let name = TableName { schema: table.schema.clone(), name: table.name.with_suffix(suffix) };
        made.push(name.clone());
        format!("\nCREATE TABLE {name} PARTITION OF {table} {bounds};")
    };
    let mut sql = format!(
        "CREATE TABLE {table} (\n{columns}    PRIMARY KEY (created_at, id)\n) PARTITION BY RANGE (created_at);
CREATE INDEX ON {table} (aggregate_type, aggregate_id, seq);
CREATE INDEX ON {table} (tx);"
    );
    sql += &partition("_default", "DEFAULT");
    let calendar = Calendar::new(pipeline.spec.outbox.partitions.unwrap_or_default(), now);
    for range in calendar.periods().take(FIRST_PARTITIONS) {
        sql += &partition(&range.suffix(), &range.bounds());
    }
    format!("{sql}\n{}", privileges::close_tables(&made, Kept::Nothing))
}

/// Whether `table` has the columns that we give ours.
pub(super) fn has_our_shape(table: &Table) -> bool {
    let is_there = |ours: &Column| table.type_of(&ours.name) == Some(&ours.type_name);
    table.partitioned && foreseen(&table.name).columns.iter().all(is_there)
}

/// The table as the catalog will show it.
pub(super) fn foreseen(name: &TableName) -> Table {
    let column = |(name, kind, _): (&str, &str, &str)| Column {
        name: name.into(),
        base_type: kind.into(),
        type_name: kind.replace("bigint", "int8"),
        rising: matches!(name, "seq" | "created_at"),
        ..Column::default()
    };
    let columns = COLUMNS.map(column).into();
    Table {
        partitioned: true,
        identified: true,
        owned: true,
        columns,
        ..Table::named(0, name.clone())
    }
}
