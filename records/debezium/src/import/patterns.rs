//! Debezium's lists of regular expressions, each of which must match a whole name, in any case.

use regex::RegexBuilder;
use regex_syntax::hir::{Dot, Hir, HirKind};

const MAX_NAMES: usize = 64;

/// Splits at commas, other than those written `\,`.
pub fn split(list: &str) -> Vec<String> {
    let hidden = list.replace(r"\,", "\0");
    let items = hidden.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| item.replace('\0', ",")).collect()
}

/// `None` for syntax that only Java has.
fn matches(pattern: &str, name: &str) -> Option<bool> {
    let whole = format!("^(?:{})$", unquote(pattern));
    Some(RegexBuilder::new(&whole).case_insensitive(true).build().ok()?.is_match(name))
}

/// Whether a pattern of `list` matches.
pub fn selects(list: &str, name: &str) -> Option<bool> {
    split(list).iter().try_fold(false, |any, pattern| Some(matches(pattern, name)? || any))
}

/// The names that `pattern` spells out, or `None` if it is open-ended. A lone `.` is taken as meant.
pub fn names(pattern: &str) -> Option<Vec<String>> {
    spell(&regex_syntax::parse(unquote(pattern).trim_start_matches("(?i)")).ok()?)
}

fn spell(hir: &Hir) -> Option<Vec<String>> {
    let names = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(text) => vec![String::from_utf8(text.0.to_vec()).ok()?],
        _ if *hir == Hir::dot(Dot::AnyCharExceptLF) => vec![".".into()],
        HirKind::Capture(group) => spell(&group.sub)?,
        HirKind::Alternation(choices) => {
            choices.iter().map(spell).collect::<Option<Vec<_>>>()?.concat()
        }
        HirKind::Concat(parts) => parts.iter().try_fold(vec![String::new()], |heads, part| {
            let tails = spell(part)?;
            let joined =
                heads.iter().flat_map(|head| tails.iter().map(move |tail| format!("{head}{tail}")));
            Some(Vec::from_iter(joined)).filter(|names| names.len() <= MAX_NAMES)
        })?,
        HirKind::Class(_) | HirKind::Repetition(_) => return None,
    };
    Some(names)
}

/// Rewrites Java's `\Q…\E`.
fn unquote(pattern: &str) -> String {
    let mut parts = pattern.split(r"\Q");
    let head = parts.next().unwrap_or_default().to_owned();
    parts.fold(head, |done, part| {
        let (quoted, rest) = part.split_once(r"\E").unwrap_or((part, ""));
        done + &regex::escape(quoted) + rest
    })
}
