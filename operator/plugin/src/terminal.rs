//! All that is printed passes through here. Ids, topics and messages come from the database, so any
//! character that a terminal would act on is shown as an escape.

use std::io::{ErrorKind, Write, stderr, stdout};

use anyhow::{Context, Result};
use jiff::Timestamp;

/// Controls, and what reorders text or breaks a line.
pub fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that does nothing but show.
pub fn plain(text: &str) -> String {
    let show = |c: char| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

/// To standard output, as it is. A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// One line to standard error.
pub fn say(line: &str) {
    let _ = writeln!(stderr(), "{}", plain(line));
}

/// Lines of at most `width` characters, but for a word that is longer.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in plain(text).split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// Columns as kubectl sets them. The first row is the heading.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let clean = |row: Vec<String>| Vec::from_iter(row.iter().map(|cell| plain(cell)));
    let rows = Vec::from_iter(rows.into_iter().map(clean));
    let width = |column: usize| {
        rows.iter().flat_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths = Vec::from_iter((0..).map_while(width));
    let line = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count())
        };
        let cells = row.iter().zip(&widths).map(pad);
        format!("{}\n", Vec::from_iter(cells).join("   ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// In the one unit that suits it.
pub fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_can_steer_the_terminal_or_forge_a_row() {
        let rows = [["ID", "WHY"], ["\x1b[2J\n\u{9b}\u{202e}é", "x"]];
        assert_eq!(
            table(rows.map(|row| row.map(String::from).to_vec())),
            "ID                           WHY\n\\u{1b}[2J\\n\\u{9b}\\u{202e}é   x\n"
        );
    }
}
