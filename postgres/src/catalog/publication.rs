//! The publication, as far as it concerns the outbox table.

use outbox_crds::Pipeline;
use serde::Deserialize;

use super::table::OID;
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
}

/// The catalog rows, as `oid` and `xmax`, by which publication `p` names the table or its schema.
pub(super) fn entries(version: u32) -> String {
    let by_name = format!(
        "SELECT oid, xmax FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = {OID}"
    );
    match version {
        ..15 => by_name,
        _ => format!(
            "{by_name} UNION ALL SELECT oid, xmax FROM pg_publication_namespace
             WHERE pnpubid = p.oid AND pnnspid = (SELECT oid FROM pg_namespace WHERE nspname = $1)"
        ),
    }
}

/// Selects a [`Publication`]. `$1` to `$3` are schema, table and publication.
pub(super) fn statement(version: u32) -> String {
    format!(
        "SELECT pg_has_role(pubowner, 'USAGE') AS owned, pubviaroot AS via_root,
            array_remove(ARRAY[CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END], NULL) AS operations,
            puballtables OR EXISTS ({entries}) AS has_table,
            EXISTS (SELECT FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = {OID}
                AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) AS filtered
         FROM pg_publication p WHERE pubname = $3",
        entries = entries(version)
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

    /// Whether every insert reaches the stream, whole and under the table's own name.
    pub fn carries(&self, partitioned: bool) -> bool {
        self.has_table && self.has_inserts() && !self.filtered && (self.via_root || !partitioned)
    }
}
