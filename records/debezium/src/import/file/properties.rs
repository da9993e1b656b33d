//! Java's properties files.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use encoding_rs::UTF_8;
use java_properties::PropertiesIter;
use regex::Regex;

use crate::import::draft::Settings;

static PROPERTY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"^[^\s:="'{\[]+\s*="#).expect("it is a constant"));

/// The lines that are neither blank nor a comment, trimmed.
pub fn significant_lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\r', '\n']).map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with(['#', '!']))
}

/// Whether `text` starts with a property. A script may start with an assignment, too.
pub fn is_likely(text: &str) -> bool {
    !text.starts_with("#!/")
        && significant_lines(text).next().is_some_and(|line| PROPERTY.is_match(line))
}

pub fn parse(text: &str) -> Result<Settings> {
    let mut settings = Settings::new();
    PropertiesIter::new_with_encoding(without_comments(text).as_bytes(), UTF_8)
        .read_into(|key, value| drop(settings.insert(key, value)))
        .map_err(|error| anyhow!("it is no properties file: {error}"))?;
    Ok(settings)
}

/// The parser would read escapes in comments, which Java does not. Lines keep their numbers.
fn without_comments(text: &str) -> String {
    let (mut kept, mut continues) = (String::new(), false);
    for line in text.replace("\r\n", "\n").split(['\r', '\n']) {
        if continues || !line.trim_start_matches([' ', '\t', '\x0c']).starts_with(['#', '!']) {
            kept.push_str(line);
            continues = line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
        }
        kept.push('\n');
    }
    kept
}
