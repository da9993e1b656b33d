//! A transaction that holds a slot back.

use serde::Deserialize;
use std::fmt;

use crate::{Lsn, TablePrint};

/// The open transactions that may have written to some relations.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct OpenWriters {
    /// Read afterwards, so each that is not listed has committed before it, or has yet to write.
    pub lsn: Lsn,
    /// Pairs of a relation and a transaction.
    pub locks: Vec<(u32, u32)>,
}

impl OpenWriters {
    /// Those of `table` and all below it, if they are `among` some.
    pub fn of(&self, table: &TablePrint, among: Option<&[u32]>) -> Vec<u32> {
        let is_its = |relation: u32| table.id() == relation || table.has_partition(relation);
        let locks = self.locks.iter().filter(|(relation, _)| is_its(*relation));
        locks
            .map(|(_, xid)| *xid)
            .filter(|xid| among.is_none_or(|among| among.contains(xid)))
            .collect()
    }
}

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
