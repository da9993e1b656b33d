//! Writes the figures into docs/performance.md, each table after a comment that names it.

use std::{fmt::Write, fs};

use anyhow::{Context, Result};

use crate::{
    chart,
    figures::{self, Figures, Summary},
    readers::*,
};

const ORDER: [&str; 11] = [
    RELAY,
    EXACTLY_ONCE,
    REREAD,
    AVRO,
    PROTOBUF,
    JSON_SCHEMA,
    TUNED,
    SMALL,
    DEFAULT,
    SERVER,
    BROKER,
];

/// A table's name, and its columns as measure and heading.
const TABLES: &[(&str, &[(&str, &str)])] = &[
    (
        "drain",
        &[
            ("rate 1", "Events/s, 1 row a transaction"),
            ("rate 100", "100 rows"),
            ("cpu 1", "CPU µs an event, 1 row"),
            ("cpu 100", "100 rows"),
            ("memory 100", "Peak MiB"),
        ],
    ),
    ("scale", &[("rate scale", "Events/s"), ("memory scale", "Peak MiB")]),
    (
        "schemas",
        &[
            ("rate schemas", "Events/s"),
            ("cpu schemas", "CPU µs an event"),
            ("memory schemas", "Peak MiB"),
        ],
    ),
    (
        "latency",
        &[
            ("p50 100", "Median ms at 100/s"),
            ("p99 100", "p99"),
            ("p50 2000", "Median ms at 2,000/s"),
            ("p99 2000", "p99"),
            ("start", "Start to first record, ms"),
        ],
    ),
    ("load", &[("written", "Events/s written"), ("behind", "The last arrives after, ms")]),
    (
        "insert",
        &[
            ("insert cpu", "CPU µs an insert"),
            ("insert wal", "WAL bytes"),
            ("batch insert cpu", "CPU µs at 100 rows a transaction"),
            ("batch insert wal", "WAL bytes"),
        ],
    ),
    ("idle", &[("idle", "An idle relay")]),
    (
        "standby",
        &[
            ("standby cpu 2000", "Database CPU at 2,000/s, in % of a core"),
            ("standby p50 2000", "Median ms"),
            ("standby cpu 100", "CPU at 100/s"),
            ("standby p50 100", "Median ms"),
        ],
    ),
    ("handover", &[("handover", "Events flow again after, ms")]),
    (
        "recovery",
        &[
            ("recovery rate", "Events/s"),
            ("recovery memory", "Peak MiB"),
            ("recovery scratch", "Temporary files, MiB"),
        ],
    ),
    (
        "verify",
        &[
            ("verify rate", "Events/s"),
            ("verify share", "% of the rate of their drain"),
            ("verify memory", "Peak MiB"),
            ("verify scratch", "Temporary files, MiB"),
        ],
    ),
    (
        "wal",
        &[
            ("wal confirmed", "The confirmed position trails Kafka by at most, s"),
            ("wal restart", "`restart_lsn` trails that by at most, s of WAL"),
        ],
    ),
    (
        "back pressure",
        &[
            ("allowed share", "% of the allowed rate"),
            ("not ready", "Times that `Ready` turned false"),
        ],
    ),
    (
        "bad events",
        &[
            ("parking rate", "Parked a second"),
            ("parking repeats", "Repeats, % of the good events"),
        ],
    ),
    (
        "tenants",
        &[
            ("tenants rate", "Events/s"),
            ("tenants memory", "Peak MiB"),
            ("tenants idle", "Idle database CPU, in % of a core"),
            ("tenants join", "A new table flows after, s"),
            ("tenants start", "Start to first record, ms"),
            ("tenants first start", "First start, s"),
        ],
    ),
    ("churn", &[("churn memory", "Anonymous resident memory, MiB")]),
    ("operator", &[("operator", "With 200 pipelines")]),
];

enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

