//! The fingerprint that a pipeline's row begins with.

use outbox_crds::{Past, Pipeline};
use outbox_model::{CheckpointCandidate, Fingerprint, Owed, TablePrint, WaitingTable};
use outbox_wire::{Result, Session};

use crate::{catalog, journal, slot};

/// It is from before any repair, for a slot that is adopted. Of a list, only the tables that such a slot has been
/// reading are streamed from the start. The rest wait, and join as later ones do.
pub(super) async fn read(session: &Session, pipeline: &Pipeline) -> Result<Fingerprint> {
    let oids =
        Vec::from_iter(catalog::list_tables(session, pipeline).await?.iter().map(|it| it.oid));
    let candidate = catalog::read_candidate(session, pipeline, &oids).await?;
    let mut fingerprint = candidate.fingerprint.clone();
    let may_repeat =
        pipeline.past == Past::StartsOver || was_read_before(session, pipeline, &candidate).await?;
    fingerprint.may_repeat = may_repeat;
    if pipeline.has_table_list() {
        let adopts = slot::read(session, &pipeline.slot).await?.is_some();
        for (table, _) in candidate.tables().filter(|(_, seen)| !(adopts && seen.is_listed)) {
            let print = TablePrint::named(table.id(), table.name.clone());
            fingerprint.remove(table.id());
            fingerprint.add_waiting(WaitingTable {
                may_repeat,
                ..WaitingTable::new(print, Owed::Existing)
            });
        }
        let waiting = Vec::from_iter(fingerprint.waiting.iter().map(WaitingTable::oid));
        for oid in never_written(session, &candidate, &waiting).await? {
            if let Some(table) = fingerprint.waiting_table_mut(oid) {
                table.owed = Owed::All(candidate.snapshot.clone());
            }
        }
    }
    fingerprint.first_seen = Some(candidate.snapshot);
    Ok(fingerprint)
}

/// Whether a pipeline has trimmed the first table's journal, and no row is left of any that could have.
async fn was_read_before(
    session: &Session,
    pipeline: &Pipeline,
    candidate: &CheckpointCandidate,
) -> Result<bool> {
    let Some(table) = candidate.fingerprint.tables.first().filter(|table| table.has_journal())
    else {
        return Ok(false);
    };
    let evidence = format!(
        "NOT EXISTS (SELECT FROM {}.pipelines) AND EXISTS (SELECT FROM {} WHERE kind = 'start' AND tx > '0')",
        pipeline.state_schema,
        journal::name(&table.name)
    );
    session.value(&evidence, &[]).await
}

/// Those of `oids` whose files are empty. That takes no grant to see. One that someone has locked is left out.
async fn never_written(
    session: &Session,
    candidate: &CheckpointCandidate,
    oids: &[u32],
) -> Result<Vec<u32>> {
    let tables = oids.iter().filter_map(|oid| candidate.fingerprint.table(*oid));
    let (roots, relations): (Vec<u32>, Vec<u32>) =
        tables.flat_map(|table| table.family().map(|oid| (table.id(), oid))).unzip();
    let empty = "ARRAY(SELECT root::bigint FROM unnest($1::oid[], $2::oid[]) AS family (root, oid) GROUP BY root
        HAVING bool_and(CASE WHEN oid IN (SELECT relation FROM pg_locks
            WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock') THEN false ELSE pg_relation_size(oid) = 0 END))";
    session.value(empty, &[&roots, &relations]).await
}
