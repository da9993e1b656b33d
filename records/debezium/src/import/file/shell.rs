//! The shell's quoting, undone with nothing run. What the shell would fill in becomes the placeholder `{{NAME}}`,
//! or `{{}}` for a command's output. Crates that split words lose that difference between `"$A"` and `'$A'`.
//!
//! Each function takes what it reads off the front of `rest`.

/// The word at the front, without its quotes.
pub fn word(rest: &mut &str) -> String {
    let mut word = String::new();
    while !rest.starts_with(|c: char| c.is_whitespace() || ";|&()<>".contains(c)) {
        match next(rest) {
            None => break,
            Some('\'') => word.push_str(until(rest, '\'')),
            Some('"') => word.push_str(&double_quoted(rest)),
            Some('\\') => word.extend(next(rest).filter(|c| *c != '\n')),
            Some(other) => expand(other, rest, &mut word),
        }
    }
    word
}

/// The words of a line, up to a comment.
pub fn words(mut line: &str) -> Vec<String> {
    let mut words = Vec::new();
    loop {
        line = line.trim_start_matches(|c: char| c.is_whitespace() || ";|&()<>".contains(c));
        if line.is_empty() || line.starts_with('#') {
            return words;
        }
        words.push(word(&mut line));
    }
}

/// From after the opening quote, to the closing one.
pub fn double_quoted(rest: &mut &str) -> String {
    expanded(rest, Some('"'))
}

/// The body of a here-document whose delimiter has no quotes.
pub fn here_document(mut body: &str) -> String {
    expanded(&mut body, None)
}

/// Compose has the shell's variables, no quoting, and `$$` for a dollar sign.
pub fn as_compose_reads(mut text: &str) -> String {
    let mut out = String::new();
    while let Some(c) = next(&mut text) {
        match (c, text.strip_prefix('$')) {
            ('$', Some(after)) => {
                out.push('$');
                text = after;
            }
            ('$', None) if !text.starts_with('(') => expand(c, &mut text, &mut out),
            _ => out.push(c),
        }
    }
    out
}

fn expanded(rest: &mut &str, quote: Option<char>) -> String {
    let mut out = String::new();
    let is_escapable = |c: char| "$`\\\n".contains(c) || Some(c) == quote;
    while let Some(c) = next(rest).filter(|c| Some(*c) != quote) {
        if c == '\\' && rest.starts_with(is_escapable) {
            out.extend(next(rest).filter(|c| *c != '\n'));
        } else {
            expand(c, rest, &mut out);
        }
    }
    out
}

/// Writes `first`, or the placeholder for the expansion that it starts.
fn expand(first: char, rest: &mut &str, out: &mut String) {
    let name = match (first, rest.chars().next()) {
        ('`', _) => {
            until(rest, '`');
            ""
        }
        ('$', Some('{')) => leading_name(enclosed(rest, '{', '}')),
        // Kubernetes and make write a variable as $(NAME).
        ('$', Some('(')) => Some(enclosed(rest, '(', ')'))
            .filter(|inner| leading_name(inner) == *inner && !inner.contains(char::is_lowercase))
            .unwrap_or_default(),
        ('$', Some(c)) if c.is_ascii_alphanumeric() || c == '_' => {
            let name = leading_name(rest);
            *rest = &rest[name.len()..];
            name
        }
        _ => return out.push(first),
    };
    out.extend(["{{", name, "}}"]);
}

fn leading_name(text: &str) -> &str {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// What is between the bracket at the front and its match.
fn enclosed<'a>(rest: &mut &'a str, open: char, close: char) -> &'a str {
    next(rest);
    let mut depth = 1;
    let is_last = |c: char| {
        depth += i32::from(c == open) - i32::from(c == close);
        depth == 0
    };
    let (inner, after) = rest.split_once(is_last).unwrap_or((rest, ""));
    *rest = after;
    inner
}

fn until<'a>(rest: &mut &'a str, end: char) -> &'a str {
    let (before, after) = rest.split_once(end).unwrap_or((rest, ""));
    *rest = after;
    before
}

fn next(rest: &mut &str) -> Option<char> {
    let mut chars = rest.chars();
    let first = chars.next();
    *rest = chars.as_str();
    first
}
