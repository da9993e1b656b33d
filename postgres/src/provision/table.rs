//! The table that `outbox.create` makes.

use jiff::{Timestamp, tz::TimeZone};
use outbox_crds::TableName;

use crate::catalog::{Column, Table};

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
const DAYS_AHEAD: usize = 7;

/// The table with a default partition, so that no insert fails for want of one, and a partition for each
/// day from `now`. Bounds are in UTC, whatever the time zone of the session.
pub(super) fn ddl(table: &TableName, now: Timestamp) -> String {
    let columns = COLUMNS.map(|(name, kind, rest)| format!("    {name} {kind}{rest},\n")).concat();
    let partition = |suffix: &str, bounds: &str| {
        let name = table.name.with_suffix(suffix);
        format!("\nCREATE TABLE {}.{name} PARTITION OF {table} {bounds};", table.schema)
    };
    let mut sql = format!(
        "CREATE TABLE {table} (\n{columns}    PRIMARY KEY (created_at, id)\n) PARTITION BY RANGE (created_at);
CREATE INDEX ON {table} (aggregate_type, aggregate_id, seq);
CREATE INDEX ON {table} (tx);"
    );
    sql += &partition("_default", "DEFAULT");
    let today = now.to_zoned(TimeZone::UTC).date();
    let days = || today.series(jiff::Span::new().days(1));
    for (day, next) in days().zip(days().skip(1)).take(DAYS_AHEAD + 1) {
        let bounds = format!("FOR VALUES FROM ('{day} 00:00+00') TO ('{next} 00:00+00')");
        sql += &partition(&day.strftime("_%Y%m%d").to_string(), &bounds);
    }
    sql
}

/// The table as the catalog will show it.
pub(super) fn foreseen() -> Table {
    let column = |(name, kind, _): (&str, &str, &str)| Column {
        name: name.into(),
        base_type: kind.into(),
        rising: matches!(name, "seq" | "created_at"),
        ..Column::default()
    };
    let columns = COLUMNS.map(column).into();
    Table { partitioned: true, logged: true, owned: true, readable: true, columns }
}
