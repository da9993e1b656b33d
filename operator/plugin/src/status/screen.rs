//! A diagnosis as text.

use super::{
    checks::{State, size},
    diagnosis::Diagnosis,
};
use crate::terminal::{self, plain, wrap};

const WIDTH: usize = 100;

pub fn whole(diagnosis: &Diagnosis) -> String {
    let Diagnosis { namespace, name, summary, checks, problems, .. } = diagnosis;
    let mut lines = vec![plain(&format!("{namespace}/{name} {summary}")), String::new()];
    for check in checks {
        let mark = match check.state {
            State::Ok => "ok",
            State::Warning => "warn",
            State::Failed => "FAIL",
            State::Unknown => "?",
        };
        let label = format!("{mark:6}{:10}", format!("{:?}", check.part));
        let details = check.details.iter().flat_map(|detail| wrap(detail, WIDTH - label.len()));
        lines.extend(hang(&label, details));
    }
    for problem in problems {
        let prose = |text: &str| wrap(text, WIDTH - "Cause ".len());
        let mut next = if problem.remedy.is_empty() { vec![] } else { prose(&problem.remedy) };
        for step in &problem.steps {
            // A command stays on one line, to be pasted.
            next.extend([format!("{}:", step.purpose), format!("  {}", plain(&step.command))]);
        }
        lines.push(String::new());
        lines.extend(hang("Cause ", prose(&format!("{}: {}", problem.reason, problem.cause))));
        lines.extend(hang("Next  ", next));
        lines.extend(hang("More  ", [problem.runbook_command.clone()]));
    }
    lines.join("\n") + "\n"
}

fn hang(label: &str, lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let line = |(index, line)| {
        format!("{:width$}{line}", if index == 0 { label } else { "" }, width = label.len())
    };
    lines.into_iter().enumerate().map(line).collect()
}

pub fn table(all: &[Diagnosis], with_namespace: bool) -> String {
    let heading = ["NAMESPACE", "NAME", "HEALTH", "REASON", "MAX LAG", "DEAD LETTERS", "LEADER"];
    let rows = all.iter().map(|one| {
        [
            one.namespace.clone(),
            one.name.clone(),
            format!("{:?}", one.health),
            one.reason.clone(),
            one.lag_bytes_at_most.map_or("<unknown>".into(), size),
            one.dead_letters.to_string(),
            one.leader.clone().unwrap_or("<none>".into()),
        ]
    });
    let rows = [heading.map(String::from)].into_iter().chain(rows);
    terminal::table(rows.map(|row| row[usize::from(!with_namespace)..].to_vec()))
}
