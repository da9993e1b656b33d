//! What a column is declared with beyond its type. Debezium writes it into the schemas of its records.

use outbox_crds::{
    Problem,
    debezium::{ColumnType, Mapping},
};
use serde::Deserialize;

use super::Table;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Declared {
    /// The expression, as PostgreSQL prints it.
    pub default: Option<String>,
    /// Of an enum, or of the enum that an array holds, in their order.
    pub labels: Option<Vec<String>>,
    pub domain: Option<Domain>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Domain {
    pub modifier: i32,
    pub nullable: bool,
}

/// A [`Declared`], from `pg_attribute`, `pg_attrdef` and `pg_type t`.
///
/// Given the table, `pg_get_expr` waits for its lock. It needs the table only to name columns, which
/// a default cannot mention and a generated column can.
pub(super) const DECLARED: &str = "json_build_object(
    'default', CASE WHEN attgenerated = '' THEN pg_get_expr(adbin, 0) END,
    'labels', (SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum
        WHERE enumtypid IN (t.oid, t.typbasetype, t.typelem)),
    'domain', CASE WHEN t.typtype = 'd'
        THEN json_build_object('modifier', t.typtypmod, 'nullable', NOT t.typnotnull) END)";

impl Declared {
    /// Completes what a column says of its own type.
    pub fn column_type<'a>(&self, name: &'a str, modifier: i32) -> ColumnType<'a> {
        let of_domain = self.domain.as_ref().filter(|_| modifier < 0);
        let modifier = of_domain.map_or(modifier, |domain| domain.modifier);
        ColumnType { name, modifier, is_enum: self.labels.is_some() }
    }
}

impl Table {
    /// Whether `record.debezium` can be followed on this table.
    pub(super) fn suits(&self, mapping: &Mapping) -> Result<(), Problem> {
        mapping.require(&self.streamed().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
        mapping.require_types(|name| {
            // A table that is yet to be created has no types.
            let column = self.streamed().find(|it| it.name == name && !it.type_name.is_empty())?;
            Some(column.declared.column_type(&column.type_name, column.modifier))
        })
    }
}
