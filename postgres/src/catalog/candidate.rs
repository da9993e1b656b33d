//! Reads a checkpoint candidate, in one snapshot.

use outbox_crds::Pipeline;
use outbox_model::{CheckpointCandidate, Fingerprint, Lsn, Progress};
use outbox_wire::{Result, Session};

use super::{
    publication,
    table::{self, OID},
    unstreamed,
};
use crate::{catalog, journal, removals};

/// `$1` to `$4` are schema, table, publication and journal.
fn statement(version: u32) -> String {
    let ours = "pg_publication p WHERE pubname = $3";
    let entries = format!(
        "SELECT e.* FROM pg_publication p, LATERAL ({}) e WHERE pubname = $3",
        publication::entries(
            version,
            "(SELECT oid FROM outbox)",
            "(SELECT relnamespace FROM outbox)"
        )
    );
    let created_by = |table: &str| {
        format!(
            "(SELECT xmin::text::bigint FROM pg_attribute WHERE attrelid = {table} AND attnum = -1)"
        )
    };
    format!(
        "WITH RECURSIVE outbox AS (SELECT oid, xmax, relkind, relnamespace FROM pg_class WHERE oid = {OID}),
            entries AS ({entries}),
            tree (oid, link) AS (SELECT oid, 0::bigint FROM outbox UNION ALL
                SELECT inhrelid, link + i.xmin::text::bigint FROM tree JOIN pg_inherits i ON inhparent = tree.oid
                WHERE NOT inhdetachpending),
            family AS (SELECT c.oid, link, relkind, relpersistence, relfilenode, reltoastrelid,
                    link > 0 AND NOT relispartition AS is_child
                FROM (SELECT oid, sum(link) AS link FROM tree GROUP BY oid) tree JOIN pg_class c USING (oid))
         SELECT pg_current_snapshot() AS snapshot, pg_current_wal_insert_lsn() AS lsn,
            json_build_object(
                'publication', (SELECT ARRAY[oid::bigint, xmin::text::bigint] FROM {ours}),
                'tables', json_build_array(json_build_object(
                    'schema', $1::name, 'name', $2::name, 'oid', (SELECT oid::bigint FROM outbox),
                    'unlogged', EXISTS (SELECT FROM family WHERE {unlogged}),
                    'entries', ARRAY(SELECT oid::bigint FROM entries ORDER BY 1),
                    'partitions', ARRAY(SELECT oid::bigint FROM family WHERE link > 0 ORDER BY 1),
                    'created_by', {table_created_by},
                    'moved_by', (SELECT d.xmin::text::bigint FROM outbox JOIN pg_depend d ON objid = outbox.oid
                        WHERE (classid, refclassid) = ('pg_class'::regclass, 'pg_namespace'::regclass)
                            AND (SELECT bool_and(by_schema) FROM entries)),
                    'columns', ARRAY(SELECT json_build_array(atttypid::bigint, xmin::text::bigint) FROM pg_attribute
                        WHERE attrelid = (SELECT oid FROM outbox) AND attnum > 0 ORDER BY attnum),
                    'journal', ({journal}),
                    'leaves', ARRAY(SELECT json_build_array(oid::bigint,
                            link + CASE WHEN is_child THEN (SELECT coalesce(sum(xmin::text::bigint), 0)
                                FROM pg_publication_rel WHERE prrelid = family.oid AND prpubid = (SELECT oid FROM {ours}))
                                ELSE 0 END,
                            CASE reltoastrelid WHEN 0 THEN json_build_object('file', relfilenode::bigint)
                                ELSE json_build_object('toast', {toast_created_by}) END)
                        FROM family WHERE relkind = 'r' ORDER BY oid)))
            ) AS fingerprint,
            EXISTS (SELECT FROM (SELECT xmax FROM {ours} UNION ALL SELECT xmax FROM entries
                    UNION ALL SELECT xmax FROM outbox
                    UNION ALL SELECT r.xmax FROM family JOIN pg_publication_rel r ON prrelid = family.oid WHERE is_child) catalog
                WHERE age(xmax) BETWEEN 0 AND age(pg_snapshot_xmin(pg_current_snapshot())::xid)) AS in_flux,
            (SELECT to_json(publication) FROM ({publication}) publication) AS publication,
            EXISTS (SELECT FROM outbox WHERE relkind = 'p') AS partitioned",
        unlogged = table::IS_UNLOGGED,
        table_created_by = created_by("(SELECT oid FROM outbox)"),
        toast_created_by = created_by("reltoastrelid"),
        journal = journal::version("(SELECT oid FROM outbox)", "SELECT oid FROM family", "$4"),
        publication = publication::statement(version),
    )
}

