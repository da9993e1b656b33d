//! The outbox table.

use outbox_crds::{Layout, Pipeline, Problem, Reason, TableName, spec::RecordSpec};
use serde::Deserialize;

use super::defaults::{DECLARED, Declared};
use crate::{Result, Session};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Table {
    /// `schema.table`, with no quotes.
    pub path: String,
    pub(crate) partitioned: bool,
    /// It is a table, and neither it nor a partition is unlogged.
    pub(crate) logged: bool,
    /// It has a replica identity, without which published updates and deletes fail.
    pub(crate) identified: bool,
    pub(crate) owned: bool,
    pub(crate) readable: bool,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Column {
    pub name: String,
    /// The name of its type, or of the type beneath a domain.
    pub base_type: String,
    /// The same as the catalog spells it, beneath any number of domains: `int4`, `_text`.
    pub type_name: String,
    pub modifier: i32,
    pub nullable: bool,
    /// Computed from other columns, and so not in the stream.
    pub(crate) generated: bool,
    /// Its default rises with each insert: a sequence, or `clock_timestamp()`.
    pub(crate) rising: bool,
    pub declared: Declared,
}

/// The `typname` of a type that the stream does not describe, because every server has it.
pub fn built_in_type(oid: u32) -> String {
    tokio_postgres::types::Type::from_oid(oid).map_or(String::new(), |kind| kind.name().into())
}

/// The OID that the name in `$1` and `$2` resolves to in the statement's snapshot.
pub(crate) const OID: &str =
    "(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2)";

/// The OIDs of all partitions below the table. Unlike `pg_partition_tree`, it takes no locks.
pub(crate) fn partitions() -> String {
    format!(
        "WITH RECURSIVE tree (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = {OID} AND NOT inhdetachpending
            UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
         ) SELECT oid FROM tree"
    )
}

/// Whether the table or one of its partitions writes no WAL.
pub(super) fn unlogged() -> String {
    format!(
        "EXISTS (SELECT FROM pg_class WHERE relpersistence <> 'p'
            AND oid = ANY (ARRAY({}) || {OID}))",
        partitions()
    )
}

impl Table {
    /// `None` if the pipeline names no table, or it does not exist.
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Option<Self>> {
        let Some(name) = &pipeline.table else { return Ok(None) };
        let statement = format!(
            "SELECT (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) || '.' || relname AS path,
                relkind = 'p' AS partitioned,
                relkind IN ('r', 'p') AND NOT {unlogged} AS logged,
                relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
                    AND (indisreplident OR indisprimary AND relreplident = 'd')) AS identified,
                pg_has_role(relowner, 'USAGE') AS owned,
                has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
                    AND NOT row_security_active(c.oid) AS readable,
                (SELECT coalesce(json_agg(columns), '[]') FROM (
                    SELECT attname AS name, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL) AS base_type,
                        (WITH RECURSIVE types AS (SELECT t.typname, t.typbasetype UNION ALL
                            SELECT base.typname, base.typbasetype FROM pg_type base, types WHERE base.oid = types.typbasetype)
                         SELECT typname FROM types WHERE typbasetype = 0) AS type_name, atttypmod AS modifier,
                        NOT attnotnull AS nullable, attgenerated <> '' AS generated, {DECLARED} AS declared,
                        attidentity <> '' OR coalesce(adbin::text ~ ':funcid (1574|2649) ', false) AS rising
                    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) columns) AS columns
             FROM pg_class c WHERE c.oid = {OID}",
            unlogged = unlogged()
        );
        // 1574 and 2649 are nextval and clock_timestamp.
        session.optional(&statement, &[&name.schema.as_str(), &name.name.as_str()]).await
    }

    pub(crate) fn missing(name: &TableName) -> Problem {
        Problem::new(Reason::TableMissing, format!("there is no table {name}"))
    }

    /// Like [`Table::read`], for those who cannot go on without a table that the pipeline names.
    pub async fn require(session: &Session, pipeline: &Pipeline) -> Result<Option<Self>> {
        match (&pipeline.table, Self::read(session, pipeline).await?) {
            (Some(name), None) => Err(Self::missing(name).into()),
            (_, found) => Ok(found),
        }
    }

    pub(crate) async fn is_empty(session: &Session, name: &TableName) -> Result<bool> {
        session.value(&format!("NOT EXISTS (SELECT FROM {name})"), &[]).await
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The `typname` of a column.
    pub fn type_of(&self, name: &str) -> Option<&str> {
        self.column(name).map(|column| column.type_name.as_str())
    }

    /// The columns that the stream carries.
    pub fn streamed(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.generated)
    }

    /// The column that holds each row's top-level transaction.
    pub(crate) fn tx(&self) -> Option<&Column> {
        self.column("tx").filter(|column| column.base_type == "xid8")
    }

    /// The pipeline's `record` on this table, with the defaults in force.
    pub fn layout(&self, pipeline: &Pipeline) -> std::result::Result<RecordSpec, Problem> {
        if let Some(mapping) = pipeline.spec.record.mapping()? {
            return self.suits(&mapping).map(|()| pipeline.spec.record.clone());
        }
        let names: Vec<&str> = self.streamed().map(|column| column.name.as_str()).collect();
        let layout = Layout::resolve(&pipeline.spec.record, |name| names.contains(&name))?;
        let is_generated = |name: &str| self.column(name).is_some_and(|column| column.generated);
        if let Some((field, name)) =
            layout.columns().into_iter().find(|(_, name)| is_generated(name))
        {
            let cause =
                format!("record.{field} needs {name:?}, and generated columns are not replicated");
            return Err(Problem::new(Reason::ColumnMissing, cause));
        }
        layout.require(&names)?;
        layout.refuse_lookalikes(|name| self.column(name).is_some())?;
        layout.require_types(|name| self.type_of(name))?;
        Ok(layout.to_spec())
    }
}
