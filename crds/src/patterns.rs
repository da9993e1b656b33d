//! Names in which `*` stands for any text.

use crate::{Identifier, TableName, names::split_table};

/// The pieces of text between the stars.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(Vec<String>);

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self(text.split('*').map(String::from).collect())
    }

    /// Matches `text` alone, whatever it holds.
    pub fn exactly(text: &str) -> Self {
        Self(vec![text.into()])
    }

    /// The one text that it matches, if it has no star.
    pub fn exact(&self) -> Option<&str> {
        let [text] = &self.0[..] else { return None };
        Some(text)
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        let [first, middle @ .., last] = &self.0[..] else {
            return self.exact().map(str::as_bytes) == Some(text);
        };
        let rest =
            text.strip_prefix(first.as_bytes()).and_then(|it| it.strip_suffix(last.as_bytes()));
        let after = |rest: &[u8], piece: &String| {
            let start = (0..=rest.len()).find(|at| rest[*at..].starts_with(piece.as_bytes()))?;
            Some(start + piece.len())
        };
        rest.and_then(|rest| {
            middle.iter().try_fold(rest, |rest, piece| rest.get(after(rest, piece)?..))
        })
        .is_some()
    }

    /// The same for SQL's `LIKE`.
    pub fn like(&self) -> String {
        let escaped =
            |piece: &String| piece.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
        Vec::from_iter(self.0.iter().map(escaped)).join("%")
    }
}

/// An entry of `outbox.tables`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TablePattern {
    pub schema: Pattern,
    pub name: Pattern,
}

impl TablePattern {
    /// Reads it as a [`TableName`]. A star in double quotes is only a star.
    pub fn parse(text: &str) -> Result<Self, String> {
        let [schema, name] = split_table(text)?;
        for pieces in [&schema, &name] {
            Identifier::new(&pieces.join("*"))?;
        }
        Ok(Self { schema: Pattern(schema), name: Pattern(name) })
    }

    /// The one table that it names, if it has no star.
    pub fn exact(&self) -> Option<TableName> {
        TableName::new(self.schema.exact()?, self.name.exact()?).ok()
    }

    pub fn matches(&self, schema: &str, name: &str) -> bool {
        self.schema.matches(schema.as_bytes()) && self.name.matches(name.as_bytes())
    }

    /// Reads a list that was valid when it was stored.
    pub fn parse_all(list: &[String]) -> Vec<Self> {
        list.iter().flat_map(|text| Self::parse(text)).collect()
    }
}

impl From<&TableName> for TablePattern {
    fn from(TableName { schema, name }: &TableName) -> Self {
        Self { schema: Pattern::exactly(schema.as_str()), name: Pattern::exactly(name.as_str()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, yes, no) in [
            ("a*b*a", "aba", "ab"),
            ("a*a", "aa", "a"),
            ("a**", "a", "ba"),
            ("*", "", "\0"),
            ("t_%*", "t_%1", "tx%1"),
            ("outbox", "outbox", "Outbox"),
        ] {
            let matches = |text: &str| Pattern::new(pattern).matches(text.as_bytes());
            assert!(matches(yes) && (!matches(no) || pattern == "*"), "{pattern}");
        }
        assert_eq!(Pattern::new(r"t_%\*").like(), r"t\_\%\\%");
    }

    #[test]
    fn a_pattern_is_in_public_unless_it_has_a_schema_and_quotes_keep_a_star() {
        let pattern = |text| TablePattern::parse(text).unwrap();
        assert!(pattern("*_outbox").matches("public", "a_outbox"));
        assert!(!pattern("*_outbox").matches("other", "a_outbox"));
        assert!(pattern("tenant_*.outbox").matches("tenant_a.b", "outbox"));
        assert_eq!(pattern(r#"s."a*""#).exact(), TableName::parse("s.a*").ok());
        assert!(["", "a.", "*.*.*"].iter().all(|text| TablePattern::parse(text).is_err()));
    }
}
