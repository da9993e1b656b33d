//! Finds rows that came into the outbox by another road than a decoded insert: with a table that was attached
//! or made a child, or into a partition while it was unlogged.
//!
//! The fingerprint shows which leaves are new or were rewritten. Most of those are harmless, and the catalog,
//! the journal or the oldest row proves it. A leaf that nothing proves harmless is a gap.

use outbox_crds::Pipeline;
use outbox_model::{
    GapCause, Leaf, Progress, Sighting, Storage, TableCheckpoint, TablePrint, Unstreamed,
};
use outbox_wire::{Result, Session, SqlState};
use serde::Deserialize;

use crate::{journal, xid::widened};

/// The comment of a partition that we make. It is attached empty.
pub(crate) const MADE_EMPTY: &str = "Made by outbox-operator.";
/// A table that has only been appended to has its oldest row within these blocks.
const FIRST_BLOCKS: u64 = 16;
/// A larger table cannot be read between two heartbeats.
const MAX_BLOCKS: u64 = 131_072;
/// How far the id of a savepoint is taken to lie past that of a transaction which makes and attaches a table.
const MAX_SAVEPOINT_DISTANCE: u64 = 1024;

/// A transaction or savepoint, and the number of a command in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Command(u64, u32);

/// What the catalog says of a leaf that is new or has changed.
#[derive(Debug, Deserialize)]
struct Suspect {
    oid: u32,
    /// Quoted, with its schema.
    name: String,
    blocks: u64,
    is_child: bool,
    /// The role may read it by its own name.
    readable: bool,
    /// A publication names it, and PostgreSQL refuses to make such a table unlogged.
    listed: bool,
    /// `ALTER TABLE` has rewritten it at some time.
    rewritten: bool,
    made_empty: bool,
    /// It was truncated, vacuumed in full or rewritten.
    has_new_file: bool,
    had_deletes: bool,
    /// The end of its `CREATE TABLE`.
    created: Command,
    /// The last command that tied it to the outbox or the publication. `None` for the outbox itself.
    joined: Option<Command>,
}

#[derive(Debug, Deserialize)]
struct OldestRow {
    written: Command,
    tx: Option<String>,
}

struct Examination<'a> {
    session: &'a Session,
    pipeline: &'a Pipeline,
    now: &'a TablePrint,
    stored: &'a TablePrint,
    /// Every transaction below this had ended at the checkpoint.
    horizon: Option<u64>,
    /// The leaves that were written to while unlogged, if a journal can tell.
    unlogged: Option<Vec<u32>>,
}

pub(super) async fn find(
    session: &Session,
    pipeline: &Pipeline,
    (now, sighting): (&TablePrint, &Sighting),
    progress: &Progress,
) -> Result<Vec<Unstreamed>> {
    let Some(TableCheckpoint { snapshot, table: stored }) = progress.checkpoint_of(now) else {
        return Ok(Vec::new());
    };
    let changed = now.leaves.iter().flatten().filter(|it| stored.leaf(it.oid) != Some(**it));
    let changed = Vec::from_iter(changed.map(|leaf| leaf.oid));
    if changed.is_empty() || now.is_rebuilt_since(stored) {
        return Ok(Vec::new());
    }
    let unlogged = match snapshot.filter(|_| now.has_journal_of(stored)) {
        Some(checkpoint) => journal::unlogged_since(session, &now.name, checkpoint).await?,
        None => None,
    };
    let horizon = snapshot.map(|checkpoint| checkpoint.xmin);
    let examination = Examination { session, pipeline, now, stored, horizon, unlogged };
    let unpublished = &sighting.missing_children;
    let mut found = Vec::new();
    for suspect in examination.suspects(&changed).await? {
        let (oid, name) = (suspect.oid, suspect.name.clone());
        let cause = match examination.judge(&suspect, unpublished.contains(&oid)).await {
            // It cannot be read in time, so nothing proves it harmless.
            Err(error) if error.is(SqlState::QUERY_CANCELED) => Some(suspect.joined_with_rows()),
            judged => judged.map_err(|error| error.during(format_args!("looking at {name}")))?,
        };
        found.extend(cause.map(|cause| Unstreamed { table: now.id(), oid, cause }));
    }
    Ok(found)
}

