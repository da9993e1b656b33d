//! Names of PostgreSQL objects. Each displays as quoted SQL, so that a user's text stays text.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// PostgreSQL cuts a longer name in silence.
const MAX_BYTES: usize = 63;

/// The name of a schema, table, column or publication, exactly as the catalog holds it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Identifier(String);

/// For a name that the server gave. In another encoding than UTF-8 it may have more bytes here than there.
impl TryFrom<String> for Identifier {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || name.contains('\0') { Self::new(&name) } else { Ok(Self(name)) }
    }
}

impl Identifier {
    pub fn new(name: &str) -> Result<Self, String> {
        if name.is_empty() || name.len() > MAX_BYTES || name.contains('\0') {
            return Err(format!(
                "{name:?} is no PostgreSQL name, which has 1 to {MAX_BYTES} bytes"
            ));
        }
        Ok(Self(name.to_owned()))
    }

    /// This name followed by `suffix`. A name too long for that is cut, and kept apart from others by a hash.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let whole = format!("{}{suffix}", self.0);
        if whole.len() <= MAX_BYTES {
            return Self(whole);
        }
        let tail = format!("_{}{suffix}", short_hash(&self.0));
        let end = self.0.floor_char_boundary(MAX_BYTES.saturating_sub(tail.len()));
        Self(format!("{}{tail}", &self.0[..end]))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.replace('"', "\"\""))
    }
}

/// The name of a replication slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotName(String);

impl SlotName {
    pub fn new(name: &str) -> Result<Self, String> {
        if name.is_empty() || name.len() > MAX_BYTES || !name.chars().all(Self::allows) {
            return Err(format!(
                "{name:?} is no slot name, which has 1 to {MAX_BYTES} of a-z, 0-9 and _"
            ));
        }
        Ok(Self(name.to_owned()))
    }

    /// The default for a pipeline. The hash keeps `a-b/c` apart from `a/b-c`, and long names apart once cut.
    pub(crate) fn derive(namespace: &str, name: &str) -> Self {
        let hash = short_hash(&format!("{namespace}/{name}"));
        let readable: String = format!("outbox_{namespace}_{name}")
            .chars()
            .map(|c| if Self::allows(c) { c } else { '_' })
            .take(MAX_BYTES - hash.len() - 1)
            .collect();
        Self(format!("{readable}_{hash}"))
    }

    pub fn temporary(number: u32) -> Self {
        Self(format!("outbox_temporary_{number:08x}"))
    }

    fn allows(c: char) -> bool {
        matches!(c, 'a'..='z' | '0'..='9' | '_')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

/// A table and its schema.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: Identifier,
    pub name: Identifier,
}

impl TableName {
    pub fn new(schema: &str, name: &str) -> Result<Self, String> {
        Ok(Self { schema: Identifier::new(schema)?, name: Identifier::new(name)? })
    }

    /// Reads `table` or `schema.table`. Case is kept; a part needs double quotes only if it holds a dot or a quote.
    pub fn parse(text: &str) -> Result<Self, String> {
        let [schema, name] = split_table(text)?;
        Self::new(&schema.join("*"), &name.join("*"))
    }

    /// Schema and name, to look up in the catalog.
    pub fn parts(&self) -> [&str; 2] {
        [self.schema.as_str(), self.name.as_str()]
    }

    /// `schema.table`, with no quotes.
    pub fn path(&self) -> String {
        self.parts().join(".")
    }
}

/// Gives the schema and the name, each cut at the stars that stand outside quotes.
pub(crate) fn split_table(text: &str) -> Result<[Vec<String>; 2], String> {
    let (mut parts, mut pieces, mut piece) = (Vec::new(), Vec::new(), String::new());
    let mut quoted = false;
    let mut chars = text.chars().chain(['.']).peekable();
    while let Some(c) = chars.next() {
        match c {
            '"' if quoted && chars.next_if_eq(&'"').is_some() => piece.push('"'),
            '"' => quoted = !quoted,
            '*' | '.' if !quoted => pieces.push(std::mem::take(&mut piece)),
            c => piece.push(c),
        }
        if c == '.' && !quoted {
            parts.push(std::mem::take(&mut pieces));
            if parts.len() > 2 {
                break;
            }
        }
    }
    if parts.len() == 1 {
        parts.insert(0, vec!["public".into()]);
    }
    let parts = parts.try_into().ok().filter(|_| !quoted);
    parts.ok_or_else(|| format!("{text:?} is neither table nor schema.table"))
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text.as_bytes())[..4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_its_case_and_is_quoted() {
        for (text, sql) in [
            ("outbox", r#""public"."outbox""#),
            ("cap.Published", r#""cap"."Published""#),
            (r#""a.b"."c""d""#, r#""a.b"."c""d""#),
            ("x; drop table y", r#""public"."x; drop table y""#),
        ] {
            assert_eq!(TableName::parse(text).unwrap().to_string(), sql);
        }
        for text in ["", "a.", "a.b.c", "\"a", &"x".repeat(64)] {
            assert!(TableName::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn derived_slots_are_valid_and_distinct() {
        assert_ne!(SlotName::derive("a-b", "c"), SlotName::derive("a", "b-c"));
        let long = |last| SlotName::derive("shop", &format!("{}.{last}", "x".repeat(200)));
        assert_ne!(long('a'), long('b'));
        assert_eq!(SlotName::new(long('a').as_str()), Ok(long('a')));
    }

    #[test]
    fn a_suffix_survives_a_long_name() {
        let name = |last| Identifier::new(&format!("{}{last}", "é".repeat(31))).unwrap();
        let (a, b) = (name('a').with_suffix("_default"), name('b').with_suffix("_default"));
        assert_ne!(a, b);
        assert!(a.as_str().len() <= MAX_BYTES && a.as_str().ends_with("_default"));
    }
}
