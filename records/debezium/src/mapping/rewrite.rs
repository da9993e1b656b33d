//! A regular expression and its replacement, as Kafka Connect's `RegexRouter` applies them.

use outbox_crds::Problem;

use super::{
    java_regex::{Budget, JavaRegex},
    refuse,
};

#[derive(Clone, Debug)]
enum Piece {
    Text(char),
    Group(usize),
}

#[derive(Clone, Debug)]
pub struct Rewrite {
    regex: JavaRegex,
    replacement: Vec<Piece>,
}

impl Rewrite {
    /// Each text comes after the name of its property.
    pub(super) fn parse(
        (regex_key, regex): (String, &str),
        (key, replacement): (String, &str),
        budget: &mut Budget,
    ) -> Result<Self, Problem> {
        let regex = JavaRegex::new(&regex_key, regex, budget)?;
        let pieces = pieces(&regex, replacement).ok_or_else(|| {
            refuse(
                &key,
                format!(
                    "{replacement:?} has a $ that names no group of {regex_key}, or ends in \\"
                ),
                "Refer to a group as $1, ${name} or $(name).",
            )
        })?;
        Ok(Self { regex, replacement: pieces })
    }

    /// A name that does not match as a whole stays as it is. Fails if matching takes too many steps.
    pub fn apply(&self, name: &str) -> Result<String, String> {
        if !self.regex.matches(name)? {
            return Ok(name.into());
        }
        // What is replaced is the first match, which a lazy pattern makes shorter than the whole.
        let groups = self.regex.first(name)?;
        let Some(Some(whole)) = groups.first() else { return Ok(name.into()) };
        let mut out = name[..whole.start].to_owned();
        for piece in &self.replacement {
            match piece {
                Piece::Text(text) => out.push(*text),
                Piece::Group(index) => {
                    out.extend(groups.get(*index).cloned().flatten().map(|group| &name[group]));
                }
            }
        }
        Ok(out + &name[whole.end..])
    }
}

/// Java's syntax, and `$(name)` for `${name}`, which Flux would substitute.
fn pieces(regex: &JavaRegex, replacement: &str) -> Option<Vec<Piece>> {
    let (mut pieces, mut rest) = (Vec::new(), replacement.chars());
    while let Some(next) = rest.next() {
        pieces.push(match next {
            '\\' => Piece::Text(rest.next()?),
            '$' => Piece::Group(match rest.next()? {
                open @ ('{' | '(') => {
                    let (name, after) =
                        rest.as_str().split_once(if open == '{' { '}' } else { ')' })?;
                    rest = after.chars();
                    regex.group(name)?
                }
                first => {
                    let exists = |index: &usize| *index < regex.groups();
                    let digit = |digit: char| digit.to_digit(10).map(|digit| digit as usize);
                    let mut index = digit(first).filter(exists)?;
                    // A further digit belongs to the number only while there is such a group.
                    while let Some(longer) = (rest.clone().next().and_then(digit))
                        .map(|digit| index * 10 + digit)
                        .filter(exists)
                    {
                        index = longer;
                        rest.next();
                    }
                    index
                }
            }),
            text => Piece::Text(text),
        });
    }
    Some(pieces)
}
