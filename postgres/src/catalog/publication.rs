//! The publication, as far as it concerns the outbox table.

use outbox_crds::Pipeline;
use serde::Deserialize;

use super::table::{IS_IDENTIFIED, OID, partitions};
use crate::{Result, Session};

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Publication {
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
pub(crate) struct Child {
    pub oid: u32,
    /// Quoted, with its schema.
    pub name: String,
    pub owned: bool,
    /// It has a replica identity.
    pub identified: bool,
}

/// The catalog rows, as `oid`, `xmax`, `by_schema` and `filtered`, by which publication `p` names a table or its schema.
pub(super) fn entries(version: u32, table: &str, schema: &str) -> String {
    let by_name = |filtered: &str| {
        format!(
            "SELECT oid, xmax, false AS by_schema, {filtered} AS filtered FROM pg_publication_rel
             WHERE prpubid = p.oid AND prrelid = {table}"
        )
    };
    match version {
        ..15 => by_name("false"),
        _ => format!(
            "{} UNION ALL SELECT oid, xmax, true, false FROM pg_publication_namespace
             WHERE pnpubid = p.oid AND pnnspid = {schema}",
            by_name("prqual IS NOT NULL OR prattrs IS NOT NULL")
        ),
    }
}

/// Selects a [`Publication`]. `$1` to `$3` are schema, table and publication.
pub(super) fn statement(version: u32) -> String {
    format!(
        "SELECT pg_has_role(pubowner, 'USAGE') AS owned, pubviaroot AS via_root,
            array_remove(ARRAY[CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END], NULL) AS operations,
            puballtables OR found.entries > 0 AS has_table, found.filtered IS TRUE AS filtered,
            ARRAY(SELECT json_build_object('oid', c.oid::bigint, 'name', c.oid::regclass::text,
                    'owned', pg_has_role(relowner, 'USAGE'), 'identified', {IS_IDENTIFIED})
                FROM pg_class c WHERE c.oid = ANY (ARRAY({children})) AND NOT relispartition AND NOT puballtables
                    AND NOT EXISTS (SELECT FROM ({of_child}) entries WHERE NOT filtered)
                ORDER BY c.oid) AS missing_children
         FROM pg_publication p,
            LATERAL (SELECT count(*) AS entries, bool_or(filtered) AS filtered FROM ({of_table}) entries) found
         WHERE pubname = $3",
        children = partitions(),
        of_child = entries(version, "c.oid", "c.relnamespace"),
        of_table = entries(version, OID, "(SELECT oid FROM pg_namespace WHERE nspname = $1)"),
    )
}

impl Publication {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Option<Self>> {
        let ([schema, table], name) = (pipeline.table_names(), pipeline.publication.as_str());
        session.optional(&statement(session.version()), &[&schema, &table, &name]).await
    }

    pub fn has_inserts(&self) -> bool {
        self.operations.iter().any(|operation| operation == "insert")
    }

    /// Whether it publishes what needs a replica identity.
    pub fn has_changes(&self) -> bool {
        self.operations.iter().any(|kind| kind == "update" || kind == "delete")
    }

    /// Whether every insert reaches the stream, whole and under the name of the table or a child.
    pub fn carries(&self, partitioned: bool) -> bool {
        self.has_table
            && self.has_inserts()
            && !self.filtered
            && (self.via_root || !partitioned)
            && self.missing_children.is_empty()
    }
}
