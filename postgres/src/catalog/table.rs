//! The outbox table.

use outbox_crds::{Layout, Pipeline, Problem, Reason, TableName, spec::RecordSpec};
use serde::Deserialize;

use super::defaults::{DECLARED, Declared};
use crate::{Result, Session, state::Progress};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Table {
    /// `schema.table`, with no quotes.
    pub path: String,
    pub(crate) partitioned: bool,
    /// The name of the table, if it is no table, or of whichever part of it writes no WAL.
    pub(crate) unlogged: Option<String>,
    /// It has a replica identity, without which published updates and deletes fail.
    pub(crate) identified: bool,
    pub(crate) owned: bool,
    /// Its owner, quoted, unless that is this role.
    pub(crate) other_owner: Option<String>,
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

/// The OIDs of all partitions and children below the table. Unlike `pg_partition_tree`, it takes no locks.
pub(crate) fn partitions() -> String {
    format!(
        "WITH RECURSIVE tree (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = {OID} AND NOT inhdetachpending
            UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
         ) SELECT oid FROM tree"
    )
}

/// Holds for a row of `pg_class` whose inserts write no WAL: an unlogged, temporary or foreign table.
pub(super) const IS_UNLOGGED: &str = "(relpersistence <> 'p' OR relkind = 'f')";

/// Holds if the table `c` has a replica identity.
pub(super) const IS_IDENTIFIED: &str =
    "(relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
    AND (indisreplident OR indisprimary AND relreplident = 'd')))";

/// What a relation in the stream is to the outbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Kinship {
    Child,
    Unrelated,
    Dropped,
    /// The transaction that wrote to it is not visible yet, and may have made it a child.
    Undecided,
}

impl Kinship {
    /// `xid` is the committed transaction that the stream is giving.
    pub async fn read(
        session: &Session,
        pipeline: &Pipeline,
        relation: u32,
        xid: u32,
    ) -> Result<Self> {
        let kinship = format!(
            "CASE WHEN $3 IN ({}) THEN 'Child'
                WHEN age('{xid}'::xid) <= age(pg_snapshot_xmax(pg_current_snapshot())::xid)
                    OR '{xid}'::xid IN (SELECT pg_snapshot_xip(pg_current_snapshot())::xid) THEN 'Undecided'
                WHEN EXISTS (SELECT FROM pg_class WHERE oid = $3) THEN 'Unrelated' ELSE 'Dropped' END",
            partitions()
        );
        let [schema, table] = pipeline.table_names();
        session.value(&kinship, &[&schema, &table, &relation]).await
    }
}

impl Table {
    /// `None` if the pipeline names no table, or it does not exist.
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Option<Self>> {
        let Some(name) = &pipeline.table else { return Ok(None) };
        let statement = format!(
            "SELECT (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) || '.' || relname AS path,
                relkind = 'p' AS partitioned,
                (SELECT min(oid)::regclass::text FROM pg_class WHERE oid = ANY (ARRAY({partitions}) || c.oid)
                    AND ({IS_UNLOGGED} OR relkind NOT IN ('r', 'p'))) AS unlogged,
                {IS_IDENTIFIED} AS identified,
                quote_ident(nullif(pg_get_userbyid(relowner), current_user)) AS other_owner,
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
            partitions = partitions()
        );
        // 1574 and 2649 are nextval and clock_timestamp.
        session.optional(&statement, &[&name.schema.as_str(), &name.name.as_str()]).await
    }

    pub(crate) fn missing(name: &TableName) -> Problem {
        Problem::new(Reason::TableMissing, format!("there is no table {name}"))
    }

    /// What the table that the pipeline has been streaming is called now, if it still exists.
    pub(crate) async fn present_name(
        session: &Session,
        stored: &Progress,
    ) -> Result<Option<String>> {
        // An OID from a dump may be any table's.
        let oid = stored.delivered.and(stored.fingerprint.as_ref()).and_then(|print| print.table());
        session.value("SELECT oid::regclass::text FROM pg_class WHERE oid = $1", &[&oid]).await
    }

    /// The table is now `moved_to`, and nothing has the pipeline's name for it.
    pub fn moved(name: &TableName, moved_to: &str) -> Problem {
        let TableName { schema, name: own } = name;
        // The server quotes names as a pipeline does.
        let now = TableName::parse(moved_to).unwrap_or_else(|_| name.clone());
        let steps = [
            (now.name != *own).then(|| format!("ALTER TABLE {now} RENAME TO {own};")),
            (now.schema != *schema)
                .then(|| format!("ALTER TABLE {}.{own} SET SCHEMA {schema};", now.schema)),
        ];
        let sql = Vec::from_iter(steps.into_iter().flatten()).join(" ");
        Problem::new(
            Reason::TableMoved,
            format!("the table {name} has become {moved_to}, where its events wait"),
        )
        .with_remedy(format!(
            "If a new table is to take its place, create that. To move it back, run: {sql}"
        ))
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
