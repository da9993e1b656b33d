//! Reads properties, and keeps track of those that nothing has read.

use std::collections::BTreeMap;

use outbox_crds::Problem;

use super::{Inert, is_mapping_key, java_regex::Budget, refuse};

pub struct Properties<'a> {
    unread: BTreeMap<&'a str, &'a str>,
    inert: Vec<Inert>,
    pub budget: Budget,
}

impl<'a> Properties<'a> {
    pub fn new(given: &'a BTreeMap<String, String>) -> Self {
        let unread = given.iter().map(|(key, value)| (key.as_str(), value.trim())).collect();
        Self { unread, inert: Vec::new(), budget: Budget::default() }
    }

    pub fn has(&self, key: &str) -> bool {
        self.unread.contains_key(key)
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        self.unread.remove(key)
    }

    pub fn list(&mut self, key: &str) -> Vec<&'a str> {
        let items = self.text(key).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).collect()
    }

    /// The first option is the default.
    pub fn choice<T: Copy>(&mut self, key: &str, options: &[(&str, T)]) -> Result<T, Problem> {
        let given = self.text(key);
        let is_chosen = |name: &str| given.is_none_or(|given| given.eq_ignore_ascii_case(name));
        let chosen = options.iter().find(|(name, _)| is_chosen(name));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
            let why = format!("{:?} is not supported", given.unwrap_or_default());
            refuse(key, why, &format!("Set it to {}.", names.join(" or ")))
        })
    }

    pub fn flag(&mut self, key: &str, default: bool) -> Result<bool, Problem> {
        let mut options = [("false", false), ("true", true)];
        options.rotate_left(default.into());
        self.choice(key, &options)
    }

    pub fn ignore(&mut self, key: &str, why: &'static str) {
        if self.text(key).is_some() {
            self.inert.push(Inert { key: key.into(), why });
        }
    }

    /// All that are still unread and start with `prefix`.
    pub fn ignore_below(&mut self, prefix: &str, why: &'static str) {
        let below = self.unread.extract_if(.., |key, _| key.starts_with(prefix));
        self.inert.extend(below.map(|(key, _)| Inert { key: key.into(), why }));
    }

    /// Refuses what is still unread. Its value is not shown, since it may be a credential.
    pub fn finish(mut self) -> Result<Vec<Inert>, Problem> {
        match self.unread.into_keys().next() {
            Some(key) if is_mapping_key(key) => Err(refuse(
                key,
                "it may change the records, and is not supported",
                "Remove it if consumers do not depend on it.",
            )),
            Some(key) => Err(refuse(
                key,
                "it is not a property of the mapping",
                "Remove it. kubectl-outbox import translates a whole connector.",
            )),
            None => {
                self.inert.sort_by(|a, b| a.key.cmp(&b.key));
                Ok(self.inert)
            }
        }
    }
}
