//! What became of each setting. It never holds the value of one that could be a credential.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Translated,
    Needless,
    /// The pipeline is written, and a person has something to do or to verify.
    Check,
    Refused,
}

#[derive(Clone, Default)]
pub struct Report(Vec<(Disposition, String, String)>);

impl Report {
    pub fn add(&mut self, disposition: Disposition, subject: &str, text: impl Into<String>) {
        let line = (disposition, subject.to_owned(), text.into());
        if !self.0.contains(&line) {
            self.0.push(line);
        }
    }

    pub fn check(&mut self, subject: &str, text: impl Into<String>) {
        self.add(Disposition::Check, subject, text);
    }

    pub fn refuse(&mut self, subject: &str, text: impl Into<String>) {
        self.add(Disposition::Refused, subject, text);
    }

    pub fn retract(&mut self, subject: &str) {
        self.0.retain(|line| line.1 != subject);
    }

    pub fn has_refusal(&self) -> bool {
        self.0.iter().any(|(disposition, ..)| *disposition == Disposition::Refused)
    }

    pub fn dispositions(&self, key: &str) -> impl Iterator<Item = Disposition> {
        self.0
            .iter()
            .filter(move |(_, subject, _)| subject == key)
            .map(|(disposition, ..)| *disposition)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // What matters most comes last, where a terminal still shows it.
        for (disposition, heading) in [
            (Disposition::Translated, "Translated"),
            (Disposition::Needless, "No longer needed"),
            (Disposition::Check, "Before you apply"),
            (Disposition::Refused, "Refused"),
        ] {
            let mut lines = Vec::from_iter(self.0.iter().filter(|line| line.0 == disposition));
            lines.sort_by_key(|(_, subject, _)| subject);
            if !lines.is_empty() {
                writeln!(f, "{heading}:")?;
            }
            for (_, subject, text) in lines {
                writeln!(f, "  {}: {text}", subject.escape_debug())?;
            }
        }
        Ok(())
    }
}
