//! Adds tables to the publication and takes them out, many at a time.

use std::time::Instant;

use outbox_crds::{MAX_TABLES, Pipeline, Reason};
use outbox_model::TablePrint;
use outbox_wire::{Result, Session};

use crate::{
    catalog::{IS_IDENTIFIED, IS_UNLOGGED, entries, listed},
    provision::{self, Inventory},
};

/// Each is locked until the statement ends.
const TABLES_PER_STATEMENT: usize = 50;

/// Adds the tables that leave no doubt. The rest are left to their own passes, which say what is wrong.
pub(super) async fn add(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Inventory,
) -> Result<Option<String>> {
    // One that is to get a journal has that first.
    if pipeline.spec.outbox.create {
        return Ok(None);
    }
    let names = format!(
        "ARRAY(SELECT c.oid::regclass::text FROM pg_class c, pg_publication p
         WHERE c.oid = ANY ($2) AND pubname = $1 AND NOT puballtables AND NOT EXISTS ({})
            AND pg_has_role(pubowner, 'USAGE') AND pg_has_role(relowner, 'USAGE')
            AND has_table_privilege(coalesce($3::text, current_user)::name, c.oid, 'SELECT')
            AND has_schema_privilege(relnamespace, 'USAGE') AND NOT {IS_UNLOGGED} AND (pubviaroot OR relkind = 'r')
            AND ({IS_IDENTIFIED} OR NOT (pubupdate OR pubdelete)) ORDER BY c.oid)",
        entries(session.version(), "c.oid", "c.relnamespace")
    );
    let oids = Vec::from_iter(seen.listed.iter().take(MAX_TABLES).map(|table| table.oid));
    let names: Vec<String> = session
        .value(&names, &[&pipeline.publication.as_str(), &oids, &session.acts_for()])
        .await?;
    let added = alter(session, pipeline, "ADD", &names).await?;
    Ok(added.map(|what| format!("add {what} to the publication {}", pipeline.publication)))
}

/// Takes the tables that have left out of a publication which is the pipeline's alone.
pub(super) async fn remove_strangers(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Inventory,
) -> Result<Option<String>> {
    let Some(row) = seen.row.as_ref().filter(|row| row.made_publication_of(pipeline)) else {
        return Ok(None);
    };
    // Otherwise the relays have another spec, or OIDs from a dump.
    let is_current = row.progress.is_whole()
        && row
            .progress
            .fingerprint
            .as_ref()
            .is_some_and(|stored| stored.table_list == pipeline.table_list());
    if !is_current {
        return Ok(None);
    }
    let prints =
        row.progress.tables().iter().chain(row.progress.waiting().iter().map(|it| &it.print));
    let kept =
        Vec::from_iter(prints.map(TablePrint::id).chain(seen.listed.iter().map(|table| table.oid)));
    let names = format!(
        "WITH RECURSIVE above (oid, ancestor) AS (SELECT prrelid, prrelid FROM (SELECT prrelid FROM pg_publication_rel
                    WHERE prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1) EXCEPT SELECT unnest($2::oid[])) others
                UNION SELECT oid, inhparent FROM above JOIN pg_inherits ON inhrelid = ancestor)
         SELECT ARRAY(SELECT oid::regclass::text FROM above
            WHERE (SELECT count(*) FROM {}.pipelines WHERE publication = $1 AND NOT released) = 1
            GROUP BY oid HAVING NOT bool_or(ancestor = ANY ($2) OR ancestor IN ({})) ORDER BY 1)",
        pipeline.state_schema,
        // A table may have been made and published since `seen`.
        listed(pipeline)
    );
    let names: Vec<String> =
        session.value(&names, &[&pipeline.publication.as_str(), &kept]).await?;
    let removed = alter(session, pipeline, "DROP", &names).await?;
    Ok(removed.map(|what| format!("take {what} out of the publication {}", pipeline.publication)))
}

/// Gives the words for the tables that it succeeded with, if any. A statement may meet a lock, or another pass.
async fn alter(
    session: &Session,
    pipeline: &Pipeline,
    verb: &str,
    names: &[String],
) -> Result<Option<String>> {
    let (mut altered, began) = (Vec::new(), Instant::now());
    let mut pending = Vec::from_iter(names.chunks(TABLES_PER_STATEMENT).rev());
    while let Some(some) = pending.pop() {
        let sql = format!(
            "SELECT pg_advisory_xact_lock({}); SET LOCAL lock_timeout = '60ms'; ALTER PUBLICATION {} {verb} TABLE ONLY {}",
            provision::LOCK,
            pipeline.publication,
            some.join(", ONLY ")
        );
        match session.transaction(session.batch(&sql)).await {
            Ok(()) => altered.extend(some),
            Err(error) if error.problem.reason == Reason::DatabaseUnreachable => return Err(error),
            // One locked table holds up no other.
            Err(error)
                if error.problem.reason == Reason::DatabaseBusy
                    && some.len() > 1
                    && began.elapsed() < super::TURN =>
            {
                pending.extend(some.chunks(some.len().div_ceil(2)));
            }
            Err(error) => {
                tracing::debug!(pipeline = %pipeline.owner, "could not alter the publication: {}", error.problem.cause)
            }
        }
    }
    Ok(match altered[..] {
        [] => None,
        [name] => Some(name.clone()),
        _ => Some(format!("{} tables", altered.len())),
    })
}
