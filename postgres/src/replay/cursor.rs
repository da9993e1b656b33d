//! The places of the selected rows, in a temporary table on a connection of its own.
//!
//! A call that fails as `DatabaseBusy` may be repeated. After any other failure the list is of no more use.

use jiff::Timestamp;
use outbox_crds::Reason;
use outbox_model::{Lsn, ReplayMark};
use outbox_wire::{
    CALL_TIMEOUT, ConnectOptions, Error, Frame, RawConnection, Result, Session, SqlState, within,
};
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, de::DeserializeOwned};

use super::Selection;

/// How much one step of listing reads: blocks over all partitions, or rows by an index.
const STEP_BLOCKS: u64 = 128;
const STEP_ROWS: u64 = 4096;
/// More rows of one time than this cannot be stepped through by the index.
const MAX_TIES: u64 = 65_536;
const PAGE_ROWS: usize = 1000;
/// A page ends with the row that takes it past this.
const PAGE_BYTES: usize = 2 << 20;

/// The list has no statistics, and a plan that reads all of it or of the outbox would do so at every step.
/// Autovacuum cannot freeze a temporary table, so the server ends the session of a replay that waits for long.
const SETTINGS: &str =
    "SET idle_session_timeout = '1h'; SET enable_seqscan = off; SET enable_sort = off;
    SET enable_bitmapscan = off; SET enable_indexscan = on; SET enable_tidscan = on;";
const BY_PLACE: &str = "SET LOCAL enable_indexscan = off;";

pub struct Page {
    /// `DataRow` messages, with the columns that the stream carries. Rows that have gone are left out.
    pub rows: Vec<Frame>,
    pub end: ReplayMark,
}

/// The table, or one of its partitions.
#[derive(Deserialize)]
struct LeafFile {
    oid: u32,
    file: u32,
    blocks: u64,
    /// It has an index that begins with the time column.
    indexed: bool,
}

/// Where listing goes on.
enum Walk {
    Index { since: Option<String>, rows: u64 },
    Block(u64),
}

pub struct KeysetCursor {
    connection: RawConnection,
    selection: Selection,
    leaves: Vec<LeafFile>,
    walk: Walk,
    /// The rank, relation and place that the next page follows, as an SQL row.
    after: Option<String>,
    page_rows: usize,
    /// How many rows are listed, and the earliest time among them.
    pub found: u64,
    pub oldest: Option<Timestamp>,
}

