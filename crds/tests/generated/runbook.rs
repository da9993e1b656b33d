//! Renders the runbook: an entry for every reason, with what `runbook.md` here adds to it.
//!
//! That file names only the first reason of each section, and those that it has more to say about.
//! The others follow in the order of `reason.rs`.

use std::fmt::Write;

use outbox_crds::Reason;

const OUTLINE: &str = include_str!("runbook.md");

pub fn reasons() -> impl Iterator<Item = Reason> {
    Reason::ALL.iter().copied().chain([Reason::Unrecognized])
}

pub fn page() -> String {
    let mut blocks = OUTLINE.split("\n### ");
    let mut page = blocks.next().unwrap().to_owned();
    let mut blocks = blocks.map(|block| block.split_once('\n').unwrap()).peekable();
    let mut next_section = None;
    for reason in reasons() {
        let named = blocks.next_if(|(name, _)| *name == reason.to_string());
        if named.is_some() {
            page.extend(next_section.take().map(|section| format!("\n## {section}")));
        }
        write!(page, "\n### {reason}\n\n{}\n", entry(reason)).unwrap();
        if let Some((_, text)) = named {
            let (note, section) = text.split_once("\n## ").unzip();
            page.push_str(note.unwrap_or(text));
            next_section = section;
        }
    }
    assert_eq!(
        blocks.next(),
        None,
        "runbook.md has an entry that is no reason, or is out of order"
    );
    let sections = page.lines().filter_map(|line| line.strip_prefix("## "));
    let links = Vec::from_iter(sections.map(|title| format!("- [{title}](#{})", anchor(title))));
    page.replace("{contents}", &links.join("\n"))
}

fn entry(reason: Reason) -> String {
    let meaning = match reason {
        Reason::Unrecognized => "A newer relay gave a reason that this operator does not know.",
        _ => reason.meaning(),
    };
    let text = match (reason.is_good(), reason.stalls()) {
        (true, _) => return format!("{meaning} There is nothing to do."),
        (_, true) => format!("{meaning} This stalls."),
        _ => meaning.into(),
    };
    format!("{text}\n\n**Remedy:** {}", reason.remedy().replace('*', "\\*"))
}

/// As GitHub makes it from a heading.
pub fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(',', "").replace(' ', "-")
}
