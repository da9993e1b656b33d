//! `runbook`. The page is a part of the program, so it can be read wherever the plugin runs.

use anyhow::{Context, Result};

use crate::{Outcome, terminal};

const PAGE: &str = include_str!("../../../docs/runbook.md");

pub fn run(reason: Option<&str>) -> Result<Outcome> {
    let text = match reason {
        Some(reason) => entry(reason).with_context(|| {
            format!(
                "the runbook has no entry for {reason:?}. kubectl outbox runbook prints all of it."
            )
        })?,
        None => PAGE.into(),
    };
    terminal::print(&text).map(|()| Outcome::Good)
}

/// The section with this heading, or whose table has a row for it.
pub fn entry(reason: &str) -> Option<String> {
    let (heading, row) =
        (format!("## {reason}\n").to_lowercase(), format!("\n| `{reason}` |").to_lowercase());
    let is_it = |section: &&str| {
        let section = section.to_lowercase();
        section.starts_with(&heading) || section.contains(&row)
    };
    PAGE.split("\n\n#").find(is_it).map(|section| format!("#{}\n", section.trim_end()))
}