impl Suspect {
    /// Whether it was a table of its own for a time, unlike one of `CREATE TABLE ... PARTITION OF`.
    fn was_attached(&self) -> bool {
        // The ids of two transactions do not say which acted first.
        let is_later = |joined: Command| joined.0 != self.created.0 || joined.1 > self.created.1;
        !self.made_empty && self.joined.is_some_and(is_later)
    }

    fn joined_with_rows(&self) -> GapCause {
        match self.is_child {
            true => GapCause::ChildUnpublished(self.name.clone()),
            false => GapCause::PartitionAttached(self.name.clone()),
        }
    }
}

impl Examination<'_> {
    async fn suspects(&self, oids: &[u32]) -> Result<Vec<Suspect>> {
        let command = |row: &str| {
            format!(
                "json_build_array({}, {row}.cmin::text::bigint)",
                widened(&format!("{row}.xmin"))
            )
        };
        // A leaf that was dropped meanwhile has no size, and is left out.
        let statement = format!(
            "SELECT c.oid::bigint, c.oid::regclass::text AS name, blocks,
                c.oid <> $2 AND NOT relispartition AS is_child,
                has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
                    AND NOT row_security_active(c.oid) AS readable,
                EXISTS (SELECT FROM pg_publication_rel r WHERE prrelid = c.oid
                    AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $3)) AS listed,
                coalesce(NOT toast.xmin = own.xmin, false)
                    OR (relfilenode <> c.oid AND (reltoastrelid = 0 OR relfilenode < reltoastrelid)) AS rewritten,
                relfilenode <> c.oid AS has_new_file, pg_stat_get_tuples_deleted(c.oid) > 0 AS had_deletes,
                EXISTS (SELECT FROM pg_description d WHERE (objoid, classoid, objsubid) = (c.oid, 'pg_class'::regclass, 0)
                    AND description = '{MADE_EMPTY}' AND d.xmin = link.xmin) AS made_empty,
                CASE WHEN toast.xmin = own.xmin THEN {toast} ELSE {own} END AS created,
                CASE WHEN link.xmin IS NOT NULL THEN {link} END AS joined
             FROM pg_class c JOIN pg_attribute own ON (own.attrelid, own.attnum) = (c.oid, -1)
             LEFT JOIN pg_attribute toast ON (toast.attrelid, toast.attnum) = (reltoastrelid, -1)
             LEFT JOIN LATERAL (
                WITH RECURSIVE up (parent, xmin, cmin) AS (
                    SELECT inhparent, xmin, cmin FROM pg_inherits WHERE inhrelid = c.oid AND c.oid <> $2
                    UNION ALL SELECT inhparent, i.xmin, i.cmin FROM up JOIN pg_inherits i ON inhrelid = parent
                    WHERE parent <> $2)
                SELECT xmin, cmin FROM (SELECT xmin, cmin FROM up UNION ALL
                    SELECT xmin, cmin FROM pg_publication_rel WHERE prrelid = c.oid AND c.oid <> $2 AND NOT relispartition
                        AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $3)) link
                ORDER BY xmin = own.xmin, {newest} DESC, cmin::text::bigint DESC LIMIT 1) link ON true,
                LATERAL (SELECT pg_relation_size(c.oid) / current_setting('block_size')::int AS blocks) size
             WHERE c.oid = ANY ($1) AND blocks IS NOT NULL ORDER BY c.oid",
            toast = command("toast"),
            own = command("own"),
            link = command("link"),
            newest = widened("xmin"),
        );
        let publication = self.pipeline.publication.as_str();
        self.session.rows(&statement, &[&oids, &self.now.oid, &publication]).await
    }

    async fn judge(&self, suspect: &Suspect, is_unpublished: bool) -> Result<Option<GapCause>> {
        let Some(leaf) = self.now.leaf(suspect.oid) else { return Ok(None) };
        let known = self.stored.leaf(leaf.oid);
        let has_joined = match known {
            Some(known) => known.link != leaf.link,
            None if self.stored.leaves.is_some() => true,
            // Format 1 has only the OIDs, and left a later child out of the publication.
            None if !self.stored.has_partition(leaf.oid) => suspect.joined.is_some(),
            None => suspect.is_child && suspect.joined.map(|it| it.0) >= self.horizon,
        };
        // A write extends the file before it commits, and a delete does not shrink it.
        if has_joined
            && suspect.blocks > 0
            && (known.is_some() || is_unpublished || self.had_rows_on_joining(suspect).await?)
        {
            return Ok(Some(suspect.joined_with_rows()));
        }
        // PostgreSQL 14 streams nothing of a table that the connection saw a change to before it was attached.
        let was_emptied = suspect.had_deletes || (suspect.has_new_file && !suspect.rewritten);
        if has_joined && was_emptied && suspect.was_attached() && self.session.version() < 15 {
            return Ok(Some(suspect.joined_with_rows()));
        }
        let is_rewritten = match known {
            Some(known) => known.storage != leaf.storage,
            None => has_joined && suspect.rewritten && suspect.blocks > 0,
        };
        let name = suspect.name.clone();
        Ok(match &self.unlogged {
            Some(unlogged) => unlogged.contains(&leaf.oid).then_some(GapCause::LeafUnlogged(name)),
            None if is_rewritten && self.may_have_been_unlogged(suspect, leaf).await? => {
                Some(GapCause::LeafRewritten(name))
            }
            None => None,
        })
    }

    async fn had_rows_on_joining(&self, suspect: &Suspect) -> Result<bool> {
        let Some(joined) = suspect.joined.filter(|_| suspect.was_attached()) else {
            return Ok(false);
        };
        let is_new = suspect.created.0 == joined.0;
        if !is_new && suspect.blocks > MAX_BLOCKS {
            return Ok(true);
        }
        let (blocks, from) = if is_new { (FIRST_BLOCKS, joined.0) } else { (MAX_BLOCKS, 0) };
        let Some(OldestRow { written, tx }) = self.oldest_row(suspect, blocks, from).await? else {
            // A row that was deleted before its table was attached was never in the outbox. A child's was.
            return Ok(suspect.is_child || self.session.version() < 15);
        };
        if written < joined {
            return Ok(true);
        }
        // A higher transaction id does not prove a later write.
        if let (Some(tx), Some(_)) = (tx, &self.unlogged) {
            return Ok(!journal::has_insert(self.session, &self.now.name, &tx, suspect.oid).await?);
        }
        Ok(if is_new {
            // It may be that of a savepoint between `CREATE TABLE` and `ATTACH`.
            written.0 - joined.0 < MAX_SAVEPOINT_DISTANCE
                && (suspect.created.1..joined.1).contains(&written.1)
        } else {
            // Where `ATTACH` begins a transaction, that gets its id as it queues for the table's lock.
            written.0 > joined.0 && joined.1 > 0
        })
    }

    /// `SET LOGGED` leaves nothing in the catalog to tell it from another rewrite.
    async fn may_have_been_unlogged(&self, suspect: &Suspect, leaf: Leaf) -> Result<bool> {
        match leaf.storage {
            _ if suspect.listed => Ok(false),
            // A recovery would send every row again, so where the user vouches for the table, a new or altered
            // column is taken for the whole cause.
            Storage::Toast(rewriter) => {
                Ok(!(self.pipeline.vouches_for_table() && self.now.has_column_from(rewriter)))
            }
            // `ALTER TABLE` gives each row a new `xmin`, and `VACUUM FULL` does not.
            Storage::File(_) => {
                let oldest = self.oldest_row(suspect, FIRST_BLOCKS, 0).await?;
                Ok(oldest.is_some_and(|row| Some(row.written.0) >= self.horizon))
            }
        }
    }

    /// Of the rows in the first `blocks` whose transaction is `from` or later.
    async fn oldest_row(
        &self,
        suspect: &Suspect,
        blocks: u64,
        from: u64,
    ) -> Result<Option<OldestRow>> {
        let source = match suspect.readable {
            true => format!("ONLY {}", suspect.name),
            false => self.now.name.to_string(),
        };
        let statement = format!(
            "SELECT json_build_array(writer, command) AS written, tx FROM (
                SELECT {xmin} AS writer, outbox.cmin::text::bigint AS command, {tx} AS tx FROM {source} outbox
                WHERE outbox.tableoid = $1 AND outbox.ctid < '({blocks},0)') found
             WHERE writer >= {from} ORDER BY writer, command LIMIT 1",
            xmin = widened("outbox.xmin"),
            tx = if self.unlogged.is_some() { "outbox.tx" } else { "NULL" },
        );
        self.session.optional(&statement, &[&suspect.oid]).await
    }
}
