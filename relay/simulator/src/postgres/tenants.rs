//! The tables that come and go beside the first, where the pipeline has a pattern.

use outbox_crds::TableName;
use outbox_model::{ListedTable, OpenWriters};

use super::{Postgres, catalog::TABLE};

pub const TENANTS: [u32; 3] = [TABLE + 1, TABLE + 2, TABLE + 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alteration {
    Create,
    /// `ADD TABLE`, which waits for no writer.
    Publish,
    Unpublish,
    Revoke,
    Grant,
    Drop,
}

/// An alteration that the WAL has.
#[derive(Clone, Copy)]
pub(super) struct Altered {
    pub record: usize,
    pub xid: u64,
    pub table: u32,
    pub alteration: Alteration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenant {
    pub exists: bool,
    pub was_dropped: bool,
    pub is_revoked: bool,
    /// The transaction that put it in the publication, while it is there.
    pub entry: Option<u64>,
}

pub fn name(table: u32) -> TableName {
    let schema = if table == TABLE { "s".into() } else { format!("s{table}") };
    TableName::new(&schema, "t").unwrap()
}

impl Postgres {
    fn tenant_after(&self, table: u32, counts: impl Fn(&Altered) -> bool) -> Tenant {
        let mut tenant = Tenant { exists: table == TABLE, ..Tenant::default() };
        for altered in self.altered.iter().filter(|it| it.table == table && counts(it)) {
            match altered.alteration {
                Alteration::Create => tenant.exists = true,
                Alteration::Publish => tenant.entry = Some(altered.xid),
                Alteration::Unpublish => tenant.entry = None,
                Alteration::Revoke => tenant.is_revoked = true,
                Alteration::Grant => tenant.is_revoked = false,
                Alteration::Drop => tenant = Tenant { was_dropped: true, ..Tenant::default() },
            }
        }
        tenant
    }

    /// As a snapshot sees it.
    pub fn tenant(&self, table: u32) -> Tenant {
        self.tenant_after(table, |altered| self.running.iter().all(|open| open.xid != altered.xid))
    }

    /// As a WAL sender sees it before that record.
    pub(super) fn tenant_at(&self, table: u32, record: usize) -> Tenant {
        self.tenant_after(table, |altered| altered.record < record)
    }

    /// Whether the WAL has that.
    pub fn is_dropped(&self, table: u32) -> bool {
        self.tenant_at(table, usize::MAX).was_dropped
    }

    pub fn tables(&self) -> impl Iterator<Item = u32> {
        [TABLE].into_iter().chain(TENANTS).filter(|table| self.tenant(*table).exists)
    }

    pub fn listed_tables(&self) -> Vec<ListedTable> {
        let version = |table| format!("{:?} {}", self.tenant(table), self.alterations);
        self.tables()
            .map(|oid| ListedTable { oid, name: name(oid), version: version(oid) })
            .collect()
    }

    /// The alteration of `table` that has begun, and that no snapshot sees yet.
    pub fn open_alteration(&self, table: u32) -> Option<Alteration> {
        self.running.iter().find_map(|open| Some(open.alters_tenant.filter(|it| it.0 == table)?.1))
    }

    /// Begins a transaction that does so, unless another is in its way. Gives its place in `running`.
    pub fn alter_tenant(&mut self, table: u32, alteration: Alteration) -> Option<usize> {
        let has_writers =
            alteration == Alteration::Drop && !self.open_writers(&[table]).locks.is_empty();
        if !self.is_up() || has_writers || self.open_alteration(table).is_some() {
            return None;
        }
        let writer = self.begin();
        self.running[writer].alters_tenant = Some((table, alteration));
        Some(writer)
    }

    pub fn open_writers(&self, relations: &[u32]) -> OpenWriters {
        let locks = self.running.iter().flat_map(|open| {
            let rows = open.events.iter().map(|id| &self.events[*id]).filter(|it| !it.is_message());
            rows.map(|row| (row.table(), open.xid as u32))
        });
        OpenWriters {
            lsn: self.head(),
            locks: locks.filter(|(table, _)| relations.contains(table)).collect(),
        }
    }
}
