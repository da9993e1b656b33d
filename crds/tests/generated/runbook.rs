//! Renders the runbook from `reason.rs` and from `runbook.md` here, which follows the same order.
//!
//! In that file, the entry of a reason that is not good begins with the lines `risk:` and `done:`, and
//! goes on with what to run. `{name}` stands for one of [`PHRASES`].

use std::fmt::Write;

use outbox_crds::Reason;

const OUTLINE: &str = include_str!("runbook.md");

const PHRASES: &[(&str, &str)] = &[
    ("{waiting}", "No, but they are delayed. Events wait in PostgreSQL, and WAL grows meanwhile."),
    ("{flowing}", "No. This does not stop delivery."),
    ("{one table}", "No, but they are delayed. They wait in their table, while other tables flow."),
    (
        "{token}",
        "No. Events flow while the relay's connections stay open, and then wait in PostgreSQL.",
    ),
    (
        "{wal}",
        "Not yet. But WAL can fill the database's disk, and a slot that PostgreSQL invalidates leaves a \
         [gap](guarantees.md#gaps).",
    ),
    ("{status}", "```sh\nkubectl outbox status NAME\n```"),
    ("{edit}", "```sh\nkubectl edit outbox NAME\n```"),
    ("{secret}", "```sh\nkubectl edit secret SECRET   # takes plain text under stringData\n```"),
    ("{log}", "```sh\nkubectl logs -l outbox-operator.io/pipeline=NAME --tail=20\n```"),
    ("{pods}", "```sh\nkubectl describe pods -l outbox-operator.io/pipeline=NAME\n```"),
    ("{task}", "```sh\nkubectl describe outboxtask TASK\n```"),
    (
        "{writers}",
        "This lists the oldest transactions that are writing:\n\n```sql\n\
         SELECT pid, usename, application_name, state, xact_start\n\
         FROM pg_stat_activity WHERE backend_xid IS NOT NULL ORDER BY xact_start LIMIT 5;\n```\n\n\
         `SELECT pg_terminate_backend(PID)` ends one, and rolls its work back.",
    ),
    (
        "{slot}",
        "```sql\nSELECT active, wal_status, pg_size_pretty(safe_wal_size) AS headroom,\n       \
         pg_size_pretty(pg_current_wal_lsn() - restart_lsn) AS kept,\n       \
         pg_size_pretty(pg_current_wal_lsn() - confirmed_flush_lsn) AS unconfirmed\n\
         FROM pg_replication_slots WHERE slot_name = 'SLOT';\n```",
    ),
    (
        "{standbys}",
        "```sql\nSELECT application_name, state, sync_state, pg_current_wal_lsn() - flush_lsn AS bytes_behind\n\
         FROM pg_stat_replication WHERE application_name NOT LIKE 'outbox-relay%';\n```",
    ),
    (
        "{partitions}",
        "```sh\nkubectl get outbox NAME -o jsonpath='{.status.conditions[?(@.type==\"PartitionsReady\")].message}'\n```",
    ),
    ("{task done}", "`kubectl wait --for=condition=Ready outboxtask/TASK` succeeds."),
    ("{no slot}", "`pg_replication_slots` on that server no longer lists the slot."),
];

pub fn reasons() -> impl Iterator<Item = Reason> {
    Reason::ALL.iter().copied().chain([Reason::Unrecognized])
}

pub fn page() -> String {
    let mut blocks = OUTLINE.split("\n### ");
    let mut page = blocks.next().unwrap().to_owned();
    for reason in reasons() {
        let (name, text) = blocks.next().and_then(|it| it.split_once('\n')).unwrap_or_default();
        assert_eq!(name, reason.to_string(), "runbook.md lacks an entry, or is out of order");
        let (own, section) = text.split_once("\n## ").unzip();
        write!(page, "\n### {reason}\n\n{}\n", entry(reason, own.unwrap_or(text))).unwrap();
        page.extend(section.map(|section| format!("\n## {section}")));
    }
    assert_eq!(blocks.next(), None, "runbook.md has an entry that is no reason");
    let sections = page.lines().filter_map(|line| line.strip_prefix("## "));
    let links = Vec::from_iter(sections.map(|title| format!("- [{title}](#{})", anchor(title))));
    page.replace("{contents}", &links.join("\n"))
}

fn entry(reason: Reason, text: &str) -> String {
    let meaning = match reason {
        Reason::Unrecognized => "A newer relay gave a reason that this operator does not know.",
        _ => reason.meaning(),
    };
    if reason.is_good() {
        assert_eq!(text.trim(), "", "{reason} is good, so its entry takes no text");
        return format!("{meaning} There is nothing to do.");
    }
    let text = PHRASES.iter().fold(text.to_owned(), |text, (name, it)| text.replace(name, it));
    let mut parts = text.trim().splitn(3, '\n');
    let mut line = |key| {
        let value = parts.next().and_then(|line| line.strip_prefix(key));
        value.unwrap_or_else(|| panic!("{reason} lacks the line {key:?}"))
    };
    let (risk, done, steps) = (line("risk: "), line("done: "), line("\n"));
    assert!(steps.contains("```"), "{reason} has no command or query");
    // One word is the name of a condition.
    let done = match done.contains(' ') {
        true => done.into(),
        false => format!("`kubectl wait --for=condition={done} outbox/NAME` succeeds."),
    };
    let stalls = if reason.stalls() { " A person must act." } else { "" };
    let remedy = reason.remedy().replace('*', "\\*").replace('$', "\\$");
    format!(
        "{meaning}{stalls}\n\n**Events at risk?** {risk}\n\n**Remedy:** {remedy}\n\n{steps}\n\n\
         **Resolved when:** {done}"
    )
}

/// As GitHub makes it from a heading.
pub fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(',', "").replace(' ', "-")
}
