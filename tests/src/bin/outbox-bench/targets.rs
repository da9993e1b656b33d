//! The project's own targets, and the table that says which are met.

use std::fmt::Write;

use anyhow::Result;

use crate::{figures::Figures, operator::READY, readers::*};

/// A measure and a subject.
type Figure = (String, &'static str);

enum Goal {
    RatioAtLeast(Figure, f64),
    RatioAtMost(Figure, f64),
    MillisMoreAtMost(Figure, f64),
    /// In every run, with its unit.
    Under(f64, &'static str),
}

fn all() -> Vec<(String, Figure, Goal)> {
    use Goal::*;
    let mut all = Vec::new();
    let mut add = |what: &str, measure: &str, subject, goal: &dyn Fn(&str) -> Goal| {
        all.push((what.to_owned(), (measure.to_owned(), subject), goal(measure)));
    };
    let least = |other, ratio| move |measure: &str| RatioAtLeast((measure.into(), other), ratio);
    let most = |other, ratio| move |measure: &str| RatioAtMost((measure.into(), other), ratio);
    for (rows, name) in [(1, "1 row a transaction"), (100, "100 rows")] {
        add(&format!("Draining, {name}"), &format!("rate {rows}"), RELAY, &least(TUNED, 2.5));
        add(&format!("The relay's CPU, {name}"), &format!("cpu {rows}"), RELAY, &most(TUNED, 0.2));
        add(
            &format!("The database's CPU, {name}"),
            &format!("database cpu {rows}"),
            RELAY,
            &most(TUNED, 1.0),
        );
    }
    for other in [TUNED, SMALL] {
        add("Peak memory", "memory 100", RELAY, &most(other, 0.1));
    }
    for rate in [100, 2000] {
        let more = |measure: &str| MillisMoreAtMost((measure.into(), BROKER), 1.0);
        add(&format!("Median latency at {rate}/s"), &format!("p50 {rate}"), RELAY, &more);
        add(
            &format!("p99 latency at {rate}/s"),
            &format!("p99 {rate}"),
            RELAY,
            &most(BROKER, 1.25),
        );
    }
    add("`ExactlyOnce`, median at 100/s", "p50 100", EXACTLY_ONCE, &|_| Under(6.0, "ms"));
    add("Draining with Avro", "rate schemas", AVRO, &least(RELAY, 0.7));
    add("A new pipeline beside 200 is Ready", "operator", READY, &|_| Under(10.0, "s"));
    all
}

pub fn table(figures: &Figures) -> Result<String> {
    let mut text =
        String::from("| Measure | Against | Result | Target | |\n|---|---|---|---|---|\n");
    let get = |(measure, subject): &Figure| figures.get(measure, subject);
    for (what, figure, goal) in all() {
        let Some(ours) = get(&figure) else { continue };
        let theirs = |other| get(other).map_or(f64::NAN, |it| it.median);
        let (against, result, target, is_met) = match &goal {
            Goal::RatioAtLeast(other, least) => {
                let ratio = ours.median / theirs(other);
                (other.1, format!("{ratio:.2}×"), format!("≥ {least}"), ratio >= *least)
            }
            Goal::RatioAtMost(other, most) => {
                let ratio = ours.median / theirs(other);
                (other.1, format!("{ratio:.2}×"), format!("≤ {most}"), ratio <= *most)
            }
            Goal::MillisMoreAtMost(other, most) => {
                let more = ours.median - theirs(other);
                (other.1, format!("{more:+.2} ms"), format!("≤ {most}"), more <= *most)
            }
            Goal::Under(limit, unit) => {
                let worst = ours.highest;
                (
                    "The worst run",
                    format!("{worst:.1} {unit}"),
                    format!("< {limit}"),
                    worst < *limit,
                )
            }
        };
        let verdict = if is_met { "Met" } else { "**Missed**" };
        writeln!(text, "| {what} | {against} | {result} | {target} | {verdict} |")?;
    }
    Ok(text)
}

/// The relay's rate in each of the other cases, beside tuned Debezium's.
pub fn cases(figures: &Figures) -> Result<String> {
    let mut text = String::from(
        "| | Events/s, 1 row a transaction | Times Debezium | 100 rows | Times Debezium |\n|---|---|---|---|---|\n",
    );
    for case in [ZONE, REGION, SIDECAR, BUSY, STANDBY] {
        write!(text, "| {case} |")?;
        for rows in [1, 100] {
            let get = |subject| figures.get(&format!("{subject} {rows}"), case);
            match get(RELAY).zip(get(TUNED)) {
                Some((ours, theirs)) => {
                    write!(text, " {ours} | {:.2} |", ours.median / theirs.median)?
                }
                None => text += " | |",
            }
        }
        text += "\n";
    }
    Ok(text)
}
