//! `synchronous_standby_names`, read as PostgreSQL reads it.

/// The standbys that a commit waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synchronous {
    /// With `ANY`, any `count` of the names will do. Otherwise it takes the first that are streaming.
    pub is_any: bool,
    pub count: usize,
    names: Vec<String>,
}

impl Synchronous {
    /// `None` if the setting is empty. The server has checked its syntax.
    pub fn parse(setting: &str) -> Option<Self> {
        let (mut head, mut names) = (String::new(), Vec::new());
        let (mut name, mut is_quoted) = (String::new(), false);
        let mut characters = setting.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => name.push('"'),
                '"' => is_quoted = !is_quoted,
                _ if is_quoted => name.push(character),
                '(' => head = std::mem::take(&mut name).to_ascii_lowercase(),
                ',' => names.push(std::mem::take(&mut name)),
                _ if character == ')' || character.is_ascii_whitespace() => {}
                _ => name.push(character),
            }
        }
        names.push(name);
        let count = head.trim_start_matches(char::is_alphabetic).parse().unwrap_or(1);
        (!setting.trim().is_empty()).then(|| Self { is_any: head.starts_with("any"), count, names })
    }

    /// Where the list names this `application_name`. Case plays no part, even in quotes.
    pub fn priority(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|listed| listed == "*" || listed.eq_ignore_ascii_case(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_the_setting_is_read() {
        for (setting, is_any, count, names) in [
            ("a", false, 1, &["a"][..]),
            (" a , b", false, 1, &["a", "b"]),
            ("2, anyone", false, 1, &["2", "anyone"]),
            ("2 (a, b)", false, 2, &["a", "b"]),
            ("first 2(a,b)", false, 2, &["a", "b"]),
            ("Any\t12 (a, *)", true, 12, &["a", "*"]),
            (r#"ANY 1 ("db-1", "a, (b) ""c""")"#, true, 1, &["db-1", r#"a, (b) "c""#]),
            (r#""any 2 (a)""#, false, 1, &["any 2 (a)"]),
        ] {
            let names = names.iter().map(ToString::to_string).collect();
            assert_eq!(Synchronous::parse(setting), Some(Synchronous { is_any, count, names }));
        }
        assert_eq!(Synchronous::parse(""), None);
    }

    #[test]
    fn a_name_matches_in_any_case_and_a_star_matches_all() {
        let priority = |setting, name| Synchronous::parse(setting).unwrap().priority(name);
        assert_eq!(priority(r#"a, "Db-B""#, "dB-b"), Some(1));
        assert_eq!(priority("a, b", "c"), None);
        assert_eq!(priority("a, *", "c"), Some(1));
    }
}
