//! Java's regular expressions, translated for an engine whose syntax is close and whose classes are not.

use std::{ops::Range, str::Chars};

use fancy_regex::{Expr, Regex};
use outbox_crds::Problem;

use super::refuse;

const LINE_ENDS: &str = r"\n\r\x{85}\x{2028}\x{2029}";
const WORD: &str = "a-zA-Z0-9_";
const END: &str = r"(?=(?:\r\n|[\n\r\x{85}\x{2028}\x{2029}])?\z)";
const POSIX: [&str; 13] = [
    "Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct", "Graph", "Print", "Blank",
    "Cntrl", "XDigit", "Space",
];

/// What the expressions of one mapping may still weigh. A few bytes can compile to tens of megabytes, and the
/// operator compiles those of every tenant.
pub struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(10_000)
    }
}

impl Budget {
    fn spend(&mut self, weight: usize) -> Result<(), String> {
        let why = "the mapping's expressions are too large once their repeats are written out";
        self.0 = self.0.checked_sub(weight).ok_or(why)?;
        Ok(())
    }
}

/// Roughly in proportion to the memory that it takes when compiled.
fn weight(expr: &Expr) -> usize {
    let parts = expr.children_iter().map(weight).fold(0, usize::saturating_add);
    match expr {
        Expr::Repeat { lo, hi: usize::MAX, .. } => parts.saturating_mul(*lo.max(&1)),
        Expr::Repeat { lo, hi, .. } => parts.saturating_mul(*lo.max(hi).max(&1)),
        Expr::Delegate { inner, .. } => {
            let categories = inner.matches(r"\p").chain(inner.matches(r"\P")).count();
            10 + inner.len() / 8 + 400 * categories
        }
        Expr::Literal { .. } | Expr::Concat(_) => parts.saturating_add(1),
        _ => parts.saturating_add(10),
    }
}

#[derive(Clone, Debug)]
pub struct JavaRegex {
    whole: Regex,
    anywhere: Regex,
}

impl JavaRegex {
    pub fn new(key: &str, pattern: &str, budget: &mut Budget) -> Result<Self, Problem> {
        let compile = |pattern: &str| Regex::new(pattern).map_err(|error| error.to_string());
        let both =
            budget.spend(pattern.len()).and_then(|()| translate(pattern)).and_then(|pattern| {
                let tree = Expr::parse_tree(&pattern).map_err(|error| error.to_string())?;
                budget.spend(weight(&tree.expr))?;
                let anywhere = compile(&pattern)?;
                Ok(Self { whole: compile(&format!(r"\A(?:{pattern})\z"))?, anywhere })
            });
        both.map_err(|why| {
            let why = format!("{:?} cannot be used: {why}", format!("{pattern:.200}"));
            refuse(key, why, "Correct the regular expression, or write it without that construct.")
        })
    }

    pub fn matches(&self, text: &str) -> Result<bool, String> {
        self.whole.is_match(text).map_err(|error| error.to_string())
    }

    /// The groups of the first match, or none.
    pub fn first(&self, text: &str) -> Result<Vec<Option<Range<usize>>>, String> {
        let found = self.anywhere.captures(text).map_err(|error| error.to_string())?;
        let groups = found.iter().flat_map(|groups| groups.iter());
        Ok(groups.map(|group| group.map(|group| group.range())).collect())
    }

    /// Counts the whole match too.
    pub fn groups(&self) -> usize {
        self.anywhere.captures_len()
    }

    pub fn group(&self, name: &str) -> Option<usize> {
        self.anywhere.capture_names().position(|found| found == Some(name))
    }
}

fn literal(text: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(text))
}

