//! What the decoder does with the inserts into one relation.

use std::{collections::HashSet, rc::Rc};

use outbox_crds::{Problem, TableName, spec::RecordSpec};
use outbox_model::{Joined, Lsn, Snapshot, StreamColumn, Table};
use outbox_wire::pgoutput::Encoding;

use super::RelationMapper;

/// What the stream has just said of a relation.
pub struct Introduction {
    pub oid: u32,
    /// As it was when the row was written.
    pub name: Option<TableName>,
    pub columns: Vec<StreamColumn>,
}

impl Introduction {
    /// Whether it has all of `table`'s columns, as a child must.
    pub fn has_columns_of(&self, table: &Table) -> bool {
        table.streamed().all(|wanted| self.columns.iter().any(|column| column.name == wanted.name))
    }
}

pub enum Relation {
    Streamed {
        table: (u32, TableName),
        mapper: Result<Box<RelationMapper>, Problem>,
        joined: Option<Joined>,
        sent: Option<Rc<SentRows>>,
    },
    /// So many of its events have been passed over, and so many may be without asking.
    Waiting { table: u32, passed: u64, limit: u64 },
    /// It `is_steady` if every stream will have the same inserts into it.
    Ignored { is_steady: bool },
}

impl Relation {
    /// For a relation that holds rows of `table`, which has long been streamed.
    pub fn streamed(record: &RecordSpec, introduction: &Introduction, table: &Table) -> Self {
        let map = |columns: &[StreamColumn]| {
            RelationMapper::new(record, columns, Encoding::Tuple, Some(table))
        };
        // Behind a backlog, `record` may have the new name of a column. A child may have columns of its own.
        let has_same_columns =
            introduction.oid == table.oid || introduction.columns.len() == table.streamed().count();
        let mapper = map(&introduction.columns).or_else(|problem| {
            let renamed =
                StreamColumn::renamed(&introduction.columns, table).filter(|_| has_same_columns);
            renamed.and_then(|columns| map(&columns).ok()).ok_or(problem)
        });
        Self::Streamed {
            table: (table.oid, table.name.clone()),
            mapper: mapper.map(Box::new),
            joined: None,
            sent: None,
        }
    }
}

/// The newest rows that a table sent on joining, which the stream may bring again.
///
/// The snapshot alone cannot tell those: a row that was deleted at once is only in the stream. Only the leader that
/// sent them knows them, and only so many, so the stream marks the rest as possible repeats.
pub struct SentRows {
    pub snapshot: Snapshot,
    /// Their commits precede this.
    pub end: Lsn,
    pub ids: HashSet<Vec<u8>>,
}
