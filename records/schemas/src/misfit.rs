//! Why some JSON does not fit a schema, and where. It never holds a value.

use std::{borrow::Cow, fmt};

const MAX_NAME_CHARACTERS: usize = 64;

#[derive(Debug)]
pub struct Misfit(Box<Detail>);

#[derive(Debug)]
struct Detail {
    /// From the value at fault outwards.
    path: Vec<Step>,
    /// Completes a sentence about that value.
    why: Cow<'static, str>,
    is_fatal: bool,
}

#[derive(Debug)]
enum Step {
    Member(String),
    Item(usize),
    /// The key of a map is data, so it is not shown.
    Entry,
}

impl Misfit {
    pub(crate) fn new(why: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Detail { path: Vec::new(), why: why.into(), is_fatal: false }))
    }

    /// One that no other branch of a union could mend.
    pub(crate) fn fatal(why: impl Into<Cow<'static, str>>) -> Self {
        let mut misfit = Self::new(why);
        misfit.0.is_fatal = true;
        misfit
    }

    pub(crate) fn unknown_member(name: &str) -> Self {
        Self::new("is not in the schema").in_member(name)
    }

    pub(crate) fn repeated_member(name: &str) -> Self {
        Self::fatal("is there twice").in_member(name)
    }

    pub(crate) fn missing_member(name: &str) -> Self {
        Self::new("is missing, and the schema requires it").in_member(name)
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.0.is_fatal
    }

    pub(crate) fn in_member(self, name: &str) -> Self {
        self.within(Step::Member(name.chars().take(MAX_NAME_CHARACTERS).collect()))
    }

    pub(crate) fn in_item(self, index: usize) -> Self {
        self.within(Step::Item(index))
    }

    pub(crate) fn in_entry(self) -> Self {
        self.within(Step::Entry)
    }

    fn within(mut self, step: Step) -> Self {
        self.0.path.push(step);
        self
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        f.write_str("$")?;
        self.0.path.iter().rev().try_for_each(|step| match step {
            Step::Member(name) if is_plain(name) => write!(f, ".{name}"),
            Step::Member(name) => write!(f, "[{name:?}]"),
            Step::Item(index) => write!(f, "[{index}]"),
            Step::Entry => f.write_str(".*"),
        })?;
        write!(f, " {}", self.0.why)
    }
}