fn translate(pattern: &str) -> Result<String, String> {
    let (mut out, mut rest) = (String::new(), pattern.chars());
    // How deep in character classes, and for each open group whether its dot matches a line's end.
    let (mut classes, mut dot_all, mut outer) = (0, false, Vec::new());
    while let Some(next) = rest.next() {
        match next {
            '\\' => out += &escape(&mut rest, classes > 0)?,
            '[' => {
                classes += 1;
                out.push('[');
                if skip(&mut rest, "^") {
                    out.push('^');
                }
                if skip(&mut rest, "]") {
                    out += &literal(']');
                }
            }
            ']' if classes > 0 => {
                classes -= 1;
                out.push(']');
            }
            // These would be set operations, or start [:alpha:], which Java reads letter by letter.
            '~' | ':' if classes > 0 => out += &literal(next),
            '-' if classes > 0 && out.ends_with('-') => out += &literal(next),
            _ if classes > 0 => out.push(next),
            '.' if dot_all => out += "(?s:.)",
            '.' => out += &format!("[^{LINE_ENDS}]"),
            '$' => out += END,
            '(' => {
                outer.push(dot_all);
                out.push('(');
                let Some(after) = rest.as_str().strip_prefix('?') else { continue };
                let length = after.find(|flag: char| !flag.is_ascii_alphabetic() && flag != '-');
                let (flags, after) = after.split_at(length.unwrap_or(after.len()));
                // The engine has more, such as calls of a group, which it expands without bound.
                if !after.starts_with([':', ')', '=', '!', '<', '>']) {
                    return Err("Java has no group that starts so".into());
                }
                let mut on = true;
                for flag in flags.chars() {
                    match flag {
                        '-' => on = false,
                        's' => dot_all = on,
                        // Java folds the case of ASCII only.
                        'i' if pattern.is_ascii() => {}
                        _ => return Err(format!("the flag {flag} is not supported here")),
                    }
                }
                if after.starts_with(')') {
                    // The flags last until the end of the enclosing group.
                    outer.pop();
                    outer.push(dot_all);
                }
            }
            ')' => {
                dot_all = outer.pop().ok_or("a ) closes no group")?;
                out.push(')');
            }
            _ => out.push(next),
        }
    }
    Ok(out)
}

fn skip(rest: &mut Chars<'_>, prefix: &str) -> bool {
    rest.as_str().strip_prefix(prefix).map(|after| *rest = after.chars()).is_some()
}

/// Takes the text before `end`, and `end`.
fn until<'a>(rest: &mut Chars<'a>, end: &str) -> &'a str {
    let (before, after) = rest.as_str().split_once(end).unwrap_or((rest.as_str(), ""));
    *rest = after.chars();
    before
}

/// Translates what follows a backslash.
fn escape(rest: &mut Chars<'_>, in_class: bool) -> Result<String, String> {
    let next = rest.next().ok_or("it ends in a backslash")?;
    let unsupported = || format!("\\{next} is not supported here");
    let not = if next.is_ascii_uppercase() { "^" } else { "" };
    let code = |digits: &str, radix| {
        let code = u32::from_str_radix(digits, radix).ok().and_then(char::from_u32);
        code.map(literal).ok_or_else(unsupported)
    };
    Ok(match next {
        'd' | 'D' => format!("[{not}0-9]"),
        'w' | 'W' => format!("[{not}{WORD}]"),
        's' | 'S' => format!(r"[{not}\x20\t-\r]"),
        'h' | 'H' => format!(
            r"[{not}\x20\t\x{{a0}}\x{{1680}}\x{{180e}}\x{{2000}}-\x{{200a}}\x{{202f}}\x{{205f}}\x{{3000}}]"
        ),
        'v' | 'V' => format!(r"[{not}\x0b\x0c{LINE_ENDS}]"),
        'p' | 'P' => {
            let name: String =
                if skip(rest, "{") { until(rest, "}").into() } else { rest.take(1).collect() };
            let is_category = name.len() <= 2 && name.starts_with(['L', 'M', 'N', 'P', 'S', 'Z']);
            if POSIX.contains(&name.as_str()) {
                format!("[{not}[:{}:]]", name.to_ascii_lowercase())
            } else if is_category {
                format!("\\{next}{{{name}}}")
            } else {
                return Err(format!("the class {name:?} is not supported"));
            }
        }
        'Q' => until(rest, r"\E").chars().map(literal).collect(),
        'x' if skip(rest, "{") => code(until(rest, "}"), 16)?,
        'x' => code(&rest.take(2).collect::<String>(), 16)?,
        'u' => code(&rest.take(4).collect::<String>(), 16)?,
        't' | 'n' | 'r' | 'f' | 'a' => format!("\\{next}"),
        'e' => literal('\x1b'),
        _ if !next.is_ascii_alphanumeric() => literal(next),
        _ if in_class => return Err(unsupported()),
        'b' => format!("(?:(?<=[{WORD}])(?![{WORD}])|(?<![{WORD}])(?=[{WORD}]))"),
        'B' => format!("(?:(?<=[{WORD}])(?=[{WORD}])|(?<![{WORD}])(?![{WORD}]))"),
        'Z' => END.into(),
        'A' | 'z' | 'k' | '1'..='9' => format!("\\{next}"),
        _ => return Err(unsupported()),
    })
}
