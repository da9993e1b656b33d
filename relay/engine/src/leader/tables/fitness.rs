//! Whether a table can be streamed, and read again.

use std::collections::BTreeMap;

use outbox_crds::{Pipeline, Problem, Reason, TableName};
use outbox_model::{ScanColumns, Table};

/// `tables` are in order of OID.
pub fn find(tables: &[Table], oid: u32) -> Option<&Table> {
    tables.get(tables.binary_search_by_key(&oid, |table| table.oid).ok()?)
}

pub fn require_fit(pipeline: &Pipeline, table: &Table) -> Result<(), Problem> {
    table.require_usable()?;
    outbox_records::resolve(&pipeline.spec.record, table)?;
    ScanColumns::new(pipeline, table).map(drop)
}

/// For each counter that default ids come from, a table that uses it.
pub struct IdCounters<'t>(BTreeMap<String, &'t TableName>);

impl<'t> IdCounters<'t> {
    pub fn new(pipeline: &Pipeline, tables: impl Iterator<Item = &'t Table>) -> Self {
        let counter = |table: &'t Table| {
            Some((outbox_records::id_counter(&pipeline.spec.record, table)?, &table.name))
        };
        Self(tables.filter_map(counter).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if an event of `table` can have the id of another table's.
    pub fn require_distinct(&self, pipeline: &Pipeline, table: &Table) -> Result<(), Problem> {
        let Some(own) = outbox_records::id_counter(&pipeline.spec.record, table) else {
            return Ok(());
        };
        let Some((_, other)) = self.0.iter().find(|(counter, _)| **counter != own) else {
            return Ok(());
        };
        let cause = format!(
            "{} and {other} each number their events, so two events can have one id",
            table.name
        );
        Err(Problem::new(Reason::IdsMayCollide, cause))
    }
}

pub fn require_distinct_ids(pipeline: &Pipeline, tables: &[Table]) -> Result<(), Problem> {
    let counters = IdCounters::new(pipeline, tables.iter());
    tables.iter().try_for_each(|table| counters.require_distinct(pipeline, table))
}
