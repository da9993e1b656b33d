//! Reads the publication.

use outbox_crds::{Pipeline, TableName};
use outbox_model::Publication;
use outbox_wire::{Result, Session};

use super::table::{IS_IDENTIFIED, OID, partitions};

/// The catalog rows, as `oid`, `xmax`, `by_schema` and `filtered`, by which publication `p` names a table or its schema.
pub(crate) fn entries(version: u32, table: &str, schema: &str) -> String {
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

/// Selects a [`Publication`]. The three arguments are SQL for its name, and the OIDs of a table and its schema.
pub(super) fn statement(version: u32, name: &str, table: &str, schema: &str) -> String {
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
         WHERE pubname = {name}",
        children = partitions(table),
        of_child = entries(version, "c.oid", "c.relnamespace"),
        of_table = entries(version, table, schema),
    )
}

pub async fn read_publication(
    session: &Session,
    pipeline: &Pipeline,
) -> Result<Option<Publication>> {
    let [schema, table] = pipeline.table.as_ref().map_or([""; 2], TableName::parts);
    let statement = statement(
        session.version(),
        "$3",
        OID,
        "(SELECT oid FROM pg_namespace WHERE nspname = $1)",
    );
    session.optional(&statement, &[&schema, &table, &pipeline.publication.as_str()]).await
}
