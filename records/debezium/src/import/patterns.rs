//! Debezium's lists of regular expressions, each of which must match a whole name, in any case.

use outbox_crds::MAX_TABLES;
use regex::RegexBuilder;
use regex_syntax::hir::{Class, Dot, Hir, HirKind};

/// A class of more characters than this becomes a star.
const MAX_CLASS: usize = 10;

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

/// A regular expression in a pipeline's terms.
pub struct Spelled {
    /// Names, in which `*` stands for any text.
    pub names: Vec<String>,
    /// Whether they match more than the expression does.
    pub is_wider: bool,
}

/// `None` for what stars cannot express. A lone `.` is taken as meant.
pub fn spell(pattern: &str) -> Option<Spelled> {
    let hir = regex_syntax::parse(unquote(pattern).trim_start_matches("(?i)")).ok()?;
    let mut is_wider = false;
    let mut names = names(&hir, &mut is_wider)?;
    for name in &mut names {
        while name.contains("**") {
            *name = name.replace("**", "*");
        }
    }
    Some(Spelled { names, is_wider })
}

/// The same for each pattern of a list.
pub fn spell_all(list: &str) -> Option<Spelled> {
    let all = split(list).iter().map(|pattern| spell(pattern)).collect::<Option<Vec<_>>>()?;
    let is_wider = all.iter().any(|one| one.is_wider);
    Some(Spelled { names: all.into_iter().flat_map(|one| one.names).collect(), is_wider })
}

fn names(hir: &Hir, is_wider: &mut bool) -> Option<Vec<String>> {
    let any = Hir::dot(Dot::AnyCharExceptLF);
    let plain = |text: String| (!text.contains(['*', '"'])).then_some(text);
    Some(match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(text) => vec![plain(String::from_utf8(text.0.to_vec()).ok()?)?],
        _ if *hir == any => vec![".".into()],
        HirKind::Capture(group) => names(&group.sub, is_wider)?,
        HirKind::Alternation(choices) => choices
            .iter()
            .map(|choice| names(choice, is_wider))
            .collect::<Option<Vec<_>>>()?
            .concat(),
        HirKind::Concat(parts) => parts.iter().try_fold(vec![String::new()], |heads, part| {
            let tails =
                names(part, is_wider).filter(|tails| heads.len() * tails.len() <= MAX_TABLES)?;
            let joined =
                heads.iter().flat_map(|head| tails.iter().map(move |tail| format!("{head}{tail}")));
            Some(Vec::from_iter(joined))
        })?,
        HirKind::Class(Class::Unicode(class))
            if class.iter().map(|range| range.len()).sum::<usize>() <= MAX_CLASS =>
        {
            let characters = class.iter().flat_map(|range| range.start()..=range.end());
            characters.map(|character| plain(character.into())).collect::<Option<_>>()?
        }
        HirKind::Repetition(optional) if optional.max == Some(1) => {
            [vec![String::new()], names(&optional.sub, is_wider)?].concat()
        }
        HirKind::Repetition(run) if *run.sub == any && run.min <= 1 && run.max.is_none() => {
            vec!["*".into()]
        }
        HirKind::Class(_) | HirKind::Repetition(_) => {
            *is_wider = true;
            vec!["*".into()]
        }
    })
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
