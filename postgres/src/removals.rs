//! The record of what retention has removed.

use outbox_crds::Pipeline;
use outbox_model::{Removals, TablePrint};
use outbox_wire::{Result, Session, SqlState};

use crate::state::STORED_TABLES;

/// A relay may be about to store a fingerprint, so this many dropped partitions are remembered regardless.
const RECENT: u32 = 100;

/// Gives each of `tables`, which are in order of OID, its record. One from a dump reads as absent.
pub async fn read(session: &Session, pipeline: &Pipeline, tables: &mut [TablePrint]) -> Result<()> {
    let oids = Vec::from_iter(tables.iter().filter_map(|table| table.oid));
    if oids.is_empty() {
        return Ok(());
    }
    let schema = &pipeline.state_schema;
    let statement = format!(
        "WITH kept AS (SELECT outbox::oid AS oid, highest_removed, partitions FROM {schema}.removals r WHERE writer = r.xmin),
            asked AS (SELECT unnest($2::oid[]) AS oid),
            kin AS (SELECT oid, max(highest_removed) AS highest FROM (SELECT oid, highest_removed FROM kept
                UNION ALL SELECT relid, highest_removed FROM kept, pg_partition_ancestors(oid)
                UNION ALL SELECT asked.oid, highest_removed FROM asked, pg_partition_ancestors(oid)
                    JOIN kept ON kept.oid = relid) removed GROUP BY oid),
            others AS MATERIALIZED (SELECT c.oid, relowner FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                JOIN pg_attribute ON attrelid = c.oid AND attname = 'highest_removed'
                WHERE relname = 'removals' AND nspname <> $1)
         SELECT highest, coalesce(partitions, '{{}}') AS partitions,
            EXISTS (SELECT FROM others WHERE CASE WHEN has_table_privilege(relowner, asked.oid, 'DELETE')
                THEN pg_relation_size(others.oid) > 0 END) AS elsewhere
         FROM asked LEFT JOIN kin USING (oid) LEFT JOIN kept USING (oid) ORDER BY asked.oid"
    );
    let records: Vec<Removals> = match session.rows(&statement, &[&schema.as_str(), &oids]).await {
        Err(error) if error.is(SqlState::UNDEFINED_TABLE) => return Ok(()),
        read => read?,
    };
    tables.iter_mut().zip(records).for_each(|(table, record)| table.removals = record);
    Ok(())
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
                    OR EXISTS (SELECT FROM {schema}.pipelines, {STORED_TABLES} WHERE print -> 'partitions' @> to_jsonb(gone)))
                ORDER BY place) || excluded.partitions"
    )
}