/// What is compared, the measure, the subject, the subject that it is divided by, and the target.
const TARGETS: &[(&str, &str, &str, &str, Goal)] = &[
    ("Draining, 1 row a transaction", "rate 1", RELAY, TUNED, Goal::AtLeast(1.5)),
    ("Draining, 100 rows a transaction", "rate 100", RELAY, TUNED, Goal::AtLeast(2.0)),
    ("CPU per event, 1 row", "cpu 1", RELAY, TUNED, Goal::AtMost(0.25)),
    ("CPU per event, 100 rows", "cpu 100", RELAY, TUNED, Goal::AtMost(0.25)),
    ("Peak resident memory", "memory 100", RELAY, TUNED, Goal::AtMost(0.1)),
    ("Peak resident memory", "memory 100", RELAY, SMALL, Goal::AtMost(0.1)),
    ("Latency, p99 at 100/s", "p99 100", RELAY, TUNED, Goal::AtMost(0.5)),
    ("Latency, p99 at 2,000/s", "p99 2000", RELAY, TUNED, Goal::AtMost(0.5)),
    ("Start to first record", "start", RELAY, TUNED, Goal::AtMost(0.1)),
    ("Re-reading, 1 row", "rate 1", REREAD, RELAY, Goal::AtLeast(1.0)),
    ("Re-reading, 100 rows", "rate 100", REREAD, RELAY, Goal::AtLeast(1.0)),
    ("`ExactlyOnce`, 1 row", "rate 1", EXACTLY_ONCE, RELAY, Goal::AtLeast(0.8)),
    ("`ExactlyOnce`, 100 rows", "rate 100", EXACTLY_ONCE, RELAY, Goal::AtLeast(0.8)),
    ("Avro, 100 rows", "rate schemas", AVRO, RELAY, Goal::AtLeast(0.7)),
];

pub fn write(figures: &Figures) -> Result<()> {
    let path = figures::directory().with_extension("md");
    let mut page = fs::read_to_string(&path)?;
    let tables = TABLES.iter().map(|(name, columns)| (*name, table(figures, columns)));
    for (name, table) in tables.chain([("targets", targets(figures))]) {
        let mark = format!("<!-- {name} -->\n");
        let start =
            page.find(&mark).with_context(|| format!("the page lacks {mark}"))? + mark.len();
        let rows = page[start..].split_inclusive('\n').take_while(|line| line.starts_with('|'));
        page.replace_range(start..start + rows.map(str::len).sum::<usize>(), &table?);
    }
    fs::write(figures::directory().join("chart.svg"), chart::draw(figures)?)?;
    Ok(fs::write(path, page)?)
}

/// Three digits at most, and thousands as k.
pub fn number(value: f64) -> String {
    match value {
        10_000.0.. => format!("{:.0}k", value / 1000.0),
        10.0.. => format!("{value:.0}"),
        _ if value.fract() == 0.0 => format!("{value:.0}"),
        1.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn table(figures: &Figures, columns: &[(&str, &str)]) -> Result<String> {
    let mut subjects = Vec::from_iter(figures.subjects(columns[0].0));
    subjects.sort_by_key(|subject| ORDER.iter().position(|known| known == subject));
    let headings = Vec::from_iter(columns.iter().map(|(_, heading)| *heading)).join(" | ");
    let mut text = format!("| | {headings} |\n|---|{}\n", "---|".repeat(columns.len()));
    for subject in subjects {
        let cell = |(measure, _): &(&str, &str)| match figures.get(measure, subject) {
            None => String::new(),
            Some(Summary { median, lowest, highest }) => {
                format!("**{}** ({}–{})", number(median), number(lowest), number(highest))
            }
        };
        writeln!(text, "| {subject} | {} |", Vec::from_iter(columns.iter().map(cell)).join(" | "))?;
    }
    Ok(text)
}

fn targets(figures: &Figures) -> Result<String> {
    let mut text =
        String::from("| Measure | Against | Ratio | Target | |\n|---|---|---|---|---|\n");
    for (what, measure, subject, other, goal) in TARGETS {
        let Some((ours, theirs)) = figures.get(measure, subject).zip(figures.get(measure, other))
        else {
            continue;
        };
        let ratio = ours.median / theirs.median;
        let (target, is_met) = match goal {
            Goal::AtLeast(least) => (format!("≥ {least}"), ratio >= *least),
            Goal::AtMost(most) => (format!("≤ {most}"), ratio <= *most),
        };
        let verdict = if is_met { "Met" } else { "**Missed**" };
        writeln!(text, "| {what} | {other} | {ratio:.2} | {target} | {verdict} |")?;
    }
    Ok(text)
}