impl KeysetCursor {
    /// An empty list, for the rows that follow `mark`.
    pub async fn open(
        (target, beside): (&ConnectOptions, &Session),
        selection: Selection,
        mark: Option<&ReplayMark>,
    ) -> Result<Self> {
        let mut connection = target.raw_connection(beside).await?;
        let Selection { source, rank, time, in_range, .. } = &selection;
        connection.run(SETTINGS).await?;
        let create = format!(
            "CREATE TEMPORARY TABLE replay (rank, relation, place, writer, time) AS
                SELECT {rank}, outbox.tableoid, outbox.ctid, outbox.xmin, {time} FROM {source} WHERE false WITH NO DATA;
             CREATE UNIQUE INDEX ON pg_temp.replay (rank, relation, place)"
        );
        connection.run(&create).await.map_err(|mut error| {
            if error.is(SqlState::INSUFFICIENT_PRIVILEGE) {
                let remedy = "Grant the role TEMPORARY on the database, and SELECT on the table.";
                error.problem = error.problem.with_remedy(remedy);
            }
            error.during("could not begin a list of the events")
        })?;
        let leaves = format!(
            "SELECT coalesce(json_agg(leaves), '[]') FROM (SELECT c.oid::bigint, relfilenode::bigint AS file,
                pg_relation_size(c.oid) / current_setting('block_size')::int AS blocks,
                EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                    WHERE indrelid = c.oid AND attname = {name} AND indisvalid AND indpred IS NULL
                        AND indoption[0] IN (0, 3) AND pg_index_column_has_property(indexrelid, 1, 'orderable')) AS indexed
             FROM pg_class c WHERE relkind = 'r'
                AND c.oid IN (WITH RECURSIVE tree (oid) AS (SELECT {table}::regclass::oid
                    UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid) TABLE tree)) leaves",
            name = escape_literal(&selection.time_name),
            table = escape_literal(&selection.table),
        );
        let leaves: Vec<LeafFile> = ask(&mut connection, &leaves).await?;
        let mut after = None;
        if let Some(mark) = mark.filter(|mark| mark.order == selection.order) {
            let is_there = format!(
                "{BY_PLACE} SELECT to_json(EXISTS (SELECT FROM {source} WHERE {in_range}
                    AND outbox.ctid = {} AND outbox.tableoid = {} AND outbox.xmin = {}))",
                escape_literal(&mark.place),
                mark.relation,
                escape_literal(&mark.writer)
            );
            let is_unmoved = file_of(&leaves, mark.relation) == mark.file
                && ask(&mut connection, &is_there).await?;
            // Otherwise there is no telling which rows of its rank were sent, so all are.
            let (relation, place) =
                if is_unmoved { (mark.relation, &*mark.place) } else { (0, "(0,0)") };
            after = Some(position(&mark.rank, relation, place));
        }
        let walk = match leaves.iter().all(|leaf| leaf.indexed) {
            true => Walk::Index { since: None, rows: STEP_ROWS },
            false => Walk::Block(0),
        };
        Ok(Self {
            connection,
            selection,
            leaves,
            walk,
            after,
            page_rows: 16,
            found: 0,
            oldest: None,
        })
    }

    /// Takes one step of listing, and gives whether another is due.
    pub async fn extend(&mut self) -> Result<bool> {
        #[derive(Deserialize)]
        struct Step {
            read: u64,
            latest: Option<String>,
            listed: u64,
            oldest: Option<Timestamp>,
        }
        let Selection { source, rank, time, in_range, has_key, .. } = &self.selection;
        let (settings, stretch) = match &self.walk {
            Walk::Index { since, rows } => {
                let since = escape_literal(since.as_deref().unwrap_or("-infinity"));
                ("", format!("{time} >= {since} ORDER BY {time} LIMIT {rows}"))
            }
            Walk::Block(block) => {
                let end = block + self.stride(*block);
                (BY_PLACE, format!("outbox.ctid >= '({block},0)' AND outbox.ctid < '({end},0)'"))
            }
        };
        let statement = format!(
            "{settings} WITH read AS (SELECT {rank} AS rank, outbox.tableoid AS relation, outbox.ctid AS place,
                    outbox.xmin AS writer, {time} AS time, {has_key} AS wanted
                FROM {source} WHERE {in_range} AND {stretch}),
             listed AS (INSERT INTO pg_temp.replay SELECT rank, relation, place, writer, time FROM read
                WHERE wanted AND {} ON CONFLICT DO NOTHING RETURNING time)
             SELECT to_json(step) FROM (SELECT * FROM
                (SELECT count(*) AS read, max(time)::text AS latest FROM read) all_read,
                (SELECT count(*) AS listed, min(time)::timestamptz AS oldest FROM listed) all_listed) step",
            self.is_next()
        );
        let step: Step = ask(&mut self.connection, &statement).await?;
        self.found += step.listed;
        self.oldest = self.oldest.into_iter().chain(step.oldest).min();
        self.walk = match &self.walk {
            Walk::Index { rows, .. } if step.read < *rows => return Ok(false),
            // The rows of the latest time are read again, since some may have been cut off.
            Walk::Index { since, .. } if *since != step.latest => {
                Walk::Index { since: step.latest, rows: STEP_ROWS }
            }
            Walk::Index { rows, .. } if *rows < MAX_TIES => {
                Walk::Index { since: step.latest, rows: rows * 2 }
            }
            Walk::Index { .. } => Walk::Block(0),
            Walk::Block(block) => {
                let next = block + self.stride(*block);
                if self.leaves.iter().all(|leaf| leaf.blocks <= next) {
                    return Ok(false);
                }
                Walk::Block(next)
            }
        };
        Ok(true)
    }

    /// The role may have no right to a partition itself, so a step reads the same blocks of each.
    fn stride(&self, block: u64) -> u64 {
        let reaching = self.leaves.iter().filter(|leaf| leaf.blocks > block).count() as u64;
        (STEP_BLOCKS / reaching.max(1)).max(1)
    }

    fn is_next(&self) -> String {
        self.after
            .as_ref()
            .map_or("true".into(), |after| format!("(rank, relation, place) > {after}"))
    }

    /// A position in the WAL that the commit of every listed row precedes.
    pub async fn horizon(&mut self) -> Result<Lsn> {
        ask(&mut self.connection, "SELECT to_json(pg_current_wal_insert_lsn())").await
    }

    /// The next rows, in order, or `None` at the end.
    pub async fn page(&mut self) -> Result<Option<Page>> {
        #[derive(Deserialize)]
        struct Listed {
            entries: Vec<(String, u32, String, String)>,
            times: [Option<String>; 2],
        }
        // A try that fails may have asked for too much.
        let asked = std::mem::replace(&mut self.page_rows, 1);
        let statement = format!(
            "SELECT json_build_object('times', ARRAY[min(time)::text, max(time)::text], 'entries', coalesce(json_agg(
                json_build_array(rank::text, relation::bigint, place, writer) ORDER BY rank, relation, place), '[]'))
             FROM (SELECT * FROM pg_temp.replay WHERE {} ORDER BY rank, relation, place LIMIT {asked}) page",
            self.is_next()
        );
        let Listed { mut entries, times } = ask(&mut self.connection, &statement).await?;
        let [earliest, latest] =
            times.map(|time| escape_literal(time.as_deref().unwrap_or("epoch")));
        let places = entries.iter().map(|(_, relation, place, writer)| {
            serde_json::json!({"relation": relation, "place": place, "writer": writer})
        });
        let Selection { source, columns, time, order, .. } = &self.selection;
        // OFFSET keeps the planner from any join but one look at each place.
        let statement = format!(
            "{BY_PLACE} SELECT found.* FROM ROWS FROM (json_to_recordset({}) AS (relation oid, place tid, writer xid))
                WITH ORDINALITY AS listed (relation, place, writer, turn)
             LEFT JOIN LATERAL (SELECT {columns} FROM {source} WHERE outbox.ctid = listed.place
                AND outbox.tableoid = listed.relation AND outbox.xmin = listed.writer
                AND {time} BETWEEN {earliest} AND {latest} OFFSET 0) found ON true
             ORDER BY listed.turn",
            escape_literal(&serde_json::Value::from_iter(places).to_string())
        );
        let order = order.clone();
        let (mut rows, bytes) = fetch(&mut self.connection, &statement).await?;
        self.require_unmoved().await?;
        self.page_rows =
            (PAGE_BYTES / 2 * rows.len() / bytes.max(1)).clamp(1, PAGE_ROWS.min(2 * asked));

        entries.truncate(rows.len());
        let Some((rank, relation, place, writer)) = entries.pop() else { return Ok(None) };
        self.after = Some(position(&rank, relation, &place));
        rows.retain(|row| !is_all_null(row));
        let file = file_of(&self.leaves, relation);
        Ok(Some(Page { rows, end: ReplayMark { order, rank, relation, place, writer, file } }))
    }

    /// `VACUUM FULL` and its like give every row another place.
    async fn require_unmoved(&mut self) -> Result<()> {
        let files =
            self.leaves.iter().map(|leaf| format!("({}::oid, {}::oid)", leaf.oid, leaf.file));
        let Some(files) = files.reduce(|all, one| all + ", " + &one) else { return Ok(()) };
        let moved = format!(
            "SELECT to_json(EXISTS (SELECT FROM (VALUES {files}) known (oid, file) WHERE pg_relation_filenode(oid) <> file))"
        );
        if ask(&mut self.connection, &moved).await? {
            let mut error = Error::new(Reason::DatabaseError, "the table was rewritten");
            error.problem = error.problem.with_remedy("The rest of its events are listed again.");
            return Err(error);
        }
        Ok(())
    }
}

