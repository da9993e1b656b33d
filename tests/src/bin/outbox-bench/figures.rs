//! The result of every run, by measure and then by subject.

use std::{collections::BTreeMap, fmt, fs, path::PathBuf};

use anyhow::Result;
use outbox_tests::tools;

#[derive(Default)]
pub struct Figures(BTreeMap<String, BTreeMap<String, Vec<f64>>>);

pub struct Summary {
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, lowest, highest] = [self.median, self.lowest, self.highest].map(number);
        if lowest == highest {
            write!(out, "**{median}**")
        } else {
            write!(out, "**{median}** ({lowest}–{highest})")
        }
    }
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

pub fn directory() -> PathBuf {
    tools::repository().join("docs/performance")
}

impl Figures {
    pub fn add(&mut self, measure: &str, subject: &str, value: f64) {
        let value = (value * 100.0).round() / 100.0;
        eprintln!("{measure:<22} {subject:<44} {value}");
        self.0.entry(measure.into()).or_default().entry(subject.into()).or_default().push(value);
    }

    pub fn get(&self, measure: &str, subject: &str) -> Option<Summary> {
        let mut runs = self.0.get(measure)?.get(subject)?.clone();
        runs.sort_by(f64::total_cmp);
        let (lowest, highest) = (*runs.first()?, *runs.last()?);
        Some(Summary {
            median: (runs[(runs.len() - 1) / 2] + runs[runs.len() / 2]) / 2.0,
            lowest,
            highest,
        })
    }

    pub fn subjects(&self, measure: &str) -> impl Iterator<Item = &str> {
        self.0.get(measure).into_iter().flat_map(|subjects| subjects.keys().map(String::as_str))
    }

    pub fn load() -> Result<Self> {
        Ok(Self(serde_json::from_slice(&fs::read(directory().join("results.json"))?)?))
    }

    /// Replaces the recorded figures that are among these, and gives the whole.
    pub fn save(self) -> Result<Self> {
        let mut all = Self::load()?;
        for (measure, subjects) in self.0 {
            all.0.entry(measure).or_default().extend(subjects);
        }
        let line =
            |(measure, subjects)| format!("  \"{measure}\": {}", serde_json::json!(subjects));
        let lines = Vec::from_iter(all.0.iter().map(line)).join(",\n");
        fs::write(directory().join("results.json"), format!("{{\n{lines}\n}}\n"))?;
        Ok(all)
    }
}
