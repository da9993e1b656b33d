//! `docs` and `runbook`. The manual is a part of the program, so a link in a message or an alert can be
//! followed wherever the plugin runs, with no network.

use anyhow::{Context, Result};

use crate::{Outcome, terminal};

macro_rules! pages {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../docs/", $name, ".md")))),*]
    };
}

/// The pages for users, in the order of `SUMMARY.md`.
const PAGES: &[(&str, &str)] = pages! {
    "tutorial"
    "operator" "tables" "applications" "security" "identity" "failover" "exactly-once" "schemas"
    "tenants" "gitops" "relay" "migration"
    "aws" "azure" "google" "confluent-cloud" "neon" "supabase" "postgres-operators"
    "bad-events" "verify" "replay" "renaming" "detaching" "upgrading"
    "concepts" "guarantees" "journal" "glossary"
    "runbook" "alerts" "api" "kubectl" "records" "debezium-records" "monitoring" "limits" "performance"
};

pub fn docs(link: Option<&str>) -> Result<Outcome> {
    let text = match link {
        Some(link) => follow(link).with_context(|| {
            format!("the manual has no {link:?}. kubectl outbox docs lists its pages.")
        })?,
        None => contents(),
    };
    terminal::print(&text).map(|()| Outcome::Good)
}

pub fn runbook(reason: Option<&str>) -> Result<Outcome> {
    let Some(reason) = reason else { return docs(Some("runbook")) };
    let text = entry(reason).with_context(|| {
        format!("the runbook has no entry for {reason:?}. kubectl outbox runbook prints all of it.")
    })?;
    let hint = text.contains("](").then_some("\nTo follow a link: kubectl outbox docs LINK\n");
    terminal::print(&(text + hint.unwrap_or_default())).map(|()| Outcome::Good)
}

/// The section on a reason or an alert, or the one whose table has a row for it.
pub fn entry(reason: &str) -> Option<String> {
    let (runbook, reason) = (page("runbook")?, reason.to_lowercase());
    let row = format!("\n| `{reason}` |");
    let with_row = || sections(runbook).find(|section| section.to_lowercase().contains(&row));
    let own = section(runbook, &reason).or_else(|| section(page("alerts")?, &reason));
    own.or_else(|| with_row().map(|text| format!("{}\n", text.trim_end())))
}

/// Takes a link as messages, alerts and pages write it: `docs/PAGE.md#ANCHOR`, or any less of that.
/// A bare `#ANCHOR` is one of the runbook or an alert.
fn follow(link: &str) -> Option<String> {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    match (path.trim_start_matches("docs/").trim_end_matches(".md"), anchor) {
        ("", _) => entry(anchor),
        (name, "") => page(name).map(String::from),
        (name, _) => section(page(name)?, anchor),
    }
}

fn contents() -> String {
    let line = |(name, text): &(&str, &str)| {
        format!("{name:20}{}\n", heading(text).map_or("", |(_, title)| title))
    };
    PAGES.iter().map(line).collect()
}

fn page(name: &str) -> Option<&'static str> {
    PAGES.iter().find(|(own, _)| *own == name).map(|(_, text)| *text)
}

/// With its subsections.
fn section(page: &str, anchor: &str) -> Option<String> {
    let has_anchor = |text: &&str| heading(text).is_some_and(|(_, it)| anchor_of(it) == anchor);
    let mut rest = sections(page).skip_while(|text| !has_anchor(text));
    let first = rest.next()?;
    let level = |text: &str| heading(text).map(|(level, _)| level);
    let below = String::from_iter(rest.take_while(|text| level(text) > level(first)));
    Some(format!("{}\n", format!("{first}{below}").trim_end()))
}

/// Cuts a page before each heading. A comment in a block of code is not one.
fn sections(page: &str) -> impl Iterator<Item = &str> {
    let (mut cuts, mut offset, mut is_code) = (Vec::new(), 0, false);
    for line in page.split_inclusive('\n') {
        is_code ^= line.trim_start().starts_with("```");
        cuts.extend((!is_code && heading(line).is_some()).then_some(offset));
        offset += line.len();
    }
    cuts.push(page.len());
    (1..cuts.len()).map(move |index| &page[cuts[index - 1]..cuts[index]])
}

/// The level and the title of the first line.
fn heading(text: &str) -> Option<(usize, &str)> {
    let (marks, title) = text.lines().next()?.split_once(' ')?;
    (!marks.is_empty() && marks.chars().all(|c| c == '#')).then_some((marks.len(), title))
}

/// As GitHub and mdBook make it.
fn anchor_of(title: &str) -> String {
    let kept = title.chars().filter(|c| c.is_alphanumeric() || matches!(c, ' ' | '-' | '_'));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

#[cfg(test)]
mod tests {
    use outbox_crds::Reason;

    use super::*;

    fn links(text: &str) -> impl Iterator<Item = &str> {
        text.split("](").skip(1).filter_map(|rest| rest.split(')').next())
    }

    #[test]
    fn it_holds_every_page_for_users() {
        let summary = include_str!("../../../docs/SUMMARY.md");
        let (for_users, _) = summary.split_once("# For contributors").unwrap();
        let listed = links(for_users).filter_map(|link| link.strip_suffix(".md"));
        let listed = Vec::from_iter(listed.filter(|name| *name != "index"));
        assert_eq!(Vec::from_iter(PAGES.iter().map(|(name, _)| *name)), listed);
    }

    #[test]
    fn a_link_gives_its_section_with_the_subsections_and_no_more() {
        let text = follow("docs/guarantees.md#gaps").unwrap();
        assert!(text.starts_with("## Gaps\n") && text.contains("\n### Existing rows\n"), "{text}");
        assert!(!text.contains("\n## "), "{text}");
        assert_eq!(follow("guarantees#gaps"), Some(text));
        assert_eq!(follow("aws").as_deref(), page("aws"));
        assert_eq!(follow("#gaphalted"), entry("GapHalted"));
        for link in ["", "#", "nothing", "aws#nothing", "../README.md"] {
            assert_eq!(follow(link), None, "{link}");
        }
        let commented = "# A\n\n```sh\n# b\n```\n\n# B\n";
        assert_eq!(section(commented, "b").unwrap(), "# B\n");
    }

    #[test]
    fn the_links_of_remedies_alerts_and_the_runbook_can_be_followed() {
        let remedies = Reason::ALL.iter().flat_map(|it| it.remedy().split("outbox docs ").skip(1));
        let remedies = remedies.filter_map(|rest| rest.split([' ', ',']).next());
        let rules = include_str!("../../../deploy/monitoring/alerts.yaml");
        let values = |key| rules.lines().filter_map(move |line| line.trim().strip_prefix(key));
        let entries = links(page("runbook").unwrap().split_once("\n## ").unwrap().1);
        for link in remedies.chain(values("runbook_url: ")).chain(entries) {
            assert!(follow(link).is_some(), "{link}");
        }
        for alert in values("- alert: ") {
            assert!(entry(alert).unwrap().starts_with(&format!("## {alert}\n")), "{alert}");
        }
    }
}
