//! Text that a script, a template or a config provider fills in before Debezium sees it.
//!
//! Each is filled by `--var`, left to a Secret that the user makes, or refused by name. Its default is never
//! taken, since the running connector may have another value, and never shown, since it may be a password.

use std::{collections::BTreeSet, ops::Range, sync::LazyLock};

use regex::Regex;

use super::{
    draft::{Draft, Settings},
    report::Disposition,
};

/// The first alternative is a regular expression's own syntax, and has no group.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let forms = r"(?x-u) \(\?P?<\w+> | \\k<\w+>
        | \$?\{\{ -? \s* ((?u:[^{}])*) \}\}
        | [$\#]\{ ((?u:[^{}] | \{[^{}]*\})*) \}
        | \$\( ((?u:[^()])+) \)
        | \$ ([A-Za-z_]\w*)
        | < ([A-Za-z][\w.\x20-]*) >
        | __ ([A-Z][A-Z0-9_]*) __
        | % ([A-Z][A-Z0-9_]+) %";
    Regex::new(forms).expect("it is a constant")
});

/// `$${name}`, as a group is written to get it past Compose, Flux, Terraform or Quarkus.
static ESCAPED_GROUP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\$+([{(0-9])").expect("it is a constant"));

const ROUTED: &str = "routedByValue";

/// Filters that are reported as needless only because of what they say.
const FILTERS: [&str; 5] = [
    "schema.include.list",
    "schema.exclude.list",
    "table.exclude.list",
    "message.prefix.exclude.list",
    "snapshot.select.statement.overrides",
];

struct Placeholder<'a> {
    range: Range<usize>,
    /// `None` for a command's output, and for a config provider other than `env`.
    name: Option<&'a str>,
}

/// What `--var` gives.
pub struct Variables {
    values: Settings,
    used: BTreeSet<String>,
}

/// The names of the placeholders that are left in one setting.
pub type Unfilled = BTreeSet<Option<String>>;

impl Variables {
    pub fn new(given: &[(String, String)]) -> Self {
        Self { values: given.iter().cloned().collect(), used: BTreeSet::new() }
    }

    /// `text` is the value of `key`.
    pub fn fill(&mut self, key: &str, text: &str) -> (String, Unfilled) {
        self.replace(text, find(key, text))
    }

    fn replace<'a>(
        &mut self,
        text: &str,
        placeholders: impl Iterator<Item = Placeholder<'a>>,
    ) -> (String, Unfilled) {
        let (mut filled, mut copied, mut unfilled) = (String::new(), 0, Unfilled::new());
        for Placeholder { range, name } in placeholders {
            match name.and_then(|name| self.values.get_key_value(name)) {
                Some((name, value)) => {
                    filled.extend([&text[copied..range.start], value]);
                    copied = range.end;
                    self.used.insert(name.clone());
                }
                None => drop(unfilled.insert(name.map(String::from))),
            }
        }
        (filled + &text[copied..], unfilled)
    }

    pub fn fill_settings(mut self, draft: &mut Draft) {
        for (key, text) in draft.settings.clone() {
            let (filled, unfilled) = match key.strip_suffix("replacement") {
                Some(stem) => {
                    let regex = draft.get(&format!("{stem}regex")).unwrap_or_default();
                    let text = ESCAPED_GROUP.replace_all(&text, "$$$1");
                    self.replace(&text, find(&key, &text).filter(|it| !is_group(&text, it, &regex)))
                }
                None => self.fill(&key, &text),
            };
            if !unfilled.is_empty() {
                draft.unfilled.insert(key.clone(), unfilled);
            }
            draft.settings.insert(key, filled);
        }
        for name in self.values.keys().filter(|name| !self.used.contains(*name)) {
            draft.report.check(&format!("--var {name}"), "no setting has this placeholder");
        }
    }
}

pub fn is_in(key: &str, text: &str) -> bool {
    find(key, text).next().is_some()
}