/// How far the WAL is on disk, which includes every commit of this session.
pub async fn flushed(session: &Session) -> Result<Lsn> {
    session.value("pg_current_wal_flush_lsn()", &[]).await
}

/// The time by the clock that stamps commits.
pub async fn unix_micros(session: &Session) -> Result<i64> {
    session.value("(extract(epoch FROM clock_timestamp()) * 1000000)::bigint", &[]).await
}

/// Reads the catalog alone, which takes no lock that an application could hold.
pub async fn read_candidate(session: &Session, pipeline: &Pipeline) -> Result<CheckpointCandidate> {
    let ([schema, table], name) = (pipeline.table_names(), pipeline.publication.as_str());
    let journal = journal::name_in_catalog(pipeline);
    let mut candidate: CheckpointCandidate =
        session.row(&statement(session.version()), &[&schema, &table, &name, &journal]).await?;
    candidate.unexamined = true;
    candidate.fingerprint.prefix = pipeline.message_prefix().map(String::from);
    if pipeline.table.is_none() {
        // Messages pass whatever the publication says. It only has to exist.
        candidate.fingerprint.tables.clear();
        candidate.fingerprint.publication.iter_mut().for_each(|(_, version)| *version = 0);
    }
    // Read second, so that it knows of every partition that we had dropped by the first read.
    if let Some(table) = candidate.fingerprint.table() {
        candidate.fingerprint.removals = removals::read(session, pipeline, table).await?;
    }
    Ok(candidate)
}

/// Reads a candidate and, unless a gap is known already, [examines](examine) it.
pub async fn read_examined_candidate(
    session: &Session,
    pipeline: &Pipeline,
    stored: &Progress,
) -> Result<CheckpointCandidate> {
    let mut candidate = read_candidate(session, pipeline).await?;
    if stored.is_whole() {
        examine(&mut candidate, session, pipeline, stored).await?;
    }
    Ok(candidate)
}

/// Looks into what differs from the `stored` fingerprint: where the table went, and whether a new or
/// rewritten leaf has rows that the stream lacks.
pub async fn examine(
    candidate: &mut CheckpointCandidate,
    session: &Session,
    pipeline: &Pipeline,
    stored: &Progress,
) -> Result<()> {
    if stored.fingerprint.as_ref().and_then(Fingerprint::table) == candidate.fingerprint.table() {
        candidate.unstreamed = unstreamed::find(session, pipeline, candidate, stored).await?;
    } else {
        candidate.moved_to = catalog::present_table_name(session, stored).await?;
    }
    candidate.unexamined = false;
    Ok(())
}

/// Differs from one call to the next if the table's columns, triggers or partitions have changed.
pub async fn table_definition(
    candidate: &CheckpointCandidate,
    session: &Session,
) -> Result<String> {
    let table = candidate.fingerprint.table();
    let parents = Vec::from_iter(table.iter().chain(candidate.fingerprint.partitions()).copied());
    let versions = "SELECT encode(sha256(coalesce(string_agg(version, ' ' ORDER BY version), '')::bytea), 'hex')
        FROM (SELECT inhrelid || ':' || xmin FROM pg_inherits WHERE inhparent = ANY ($1)
            UNION ALL SELECT attnum || ':' || xmin FROM pg_attribute WHERE attrelid = $2
            UNION ALL SELECT oid || ':' || xmin FROM pg_trigger WHERE tgrelid = $2
            UNION ALL SELECT oid || ':' || xmin FROM pg_publication_rel WHERE prrelid = ANY ($1)
        ) catalog (version)";
    session.value(versions, &[&parents, &table]).await
}
