//! Text with `$(column)` references, written as in a Pod's `env`.

use std::fmt;

use outbox_crds::TableName;

/// A logical message has no table, so there these are members like any other.
const TABLE_REFERENCES: [&str; 2] = ["@schema", "@table"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Text(String),
    Column(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(Vec<Part>);

impl Template {
    /// `$$` stands for `$`, and so does a `$` that starts no reference. Debezium's `${column}` is refused.
    pub fn parse(source: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut text = String::new();
        let mut rest = source;
        while let Some((before, after)) = rest.split_once('$') {
            text.push_str(before);
            if let Some(reference) = after.strip_prefix('(') {
                let (column, after) = reference
                    .split_once(')')
                    .filter(|(column, _)| !column.is_empty())
                    .ok_or_else(|| format!("{source:?} has a $( with no column and ) after it"))?;
                parts.push(Part::Text(std::mem::take(&mut text)));
                parts.push(Part::Column(column.to_owned()));
                rest = after;
            } else if let Some(reference) = after.strip_prefix('{') {
                let name = reference.split('}').next().unwrap_or(reference);
                return Err(format!(
                    "${{{name}}} is no reference; write $({name}) for the column, or $${{{name}}} for that very text"
                ));
            } else {
                text.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        parts.push(Part::Text(text + rest));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self(parts))
    }

    /// Puts the names of the table in the place of `$(@schema)` and `$(@table)`, unless a column is called so.
    pub fn bind(&mut self, table: &TableName, has_column: impl Fn(&str) -> bool) {
        for part in &mut self.0 {
            if let Part::Column(name) = part
                && let Some(index) = TABLE_REFERENCES.iter().position(|known| known == name)
                && !has_column(name)
            {
                *part = Part::Text(table.parts()[index].into());
            }
        }
    }

    /// Whether it can differ between two rows of one table.
    pub fn varies_by_row(&self) -> bool {
        self.columns().any(|name| !TABLE_REFERENCES.contains(&name))
    }

    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            Part::Column(name) => Some(name.as_str()),
            Part::Text(_) => None,
        })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(&text.replace('$', "$$")),
            Part::Column(name) => write!(f, "$({name})"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_escapes_and_lone_dollars() {
        let template = Template::parse("a$b.$(Type)$$(x)$").unwrap();
        let text = |text: &str| Part::Text(text.into());
        assert_eq!(template.parts(), [text("a$b."), Part::Column("Type".into()), text("$(x)$")]);
        assert_eq!(Template::parse(&template.to_string()), Ok(template));
    }

    #[test]
    fn braces_are_refused_unless_their_dollar_is_doubled() {
        for source in ["${id}", "a.${id}.$(b)", "$$${id}", "${id"] {
            assert!(Template::parse(source).unwrap_err().contains("write $(id) "), "{source}");
        }
        let literal = Template::parse("$${id}").unwrap();
        assert_eq!(literal.parts(), [Part::Text("${id}".into())]);
        assert_eq!(literal.to_string(), "$${id}");
    }

    #[test]
    fn an_unfinished_reference_is_refused() {
        for source in ["events.$(type", "$()"] {
            assert!(Template::parse(source).unwrap_err().contains("no column and )"));
        }
    }
}
