//! `-o`, for programs.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::terminal::{self, is_unsafe, plain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    Name,
}

impl Format {
    pub fn print(
        self,
        value: &impl Serialize,
        names: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        terminal::print(&match self {
            Self::Json => json(value)?,
            Self::Yaml => yaml(value)?,
            Self::Name => names.into_iter().map(|name| plain(&name) + "\n").collect(),
        })
    }
}

fn must_be_escaped(c: char) -> bool {
    c != '\n' && is_unsafe(c)
}

/// serde_json leaves some controls as they are. They can occur only in strings.
fn json(value: &impl Serialize) -> Result<String> {
    let show = |c| if must_be_escaped(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(serde_json::to_string_pretty(value)?.chars().map(show).collect::<String>() + "\n")
}

/// JSON is YAML too, and can escape anything.
fn yaml(value: &impl Serialize) -> Result<String> {
    let text = serde_saphyr::to_string(&serde_json::to_value(value)?)?;
    if text.contains(must_be_escaped) { json(value) } else { Ok(text) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn escapes_keep_the_value_and_spare_the_terminal() {
        for text in ["\x1b[2J", "\u{9b}2J\x7f", "a\u{202e}b", "0123"] {
            let value = json!({"id": text});
            let (json, yaml) = (json(&value).unwrap(), yaml(&value).unwrap());
            assert!(!json.contains(must_be_escaped) && !yaml.contains(must_be_escaped));
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), value);
        }
    }
}
