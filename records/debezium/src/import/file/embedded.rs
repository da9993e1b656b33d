//! The JSON objects in a script, an `.http` file or any other text.
//!
//! Only what stands just before an object decides how it is quoted, so the rest of the text may be in any language.

use std::{iter, sync::LazyLock};

use anyhow::{Result, anyhow};
use regex::{Captures, Regex};
use serde_json::Value;

use super::shell;

/// With its first name, since a function's body may start with a quote too.
static START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"\{\s*\\?"[^"\n]*"\s*:"#).expect("it is a constant"));

/// The opening of a here-document and the rest of its command, at the end of a text.
static HERE_DOCUMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"<<-?[ \t]*(['"\\]?)([\w-]+)(?:\\\n|[^\n])*\n\s*$"#).expect("it is a constant")
});

static URL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"/connectors/([^/\s"']+)/config"#).expect("it is a constant"));

/// As in `"database.port": $PORT`.
static UNQUOTED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"("\s*:\s*)(?:\$(\w+)|(\$?\{\{[^{}"]*\}\}|\$\{[^{}"]*\}))(\s*[,}])"#)
        .expect("it is a constant")
});

pub struct Object {
    /// As the command that sends it would get it.
    pub text: String,
    /// From `/connectors/NAME/config`, to which a map with no name is sent.
    pub name_in_url: Option<String>,
}

impl Object {
    pub fn parse(&self) -> Result<Value> {
        let parse = |text: &str| jsonc_parser::parse_to_serde_value(text, &Default::default());
        let quote = |found: &Captures<'_>| {
            let placeholder = match found.get(2) {
                Some(name) => format!("${{{}}}", name.as_str()),
                None => found[3].to_owned(),
            };
            format!("{}\"{placeholder}\"{}", &found[1], &found[4])
        };
        parse(&self.text)
            .or_else(|_| parse(&UNQUOTED.replace_all(&self.text, quote)))
            .map_err(|error| anyhow!("it is not JSON: {error}, counted from its first brace"))
    }
}

pub fn without_comment_lines(text: &str) -> String {
    let is_comment = |line: &str| line.starts_with('#') || line.starts_with("//");
    text.split_inclusive('\n').filter(|line| !is_comment(line.trim_start())).collect()
}

/// Those that are inside no other.
pub fn objects(mut rest: &str) -> impl Iterator<Item = Object> {
    iter::from_fn(move || {
        let start = START.find(rest)?;
        let (before, is_escaped) = (&rest[..start.start()], start.as_str().contains('\\'));
        let lead = before.trim_end();
        let from_quote = &rest[lead.len().saturating_sub(lead.ends_with('\'').into())..];
        rest = &rest[before.len()..];

        let mut text = if let Some(opening) = HERE_DOCUMENT.captures(before) {
            let lines = rest.split_inclusive('\n').take_while(|line| line.trim() != &opening[2]);
            let body;
            (body, rest) = rest.split_at(lines.map(str::len).sum());
            if opening[1].is_empty() { shell::here_document(body) } else { body.to_owned() }
        } else if is_escaped {
            // Quotes may close and open again, around a variable.
            shell::double_quoted(&mut rest) + &shell::word(&mut rest)
        } else if lead.ends_with('\'') && !lead.ends_with("@'") {
            rest = from_quote;
            shell::word(&mut rest)
        } else {
            let object;
            (object, rest) = rest.split_at(length_of_object(rest));
            // In PowerShell's @"..."@ a backtick is the escape.
            if lead.ends_with("@\"") { object.replace("`$", "$") } else { object.to_owned() }
        };
        text.truncate(length_of_object(&text));
        Some(Object { text, name_in_url: name_in_url(before, rest) })
    })
}

/// Up to the brace that closes the first one, or else all.
fn length_of_object(text: &str) -> usize {
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => depth += 1,
            b'}' if !in_string && depth == 1 => return at + 1,
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

/// From the rest of the object's command, or else the last before it.
fn name_in_url(before: &str, after: &str) -> Option<String> {
    let after = &after[..START.find(after).map_or(after.len(), |next| next.start())];
    let mut line_ends = after.match_indices('\n').map(|(at, _)| &after[..at]);
    let command = line_ends.find(|text| !text.ends_with('\\')).unwrap_or(after);
    let found = URL.captures(command).or_else(|| URL.captures_iter(before).last());
    found.map(|found| found[1].to_owned())
}
