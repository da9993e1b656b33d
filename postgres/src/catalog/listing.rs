//! Finds the tables that match `outbox.tables`.

use outbox_crds::{MAX_TABLES, Pattern, Pipeline};
use outbox_model::ListedTable;
use outbox_wire::{Result, Session};
use postgres_protocol::escape::escape_literal;

use crate::journal::HAS_COLUMNS;

/// Selects the OIDs of the tables whose names match. With the patterns as literals, an index can serve each.
fn matching(pipeline: &Pipeline) -> String {
    let condition = |column: &str, pattern: &Pattern| match pattern.exact() {
        Some(name) => format!("{column} = {}", escape_literal(name)),
        None => format!("{column} LIKE {}", escape_literal(&pattern.like())),
    };
    let tables = "SELECT j.oid FROM pg_class j JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'f')";
    let (mut names, mut queries) = (Vec::new(), Vec::new());
    for pattern in &pipeline.tables {
        match pattern.exact() {
            Some(name) => {
                let [schema, name] = name.parts().map(escape_literal);
                names.push(format!("({schema}::name, {name}::name)"));
            }
            None => queries.push(format!(
                "{tables} AND {} AND {} AND NOT nspname ^@ 'pg_' AND nspname NOT IN ('information_schema', {})
                    AND NOT (right(relname, 8) = '_journal' AND {HAS_COLUMNS})",
                condition("nspname", &pattern.schema),
                condition("relname", &pattern.name),
                escape_literal(pipeline.state_schema.as_str()),
            )),
        }
    }
    if !names.is_empty() {
        queries.push(format!("{tables} AND (nspname, relname) IN (VALUES {})", names.join(", ")));
    }
    queries.join(" UNION ")
}

/// The same, less those that lie below another of them. The pipeline must have tables.
pub(crate) fn listed(pipeline: &Pipeline) -> String {
    format!(
        "WITH RECURSIVE matching AS MATERIALIZED ({}),
            above (oid, ancestor) AS (SELECT oid, inhparent FROM matching JOIN pg_inherits ON inhrelid = oid
                UNION SELECT oid, inhparent FROM above JOIN pg_inherits ON inhrelid = ancestor)
         TABLE matching EXCEPT SELECT oid FROM above WHERE ancestor IN (TABLE matching)",
        matching(pipeline)
    )
}

/// In order of OID, and up to twice as many as may be streamed. None unless the pipeline has a list.
pub async fn list_tables(session: &Session, pipeline: &Pipeline) -> Result<Vec<ListedTable>> {
    if !pipeline.has_table_list() {
        return Ok(Vec::new());
    }
    let statement = format!(
        "SELECT c.oid::bigint, nspname AS schema, relname AS name,
            concat_ws(' ', c.xmin, n.xmin, (SELECT xmin FROM pg_publication WHERE pubname = $1),
                (SELECT xmin FROM pg_publication_rel
                 WHERE prrelid = c.oid AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1)),
                CASE WHEN relhassubclass AND relkind = 'r' THEN (WITH RECURSIVE below (oid, link) AS (SELECT c.oid, 0::bigint
                        UNION SELECT inhrelid, pg_inherits.xmin::text::bigint FROM below JOIN pg_inherits ON inhparent = below.oid)
                    SELECT sum(link) FROM below)
                WHEN relhassubclass THEN (SELECT sum(xmin::text::bigint) FROM pg_inherits WHERE inhparent = c.oid) END) AS version
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE c.oid = ANY (ARRAY({})) ORDER BY c.oid LIMIT {}",
        listed(pipeline),
        2 * MAX_TABLES
    );
    session.rows(&statement, &[&pipeline.publication.as_str()]).await
}
