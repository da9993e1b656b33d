//! What deleting a pipeline does in its database. The table and the row stay, so it can be applied again.

use outbox_crds::{Pipeline, Reason, TableName, spec::DeletionPolicy};
use outbox_model::{HaltCause, Lsn, ObservedState, PipelineState, Progress, Rows, Timeline};
use outbox_wire::{Result, Session};

use crate::{
    catalog, journal, scan, slot,
    state::{self, lease},
};

/// A look into the slot gives up after this many messages.
const PEEK: i32 = 50_000;

/// What deleting the pipeline now would cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undelivered {
    /// Nothing: all is delivered.
    None,
    /// The slot may hold events, which the pipeline would find in the table if it were applied again.
    Rereadable,
    /// The slot may hold events that no re-read is sure to find, for this reason.
    OnlyInSlot(&'static str),
    /// Kafka may lack events, for this reason, and keeping the slot would save none of them.
    NotInSlot(&'static str),
}

/// Whether events committed before `until` may still be waiting. See [`crate::catalog::flushed`].
pub async fn undelivered(
    session: &Session,
    pipeline: &Pipeline,
    until: Lsn,
) -> Result<Undelivered> {
    let row = state::read(session, pipeline).await?.filter(|row| row.belongs_to(&pipeline.owner));
    let Some(row) = row else { return Ok(Undelivered::None) };
    let candidate = catalog::read_examined_candidate(session, pipeline, &row.progress).await?;
    let (progress, now) = (&row.progress, &candidate.fingerprint);
    // No relay has seen these yet.
    let mut unknown = catalog::list_tables(session, pipeline).await?;
    unknown.retain(|table| {
        progress.fingerprint.as_ref().is_none_or(|stored| !stored.knows(table.oid))
    });
    let owes_rows = async || {
        owes_rows(session, pipeline, progress).await
            || any_has_rows(session, unknown.iter().map(|it| &it.name).collect()).await
    };
    let slot = slot::read(session, &pipeline.slot).await?;
    let slot = slot.filter(|slot| slot.fits && slot.invalidated.is_none());
    if !progress.started {
        if pipeline.has_messages() && row.owns_slot() && slot.is_some() {
            return Ok(Undelivered::OnlyInSlot("its messages wait behind the existing rows"));
        }
        let is_skipped = row.existing_rows(pipeline) == Ok(Rows::None);
        let names =
            now.tables.iter().filter(|it| it.oid.is_some() && !is_skipped).map(|it| &it.name);
        let owed = any_has_rows(session, names.collect()).await || owes_rows().await;
        let why = "the pipeline never sent the rows that it found";
        return Ok(if owed { Undelivered::NotInSlot(why) } else { Undelivered::None });
    }
    let Some(slot) = slot else {
        return Ok(Undelivered::NotInSlot("the slot was lost"));
    };
    // No relay may have been there to record a gap. Only a replication connection could tell of a new timeline.
    let timeline = progress.timeline.unwrap_or(Timeline { id: 1, start: None });
    let observed =
        ObservedState { candidate: candidate.clone(), slot: Some(slot.clone()), timeline };
    let gap = !progress.is_whole() || observed.gap(progress).is_some();
    let spent = |owes_rows| match owes_rows {
        true => Undelivered::NotInSlot("some tables are not streamed, and have rows or a gap"),
        false => Undelivered::None,
    };
    if !gap && progress.delivered >= Some(until) {
        return Ok(spent(owes_rows().await));
    }
    // With no relay, `delivered` stands still while the WAL goes on, whether or not there are events in it.
    if slot.active_pid.is_none() {
        // The inserts into a child by inheritance come under its own OID.
        let has_own_oids =
            candidate.tables().all(|(table, seen)| seen.partitioned || table.partitions.is_empty());
        let streams_all = unknown.is_empty() && progress.waiting().is_empty();
        let tables = Some(progress.oids())
            .filter(|oids| !gap && has_own_oids && streams_all && *oids == now.oids());
        let from = progress.delivered.unwrap_or_default();
        if is_spent(session, pipeline, from, until, tables).await.unwrap_or(false) {
            return Ok(if gap {
                Undelivered::NotInSlot("a gap is open")
            } else {
                spent(owes_rows().await)
            });
        }
    }
    if !unknown.is_empty() || !progress.waiting().is_empty() {
        return Ok(Undelivered::OnlyInSlot("some tables have yet to join"));
    }
    let cause = match progress.why_unsafe_to_recover(pipeline, now) {
        None => match journal::first_finding(session, pipeline, progress, now).await {
            Err(error) if error.problem.reason == Reason::DatabaseBusy => {
                Some(HaltCause::JournalTooLong)
            }
            finding => finding?,
        },
        cause => cause,
    };
    Ok(cause.map_or(Undelivered::Rereadable, |cause| Undelivered::OnlyInSlot(cause.describe())))
}

async fn any_has_rows(session: &Session, tables: Vec<&TableName>) -> bool {
    for table in tables {
        if scan::has_rows(session, table).await.unwrap_or(true) {
            return true;
        }
    }
    false
}

/// Whether Kafka may lack events of a table that waits.
async fn owes_rows(session: &Session, pipeline: &Pipeline, progress: &Progress) -> bool {
    let owed = progress.waiting().iter().filter(|table| table.rows(pipeline) != Ok(Rows::None));
    let names = Vec::from_iter(owed.map(|table| &table.print.name));
    progress.waiting().iter().any(|table| table.gap.is_some() || table.passed > 0)
        || any_has_rows(session, names).await
}

/// Whether the slot is sure to hold no event committed from `from` to `until`: no message with a prefix of the
/// pipeline's and, if it has tables, no insert into `tables` or else any.
async fn is_spent(
    session: &Session,
    pipeline: &Pipeline,
    from: Lsn,
    until: Lsn,
    tables: Option<Vec<u32>>,
) -> Result<bool> {
    // An Insert message begins with `I` and the table's OID.
    let tables =
        tables.map(|oids| Vec::from_iter(oids.iter().map(|oid| oid.to_be_bytes().to_vec())));
    // A transactional message begins with `M`, 1, a position of 8 bytes and its prefix.
    let prefixes = pipeline.message_prefixes();
    let prefixes =
        Vec::from_iter(prefixes.iter().map(|it| [it.like().as_bytes(), b"\0%"].concat()));
    let expression = format!(
        r"SELECT coalesce(sum(messages) < {PEEK} AND NOT bool_or(events AND ends > '{from}'), true)
         FROM (SELECT count(*) AS messages, max(lsn) AS ends,
                   bool_or({} AND substr(data, 1, 1) = 'I' AND (substr(data, 2, 4) = ANY ($3::bytea[])) IS NOT FALSE
                       OR substr(data, 1, 2) = '\x4d01' AND substr(data, 11, 1024) LIKE ANY ($4::bytea[])) AS events
               FROM pg_logical_slot_peek_binary_changes($1, '{until}', {PEEK},
                   'proto_version', '1', 'publication_names', $2::text, 'messages', '{}')
               GROUP BY xid::text) transactions",
        !pipeline.tables.is_empty(),
        pipeline.has_messages()
    );
    let (slot, publication) = (pipeline.slot.as_str(), pipeline.publication.to_string());
    session.value(&expression, &[&slot, &publication, &tables, &prefixes]).await
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The row was never this pipeline's, or another has taken it over. Nothing was touched.
    NotOurs,
    Removed,
    /// Under `Retain`. A slot that is left goes on keeping WAL.
    Retained {
        slot_left: bool,
    },
    /// A slot of the pipeline's name stays, and no pipeline is known to own it.
    SlotUnowned,
}

/// Releases the row, ends the relay's connections, and drops what the deletion policy says.
/// It can be repeated after any failure.
pub async fn release(session: &Session, pipeline: &Pipeline) -> Result<Outcome> {
    let outcome = release_ours(session, pipeline).await?;
    if outcome == (Outcome::Retained { slot_left: true }) {
        return Ok(outcome);
    }
    let owned = state::read(session, pipeline).await?.is_some_and(|row| !row.released);
    let stays = slot::read(session, &pipeline.slot).await?.is_some();
    Ok(if stays && !owned { Outcome::SlotUnowned } else { outcome })
}

async fn release_ours(session: &Session, pipeline: &Pipeline) -> Result<Outcome> {
    let is_ours = |row: &PipelineState| row.was_claimed_by(&pipeline.owner);
    if !state::read(session, pipeline).await?.is_some_and(|row| is_ours(&row)) {
        return Ok(Outcome::NotOurs);
    }
    state::release(session, pipeline).await?;
    let Some(row) = state::read(session, pipeline).await?.filter(is_ours) else {
        return Ok(Outcome::NotOurs);
    };
    lease::evict(session, pipeline).await?;
    let has_slot =
        row.owns_slot() && slot::read(session, &pipeline.slot).await?.is_some_and(|slot| slot.fits);
    if pipeline.spec.deletion_policy == DeletionPolicy::Retain {
        return Ok(Outcome::Retained { slot_left: has_slot });
    }
    if has_slot {
        slot::remove(session, &pipeline.slot).await?;
    }
    let shared = format!(
        "EXISTS (SELECT FROM {}.pipelines WHERE publication = $1 AND NOT released)",
        pipeline.state_schema
    );
    if row.made_publication_of(pipeline)
        && !session.value::<bool>(&shared, &[&pipeline.publication.as_str()]).await?
    {
        let owner = session.as_owner().await?;
        let owner = owner.as_ref().unwrap_or(session);
        owner.batch(&format!("DROP PUBLICATION IF EXISTS {}", pipeline.publication)).await?;
    }
    Ok(Outcome::Removed)
}
