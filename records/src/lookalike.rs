//! Text in a template that looks like a reference in another tool's spelling. If it has the name of a column it is a
//! mistake, which would give every record the same text.

use outbox_crds::Problem;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lookalike {
    /// Of `record`.
    field: &'static str,
    pub name: String,
}

impl Lookalike {
    /// Finds `$name` and `{{name}}` anywhere, `{name}` outside headers, which may well hold a route such as
    /// `/orders/{id}`, and a key that is only a name.
    pub fn all(field: &'static str, source: &str) -> Vec<Self> {
        let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
        // What follows a doubled dollar is meant as text.
        let source = source.replace("$${", "\0").replace("$$", "\0");
        let (open, close) = if field == "headers" { ("{{", "}}") } else { ("{", "}") };

        let after_dollars = source.split('$').skip(1);
        let mut names = Vec::from_iter(
            after_dollars.filter_map(|rest| rest.split(|letter| !is_in_name(letter)).next()),
        );
        let in_braces = source.split(open).skip(1).filter_map(|rest| rest.split_once(close));
        names.extend(in_braces.map(|(name, _)| name.trim_matches([' ', '.'])));
        if field == "key" && !source.contains("$(") {
            names.push(source.trim_matches(|letter| !is_in_name(letter) && letter != '\0'));
        }
        names.retain(|name| !name.is_empty());
        names.into_iter().map(|name| Self { field, name: name.into() }).collect()
    }

    pub fn problem(&self) -> Problem {
        let Self { field, name } = self;
        let why =
            format!("every record would get the text {name:?}, and not the value of that column");
        Problem::invalid(&format!("record.{field}"), why).with_remedy(format!("Write $({name})."))
    }
}
