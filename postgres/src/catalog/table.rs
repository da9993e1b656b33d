//! Reads what the catalog says of outbox tables.

use outbox_crds::{Pipeline, TableName};
use outbox_model::{Kinship, Progress, Table};
use outbox_wire::{Result, Session};

use super::listing;

/// The OID that the name in `$1` and `$2` resolves to in the statement's snapshot.
pub(crate) const OID: &str =
    "(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2)";

/// The OIDs of all partitions and children below `table`. Unlike `pg_partition_tree`, it takes no locks.
pub(crate) fn partitions(table: &str) -> String {
    format!(
        "WITH RECURSIVE tree (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = {table} AND NOT inhdetachpending
            UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
         ) SELECT oid FROM tree"
    )
}

/// Holds for a row of `pg_class` whose inserts write no WAL: an unlogged, temporary or foreign table.
pub(crate) const IS_UNLOGGED: &str = "(relpersistence <> 'p' OR relkind = 'f')";

/// Holds if the table `c` has a replica identity.
pub(crate) const IS_IDENTIFIED: &str =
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
        "WITH RECURSIVE above (oid) AS (SELECT $1::oid
            UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = oid WHERE NOT inhdetachpending)
         SELECT coalesce((SELECT json_build_object('Of', oid::bigint) FROM ({}) listed WHERE oid IN (TABLE above)
                ORDER BY oid LIMIT 1),
            to_json(CASE WHEN age('{xid}'::xid) <= age(pg_snapshot_xmax(pg_current_snapshot())::xid)
                OR '{xid}'::xid IN (SELECT pg_snapshot_xip(pg_current_snapshot())::xid) THEN 'Undecided'
            WHEN EXISTS (SELECT FROM pg_class WHERE oid = $1) THEN 'Unrelated' ELSE 'Dropped' END))",
        listing::listed(pipeline)
    );
    session.value(&kinship, &[&relation]).await
}

/// `None` if it does not exist.
pub async fn read_table(session: &Session, name: &TableName) -> Result<Option<Table>> {
    let [schema, name] = name.parts();
    session.optional(&statement(&format!("c.oid = {OID}")), &[&schema, &name]).await
}

/// The table that has the name in `outbox.table`, or else those of `oids` that exist, in order of OID.
pub async fn read_tables(
    session: &Session,
    pipeline: &Pipeline,
    oids: &[u32],
) -> Result<Vec<Table>> {
    match &pipeline.table {
        Some(name) => Ok(Vec::from_iter(read_table(session, name).await?)),
        None if oids.is_empty() => Ok(Vec::new()),
        None => session.rows(&statement("c.oid = ANY ($1)"), &[&oids]).await,
    }
}

/// Selects a [`Table`] for each row `c` of `pg_class` that meets `condition`.
fn statement(condition: &str) -> String {
    // 1574 and 2649 are nextval and clock_timestamp.
    format!(
        "SELECT c.oid::bigint, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) AS schema, relname AS name,
            quote_ident(current_user) AS reader,
            relkind = 'p' AS partitioned,
            (SELECT min(oid)::regclass::text FROM pg_class WHERE oid = ANY (ARRAY({partitions}) || c.oid)
                AND ({IS_UNLOGGED} OR relkind NOT IN ('r', 'p'))) AS unlogged,
            {IS_IDENTIFIED} AS identified,
            quote_ident(nullif(pg_get_userbyid(relowner), current_user)) AS other_owner,
            pg_has_role(relowner, 'USAGE') AS owned,
            has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
                AND NOT row_security_active(c.oid) AS readable,
            (SELECT coalesce(json_agg(columns), '[]') FROM (
                SELECT attname AS name, attnum AS number, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL) AS base_type,
                    (WITH RECURSIVE types AS (SELECT t.typname, t.typbasetype UNION ALL
                        SELECT base.typname, base.typbasetype FROM pg_type base, types WHERE base.oid = types.typbasetype)
                     SELECT typname FROM types WHERE typbasetype = 0) AS type_name, atttypmod AS modifier,
                    NOT attnotnull AS nullable, attgenerated <> '' AS generated, {DECLARED} AS declared,
                    attidentity <> '' OR coalesce(adbin::text ~ ':funcid (1574|2649) ', false) AS rising
                FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) columns) AS columns
         FROM pg_class c WHERE {condition} ORDER BY c.oid",
        partitions = partitions("c.oid")
    )
}

/// What the table that `outbox.table` has stood for is called now, if it still exists.
pub(crate) async fn present_table_name(
    session: &Session,
    stored: &Progress,
) -> Result<Option<String>> {
    // An OID from a dump may be any table's.
    let oid = stored.delivered.and(stored.tables().first()).and_then(|table| table.oid);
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
