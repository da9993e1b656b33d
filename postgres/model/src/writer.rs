//! A transaction that holds a slot back.

use serde::Deserialize;
use std::fmt;

/// An open transaction that has written, in any database. It delays a new slot and pins an old one's WAL.
#[derive(Clone, Debug, Deserialize)]
pub struct Writer {
    /// `None` for a prepared transaction.
    pid: Option<i32>,
    name: String,
    database: String,
    role: String,
}

impl fmt::Display for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid, name, database, role } = self;
        match pid {
            Some(pid) => write!(f, "the open transaction of pid {pid} (application {name:?}, ")?,
            None => write!(f, "the prepared transaction {name:?} (")?,
        }
        write!(f, "role {role:?}, database {database:?})")
    }
}
