//! The publication, as far as it concerns the outbox table.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Publication {
    pub owned: bool,
    /// What it publishes, of insert, update, delete and truncate.
    pub operations: Vec<String>,
    pub via_root: bool,
    pub has_table: bool,
    /// The table has a row filter or a column list.
    pub filtered: bool,
    /// PostgreSQL publishes the children that a table has when it is added, and no later one.
    #[serde(default)]
    pub missing_children: Vec<Child>,
}

/// A table that inherits from the outbox.
#[derive(Clone, Debug, Deserialize)]
pub struct Child {
    pub oid: u32,
    /// Quoted, with its schema.
    pub name: String,
    pub owned: bool,
    /// It has a replica identity.
    pub identified: bool,
}

impl Publication {
    pub fn has_inserts(&self) -> bool {
        self.operations.iter().any(|operation| operation == "insert")
    }

    /// Whether it publishes what needs a replica identity.
    pub fn has_changes(&self) -> bool {
        self.operations.iter().any(|kind| kind == "update" || kind == "delete")
    }
}