pub fn is_credential(key: &str) -> bool {
    ["password", "secret", "jaas", "user.info", "credentials"].iter().any(|word| key.contains(word))
}

fn find<'a>(key: &str, text: &'a str) -> impl Iterator<Item = Placeholder<'a>> + use<'a> {
    let is_credential = is_credential(key);
    PLACEHOLDER.captures_iter(text).filter_map(move |found| {
        let (whole, inner) = (found.get(0)?, found.iter().skip(1).flatten().next()?.as_str());
        let (before, after) = (&text[..whole.start()], &text[whole.end()..]);
        let has_braces = whole.as_str().ends_with('}');
        let is_upper = !inner.contains(char::is_lowercase);
        let counts = if has_braces {
            true
        } else if is_credential {
            // A password may well hold a dollar sign.
            (before.is_empty() || before.ends_with(['"', '\'']))
                && (after.is_empty() || after.starts_with(['"', '\'']))
                && (is_upper || whole.as_str().starts_with('<'))
        } else if found.get(4).is_some() {
            // So may the name of a table.
            !before.ends_with('\\') && (is_upper || !before.ends_with(char::is_alphanumeric))
        } else {
            true
        };
        let is_command = found.get(3).is_some() && inner.contains(' ');
        counts.then(|| Placeholder {
            range: whole.range(),
            name: name(inner).filter(|_| !is_command),
        })
    })
}

/// From what is between the brackets.
fn name(inner: &str) -> Option<&str> {
    let inner = inner.strip_prefix("env:").unwrap_or(inner);
    let is_plain = |c: char| c.is_alphanumeric() || "_.-".contains(c);
    let (name, rest) = inner.split_at(inner.find(|c| !is_plain(c)).unwrap_or(inner.len()));
    // ${vault:path:key}, unlike ${NAME:default} and ${name:-default}.
    let is_provider = rest.strip_prefix(':').is_some_and(|it| !it.starts_with(['-', '=', '?']))
        && name.starts_with(char::is_lowercase)
        && !name.contains(['.', '_']);
    (!name.is_empty() && !is_provider).then_some(name)
}

/// Whether a replacement refers with it to a group of its regular expression.
fn is_group(text: &str, placeholder: &Placeholder<'_>, regex: &str) -> bool {
    placeholder.name.is_some_and(|name| {
        let written = &text[placeholder.range.clone()];
        (written == format!("${{{name}}}") || written == format!("$({name})"))
            && (name == ROUTED || regex.contains(&format!("(?<{name}>")))
    })
}

/// Refuses each setting that matters and still has a placeholder, in place of all else that was said of it.
pub fn refuse_the_unfilled(draft: &mut Draft) {
    for (key, names) in std::mem::take(&mut draft.unfilled) {
        let said = Vec::from_iter(draft.report.dispositions(&key));
        let is_needless = !said.is_empty()
            && said.iter().all(|it| *it == Disposition::Needless)
            && !FILTERS.contains(&key.as_str());
        if !is_needless && !draft.credentials.is_asked_for(&key) {
            draft.report.retract(&key);
            draft.report.refuse(&key, remedy(&key, &names, &format!("--set {key}=VALUE")));
        }
    }
}

/// `instead` is the option that gives the whole value.
pub fn remedy(key: &str, names: &Unfilled, instead: &str) -> String {
    let names: Option<Vec<_>> = names.iter().map(Option::as_deref).collect();
    match names.filter(|_| !is_credential(key)) {
        None => format!(
            "a config provider, a command or a template supplies it; give it with {instead}"
        ),
        Some(names) if names.contains(&ROUTED) => format!(
            "{ROUTED} is not written as a group, or a shell or Compose fills it in first, most likely \
             with nothing. See what the running connector has, and give it with {instead}"
        ),
        Some(names) => {
            let flags = Vec::from_iter(names.iter().map(|name| format!("--var {name}=VALUE")));
            format!("it has a placeholder; give {}, or {instead}", flags.join(" "))
        }
    }
}
