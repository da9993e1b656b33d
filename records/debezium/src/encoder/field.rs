//! A column that a record is made of, with the schema that the catalog gives it.

use outbox_model::{StreamColumn, Table};

use super::{schema, value::Value};
use crate::mapping::{ColumnType, Kind, Mapping, Modes};

pub struct Field {
    pub name: String,
    pub index: usize,
    pub kind: Kind,
    /// Its schema without the default and the closing brace.
    pub schema: String,
    /// In PostgreSQL's text form.
    default: Option<String>,
    modes: Modes,
}

/// The type is the row's own. Only the catalog knows enums and domains.
pub fn column_type<'a>(column: &'a StreamColumn, table: Option<&Table>) -> ColumnType<'a> {
    let (name, modifier) = (column.type_name.as_str(), column.modifier);
    match table.and_then(|table| table.column(&column.name)) {
        Some(found) => ColumnType::new(name, modifier, &found.declared),
        None => ColumnType { name, modifier, is_enum: false },
    }
}

impl Field {
    pub fn new(
        name: &str,
        columns: &[StreamColumn],
        table: Option<&Table>,
        mapping: &Mapping,
    ) -> Option<Self> {
        let (index, column) = columns.iter().enumerate().find(|(_, column)| column.name == name)?;
        let kind = Kind::of(column_type(column, table))?;
        let known = table.and_then(|table| table.column(name)).filter(|_| kind != Kind::Member);
        let declared = known.map(|known| known.declared.clone()).unwrap_or_default();
        let optional = known.is_none_or(|known| known.nullable)
            && declared.domain.as_ref().is_none_or(|domain| domain.nullable);
        let labels = declared.labels.unwrap_or_default().join(",");
        let default = declared.default.filter(|_| declared.domain.is_none());
        Some(Self {
            name: name.into(),
            index,
            schema: schema::of_column(&kind, optional, &labels, &mapping.modes),
            default: default.and_then(|default| default_text(&default, &column.type_name, &kind)),
            kind,
            modes: mapping.modes,
        })
    }

    /// What the schema gives as the default. It never takes the place of a NULL.
    pub fn default(&self) -> Option<Value<'_>> {
        Value::read(self.default.as_deref()?, &self.kind, &self.modes)
    }
}

/// Debezium evaluates nothing. It takes an expression's first literal, and a stand-in for a function.
fn default_text(expression: &str, type_name: &str, kind: &Kind) -> Option<String> {
    let stand_in = match kind {
        Kind::Text if matches!(type_name, "text" | "varchar" | "bpchar") => "",
        Kind::Xml => "",
        Kind::Bool => "false",
        Kind::Integer(_) if type_name != "oid" => "0",
        Kind::Float(_) | Kind::Decimal(_) => "0.0",
        Kind::Json => "{}",
        Kind::Uuid => "00000000-0000-0000-0000-000000000000",
        Kind::Date | Kind::Timestamp(_) | Kind::ZonedTimestamp(_) => "1970-01-01",
        Kind::Time(_) | Kind::Interval => "00:00:00",
        Kind::Enum => return literal(expression).filter(|_| expression.starts_with('\'')),
        _ => return None,
    };
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_.".contains(&it))
    };
    let bare = expression.strip_prefix('(').unwrap_or(expression);
    let is_function = bare.split_once('(').is_some_and(|(name, _)| is_name(name))
        || ["CURRENT_TIMESTAMP", "CURRENT_TIME", "CURRENT_DATE", "LOCALTIME", "LOCALTIMESTAMP"]
            .contains(&expression);
    if is_function {
        Some(stand_in.into())
    } else if expression.contains('\'') {
        literal(expression)
    } else {
        (!expression.starts_with("NULL::")).then(|| expression.into())
    }
}

fn literal(expression: &str) -> Option<String> {
    let (mut text, mut rest) = (String::new(), expression.split_once('\'')?.1);
    loop {
        let (part, after) = rest.split_once('\'')?;
        text += part;
        let Some(after) = after.strip_prefix('\'') else { return Some(text) };
        text.push('\'');
        rest = after;
    }
}
