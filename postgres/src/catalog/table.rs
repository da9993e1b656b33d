//! Reads what the catalog says of the outbox table.

use outbox_crds::Pipeline;
use outbox_model::{Kinship, Progress, Table};
use outbox_wire::{Result, Session};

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

/// `xid` is the committed transaction that the stream is giving.
pub async fn kinship(
    session: &Session,
    pipeline: &Pipeline,
    relation: u32,
    xid: u32,
) -> Result<Kinship> {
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

/// `None` if the pipeline names no table, or it does not exist.
pub async fn read_table(session: &Session, pipeline: &Pipeline) -> Result<Option<Table>> {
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

/// What the table that the pipeline has been streaming is called now, if it still exists.
pub(crate) async fn present_table_name(
    session: &Session,
    stored: &Progress,
) -> Result<Option<String>> {
    // An OID from a dump may be any table's.
    let oid = stored.delivered.and(stored.fingerprint.as_ref()).and_then(|print| print.table());
    session.value("SELECT oid::regclass::text FROM pg_class WHERE oid = $1", &[&oid]).await
}

/// A [`Declared`], from `pg_attribute`, `pg_attrdef` and `pg_type t`.
///
/// Given the table, `pg_get_expr` waits for its lock. It needs the table only to name columns, which
/// a default cannot mention and a generated column can.
const DECLARED: &str = "json_build_object(
    'default', CASE WHEN attgenerated = '' THEN pg_get_expr(adbin, 0) END,
    'labels', (SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum
        WHERE enumtypid IN (t.oid, t.typbasetype, t.typelem)),
    'domain', CASE WHEN t.typtype = 'd'
        THEN json_build_object('modifier', t.typtypmod, 'nullable', NOT t.typnotnull) END)";
