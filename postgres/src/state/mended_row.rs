//! Finds the row of a dead letter that was parked whole, since someone may have mended that.

use outbox_crds::{Pipeline, Reason};
use outbox_model::{Table, Values};
use outbox_wire::{Result, Session};

use super::RowKey;
use crate::catalog::partitions;

/// A larger table is searched only by an index, since the heartbeat shares the session.
const MAX_UNINDEXED_BYTES: u64 = 128 << 20;

/// `None` unless exactly one row has the primary key or the id of `copy`.
pub(super) async fn find(
    session: &Session,
    pipeline: &Pipeline,
    table: &Table,
    copy: &Values,
) -> Result<Option<RowKey>> {
    let id = outbox_records::id_columns(&pipeline.spec.record, table).unwrap_or_default();
    let mut id = Vec::from_iter(id.into_iter().map(|column| column.name.clone()));
    let is_quick = format!(
        "EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
            WHERE indrelid = $1 AND attname::text = ANY ($2) AND indisvalid AND indpred IS NULL)
         OR (SELECT sum(pg_relation_size(oid)) FROM (SELECT $1::oid AS oid UNION ({})) family) <= {MAX_UNINDEXED_BYTES}",
        partitions("$1")
    );
    if session.value::<Option<bool>>(&is_quick, &[&table.oid, &id]).await? != Some(true) {
        id.clear();
    }
    match RowKey::find(session, &table.name, copy, &id).await {
        // A value of the copy may not fit the type that its column has now.
        Err(error) if error.problem.reason == Reason::DatabaseError => Ok(None),
        found => found,
    }
}

/// Whether `row` has lost the payload that `copy` has, as when an application clears what it takes for sent.
pub(super) fn was_cleared(pipeline: &Pipeline, table: &Table, copy: &Values, row: &Values) -> bool {
    let layout = outbox_records::resolve(&pipeline.spec.record, table).ok();
    let payload = layout.and_then(|layout| layout.value_column).unwrap_or("payload".into());
    let [before, now] = [copy, row].map(|values| values.get(&payload).is_some_and(Option::is_some));
    before && !now
}
