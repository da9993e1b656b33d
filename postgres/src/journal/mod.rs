//! The journal: a table beside the outbox, to which triggers append what each transaction did.
//!
//! | `kind` | Written | Says |
//! |---|---|---|
//! | `insert`, `unlogged` | At a transaction's first row in a leaf | Which leaf, and whether that writes WAL |
//! | `commit` | At commit, for each of those | How many rows, and the transaction's place in commit order |
//! | `overtaken` | At commit, if another transaction came between | A later place |
//! | `update` | When a row changes | The transaction that inserted the row |
//! | `start` | Once, and moved on by trimming | From which transaction on the journal is complete |
//!
//! So a recovery can count whether every undelivered row is still there, whichever way one might have gone. The
//! journal fails over with the rows. It needs nothing in the state schema, and the application needs no grant on it.

mod install;
mod proof;
mod trim;

use outbox_crds::{Pipeline, TableName};
use outbox_wire::{Result, Session};
use serde::Deserialize;

use crate::catalog::{OID, partitions};

pub use self::proof::{prove, prove_briefly};
pub(crate) use self::{
    install::{Installation, ddl, grant_to_owner},
    proof::{has_insert, has_insert_since, unlogged_since},
    trim::trim,
};

/// That of both the table and the triggers' function.
pub(crate) fn name(outbox: &TableName) -> TableName {
    TableName { schema: outbox.schema.clone(), name: outbox.name.with_suffix("_journal") }
}

/// Quoted, with its schema.
pub(crate) fn name_in_sql(pipeline: &Pipeline) -> String {
    pipeline.table.as_ref().map(|outbox| name(outbox).to_string()).unwrap_or_default()
}

/// With no table it is empty, and matches nothing.
pub(crate) fn name_in_catalog(pipeline: &Pipeline) -> String {
    pipeline.table.as_ref().map(|outbox| name(outbox).name.as_str().into()).unwrap_or_default()
}

/// Holds if the relation `j` has the journal's columns.
const HAS_COLUMNS: &str =
    "ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = j.oid AND attnum > 0 ORDER BY attnum)
    = '{position,tx,kind,relation,rows}'";

/// Selects a text that changes whenever a write could have gone unrecorded, and nothing unless all writes are
/// recorded now and the role can read the records. `$1` is the schema, and `family` selects the outbox's OID
/// and all below it.
///
/// A partition's trigger comes with the partition, and counts only once it has been altered. The row of the
/// journal's type follows its name and owner, and unlike that in `pg_class` outlasts `VACUUM FULL` and `GRANT`.
pub(crate) fn version(outbox: &str, family: &str, name: &str) -> String {
    format!(
        "SELECT concat_ws(' ', (SELECT xmin FROM pg_type WHERE oid = j.reltype), f.xmin, at_commit.xmin, triggers.versions)
         FROM pg_class j JOIN pg_namespace n ON n.oid = j.relnamespace
         JOIN pg_proc f ON (pronamespace, proname, pronargs) = (n.oid, j.relname, 0)
         JOIN pg_trigger at_commit ON (tgrelid, tgname, tgfoid) = (j.oid, 'outbox_commit', f.oid),
         LATERAL (SELECT bool_and(t.tgenabled IS NOT DISTINCT FROM 'A') AS enabled,
                string_agg(DISTINCT t.xmin::text, ' ') FILTER (WHERE (t.xmin = i.xmin) IS NOT TRUE) AS versions
            FROM ({family}) family (oid) LEFT JOIN pg_inherits i ON inhrelid = family.oid
            LEFT JOIN pg_trigger t ON (t.tgrelid, t.tgname, t.tgfoid) = (family.oid, 'outbox_journal', f.oid)) triggers
         WHERE nspname = $1 AND j.relname = {name} AND j.relpersistence = 'p' AND {HAS_COLUMNS}
            AND triggers.enabled AND at_commit.tgenabled = 'O'
            AND EXISTS (SELECT FROM pg_attribute WHERE (attrelid, attname, atttypid) = ({outbox}, 'tx', 'xid8'::regtype))
            AND strpos(translate(prosrc, '\"', ''), translate(nspname || '.' || j.relname, '\"', '')) > 0
            AND has_schema_privilege(proowner, n.oid, 'USAGE') AND has_table_privilege(proowner, j.oid, 'INSERT')
            AND has_table_privilege(j.oid, 'SELECT') AND NOT row_security_active(j.oid)"
    )
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum Journal {
    #[default]
    Absent,
    /// Some other relation has its name.
    NameTaken,
    /// Its table is there, and not every write is recorded.
    Interrupted,
    Recording,
}

impl Journal {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let expression = format!(
            "coalesce((SELECT CASE WHEN NOT {HAS_COLUMNS} THEN 'NameTaken'
                    WHEN EXISTS ({}) THEN 'Recording' ELSE 'Interrupted' END
                FROM pg_class j JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $3), 'Absent')",
            version(OID, &format!("SELECT {OID} UNION ({})", partitions()), "$3")
        );
        let [schema, table] = pipeline.table_names();
        session.value(&expression, &[&schema, &table, &name_in_catalog(pipeline)]).await
    }

    /// A publication that would take in a new journal, unless the database has no slot but the pipeline's to read it.
    pub async fn would_be_published_by(
        session: &Session,
        pipeline: &Pipeline,
    ) -> Result<Option<String>> {
        let [schema, _] = pipeline.table_names();
        let has_schemas =
            session.value("to_regclass('pg_publication_namespace') IS NOT NULL", &[]).await?;
        let by_schema = match has_schemas {
            true => "p.oid IN (SELECT pnpubid FROM pg_publication_namespace WHERE pnnspid = n.oid)",
            false => "false",
        };
        let names = format!(
            "ARRAY(SELECT pubname FROM pg_publication p, pg_namespace n WHERE nspname = $1 AND (puballtables OR {by_schema})
                AND EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND slot_name <> $2) ORDER BY 1)"
        );
        let names: Vec<String> = session.value(&names, &[&schema, &pipeline.slot.as_str()]).await?;
        Ok(names.into_iter().next())
    }

    pub fn exists(self) -> bool {
        matches!(self, Self::Interrupted | Self::Recording)
    }
}
