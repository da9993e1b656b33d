//! The record of what retention has removed.

use outbox_crds::Pipeline;
use outbox_model::Removals;
use outbox_wire::{Result, Session, SqlState};

/// A relay may be about to store a fingerprint, so this many dropped partitions are remembered regardless.
const RECENT: u32 = 100;

/// Reads a record from a dump as absent.
pub async fn read(session: &Session, pipeline: &Pipeline, table: u32) -> Result<Removals> {
    let schema = &pipeline.state_schema;
    let statement = format!(
        "SELECT (SELECT max(highest_removed) FROM {schema}.removals kin WHERE writer = kin.xmin AND (outbox = {table}
                OR outbox IN (SELECT relid::oid::bigint FROM pg_partition_ancestors({table}::oid))
                OR {table} IN (SELECT relid::oid::bigint FROM pg_partition_ancestors(outbox::oid)))) AS highest,
            coalesce(partitions, '{{}}') AS partitions,
            EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                JOIN pg_attribute ON attrelid = c.oid AND attname = 'highest_removed'
                WHERE relname = 'removals' AND CASE
                    WHEN nspname <> $1 AND has_table_privilege(relowner, {table}::oid, 'DELETE')
                    THEN pg_relation_size(c.oid) > 0 END) AS elsewhere
         FROM (SELECT) one LEFT JOIN {schema}.removals r ON outbox = {table} AND writer = r.xmin"
    );
    match session.row(&statement, &[&schema.as_str()]).await {
        Err(error) if error.is(SqlState::UNDEFINED_TABLE) => Ok(Removals::default()),
        read => read,
    }
}

/// The statement that goes in the same transaction as a removal. `highest` is an SQL expression.
pub fn record(pipeline: &Pipeline, table: u32, highest: &str, dropped: Option<u32>) -> String {
    let schema = &pipeline.state_schema;
    let dropped = dropped.map_or(String::new(), |oid| oid.to_string());
    format!(
        "INSERT INTO {schema}.removals AS kept (outbox, highest_removed, partitions, writer)
         VALUES ({table}, {highest}, '{{{dropped}}}', pg_current_xact_id()::xid)
         ON CONFLICT (outbox) DO UPDATE SET writer = excluded.writer,
            highest_removed = greatest(excluded.highest_removed,
                CASE WHEN kept.writer = kept.xmin THEN kept.highest_removed END),
            partitions = ARRAY(SELECT gone FROM unnest(kept.partitions) WITH ORDINALITY AS u (gone, place)
                WHERE kept.writer = kept.xmin AND (place > cardinality(kept.partitions) - {RECENT}
                    OR EXISTS (SELECT FROM {schema}.pipelines
                        WHERE fingerprint #> '{{tables,0,partitions}}' @> to_jsonb(gone)))
                ORDER BY place) || excluded.partitions"
    )
}