fn file_of(leaves: &[LeafFile], relation: u32) -> Option<u32> {
    leaves.iter().find(|leaf| leaf.oid == relation).map(|leaf| leaf.file)
}

fn position(rank: &str, relation: u32, place: &str) -> String {
    format!("({}, {relation}::oid, {}::tid)", escape_literal(rank), escape_literal(place))
}

/// What the outer join gives for a row that has gone. After the count of values, each NULL is a length of -1.
fn is_all_null(row: &Frame) -> bool {
    row.oversize().is_none() && row.body().iter().skip(2).all(|byte| *byte == 0xFF)
}

/// The one JSON value that a statement gives.
async fn ask<T: DeserializeOwned>(connection: &mut RawConnection, statement: &str) -> Result<T> {
    let answer = connection.row(statement).await;
    let [json] = settle(connection, answer).await?;
    serde_json::from_str(&json).map_err(Error::protocol)
}

/// The first rows of a statement, as many as make a page, and their size. The rest are read and dropped.
async fn fetch(connection: &mut RawConnection, statement: &str) -> Result<(Vec<Frame>, usize)> {
    connection.start(statement).await?;
    let read = async {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        loop {
            let frame = connection.answer().await?;
            match frame.tag() {
                b'Z' => return Ok::<_, Error>((rows, bytes)),
                b'D' if bytes < PAGE_BYTES => {
                    bytes += frame.oversize().unwrap_or(frame.body().len());
                    rows.push(frame);
                }
                _ => {}
            }
        }
    };
    let answer = within(CALL_TIMEOUT, read).await;
    settle(connection, answer).await
}

/// Readies the connection for the next statement, after one that gave way to a lock or ran out of time.
async fn settle<T>(connection: &mut RawConnection, answer: Result<T>) -> Result<T> {
    if answer.as_ref().is_err_and(|error| error.problem.reason == Reason::DatabaseBusy) {
        within(CALL_TIMEOUT, connection.finish()).await?;
    }
    answer
}
