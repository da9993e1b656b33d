//! Deletes the entries that every checkpoint covers. It walks the journal by block, so inserts pay for no index.

use outbox_crds::{Pipeline, TableName};
use outbox_wire::{Result, Session};

use crate::{
    catalog::OID,
    maintenance::for_a_while,
    state::{FORMAT_VERSION, STORED_TABLES, Trimming},
    xid::NEXT_XID,
};

const STRIDE_BLOCKS: u64 = 256;
/// A deleted pipeline that is applied again within this time still finds its entries.
const KEPT_FOR_DELETED: &str = "1 day";

/// Goes on from `last`, and gives where to go on next time, if the journal is large enough for that to matter.
pub(crate) async fn trim(
    session: &Session,
    pipeline: &Pipeline,
    outbox: &TableName,
    last: Option<Trimming>,
) -> Result<Option<Trimming>> {
    let journal = super::name(outbox).to_string();
    // An entry from a dump may lie in the future.
    let is_future = format!("tx > {NEXT_XID}::text::xid8");
    // With no start, someone has emptied the journal, and it is complete only from now on.
    let restart = format!(
        "WITH stale AS (DELETE FROM {journal} WHERE kind = 'start' AND {is_future})
         INSERT INTO {journal} (position, tx, kind) SELECT 0, {NEXT_XID}::text::xid8, 'start'
         WHERE NOT EXISTS (SELECT FROM {journal} WHERE kind = 'start' AND NOT {is_future})"
    );
    session.batch(&restart).await?;

    let Some(horizon) = horizon(session, pipeline, outbox).await? else { return Ok(last) };
    let (from, mut block) = match last {
        Some(Trimming { horizon: earlier, block: Some(block) }) => (earlier, block),
        Some(Trimming { horizon: earlier, block: None }) if earlier == horizon => return Ok(last),
        _ => (horizon, 0),
    };
    let size = "pg_relation_size($1::text::regclass) / current_setting('block_size')::int";
    let blocks: u64 = session.value(size, &[&journal]).await?;
    for () in for_a_while(std::iter::repeat(())) {
        let end = block + STRIDE_BLOCKS;
        let delete = format!(
            "WITH deleted AS (DELETE FROM {journal} WHERE ctid >= '({block},0)' AND ctid < '({end},0)'
                AND kind <> 'start' AND (tx < '{horizon}' OR {is_future}) RETURNING tx)
             UPDATE {journal} SET tx = '{horizon}' WHERE kind = 'start' AND tx < '{horizon}' AND EXISTS (TABLE deleted)"
        );
        session.batch(&delete).await?;
        block = end;
        if block >= blocks {
            return Ok((blocks > STRIDE_BLOCKS).then_some(Trimming { horizon: from, block: None }));
        }
    }
    Ok(Some(Trimming { horizon: from, block: Some(block) }))
}

/// The transaction below which no pipeline on the table needs an entry. `None` while one has no checkpoint.
async fn horizon(
    session: &Session,
    pipeline: &Pipeline,
    outbox: &TableName,
) -> Result<Option<u64>> {
    let lowest = format!(
        "SELECT CASE WHEN bool_and(released OR horizon IS NOT NULL) THEN min(horizon) END
         FROM {}.pipelines p, {STORED_TABLES}, LATERAL (SELECT CASE WHEN writer = p.xmin AND format_version <= {FORMAT_VERSION}
                THEN pg_snapshot_xmin(checkpoint)::text::bigint END AS horizon) known
         WHERE (NOT released OR heartbeat_at > now() - interval '{KEPT_FOR_DELETED}')
            AND ((print ->> 'oid')::oid = {OID} OR (print ->> 'schema' = $1::name AND print ->> 'name' = $2::name))",
        pipeline.state_schema
    );
    let [schema, table] = outbox.parts();
    session.value(&lowest, &[&schema, &table]).await
}
