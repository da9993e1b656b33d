//! What a column is declared with beyond its type. Debezium writes it into the schemas of its records.

use serde::Deserialize;

use super::Table;
use outbox_crds::{Problem, debezium::Mapping};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Declared {
    /// The expression, as PostgreSQL prints it.
    pub default: Option<String>,
}

/// A [`Declared`], from `pg_attribute`, `pg_attrdef` and `pg_type t`.
///
/// Given the table, `pg_get_expr` waits for its lock. It needs the table only to name columns, which
/// a default cannot mention and a generated column can.
pub(super) const DECLARED: &str =
    "json_build_object('default', CASE WHEN attgenerated = '' THEN pg_get_expr(adbin, 0) END)";

impl Table {
    /// Whether `record.debezium` can be followed on this table.
    pub(super) fn suits(&self, mapping: &Mapping) -> Result<(), Problem> {
        mapping.require(&self.streamed().map(|column| column.name.as_str()).collect::<Vec<_>>())
    }
}
