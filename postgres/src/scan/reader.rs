//! Finds, lists and fetches the rows of one scan.

use std::collections::BTreeSet;

use jiff::Timestamp;
use outbox_model::{
    Layout, ListedRow, Listing, OrderValue, Place, Rank, Stretch, verify::RowStamp,
};
use outbox_wire::{Error, Frame, Result};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use super::{
    Ask, Leaf, NO_TEMPORARY_FILES, ScanQuery, Statements,
    commit_order::{CommitOrder, Transaction},
    places,
    query::Narrowing,
    statements::{Cells, in_blocks, number, rewritten},
};
use crate::xid::widen;

const STRETCH_BLOCKS: u32 = 128;
const STRETCHES_PER_ROUND_TRIP: usize = 4;
/// One step through an index. Where more rows than this share a value, all of the leaf is read.
const INDEX_STEP_ROWS: u64 = 65_536;
/// An index is of no more use once it has led to one in this many of a leaf's stretches.
const INDEX_SHARE: usize = 16;
const BY_INDEX: &str = "SET LOCAL enable_indexscan = on; SET LOCAL enable_seqscan = off;
    SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;";
/// The relay gives up a snapshot after a pause of ten minutes. The server does so for one that is frozen.
const KEEP_SNAPSHOT: &str = "SET LOCAL idle_in_transaction_session_timeout = '11min'";
/// A float has all of its digits, and is much cheaper than `extract`.
const COMMIT_MICROS: &str =
    "(greatest(date_part('epoch', pg_xact_commit_timestamp(outbox.xmin)), 0) * 1e6)::bigint";

pub struct Reader {
    query: ScanQuery,
    /// What is listed of each row.
    listed_values: String,
    leaves: Vec<Leaf>,
    commit_order: Option<CommitOrder>,
    /// How many leaves have been searched.
    searched: usize,
    /// In the next leaf: the key that its index has been read up to, and the stretches that it led to.
    index_walk: (Option<String>, BTreeSet<u32>),
}

impl Reader {
    pub async fn open(statements: &mut Statements<'_>, query: ScanQuery) -> Result<(Self, Layout)> {
        // Each statement is short, but its answer may be long on its way. A recovery waits for Kafka without end.
        let settings = format!(
            "SET statement_timeout = 0; SET constraint_exclusion = {};
             SELECT set_config('idle_session_timeout', '{}', false), current_setting('track_commit_timestamp')",
            if query.time.is_some() { "on" } else { "partition" },
            if query.recovery.is_some() { "0" } else { "1h" },
        );
        let [_, tracks_commit_time] = statements.connection.row(&settings).await?;
        if statements.holds_snapshot {
            statements.connection.run(KEEP_SNAPSHOT).await?;
        }
        let by_commit_time = tracks_commit_time == "on" && query.recovery.is_some();
        let scope = query.recovery.as_ref();
        let until = scope.map(|scope| &scope.until).filter(|_| !statements.holds_snapshot);
        let indexed = query.narrowing.as_ref().map_or("", |it| &it.name);
        let leaves = Leaf::all(statements, &query.table, indexed, until).await?;
        if leaves.iter().any(|leaf| leaf.is_rewritten) {
            return Err(rewritten());
        }
        let commit_order = match scope.filter(|scope| scope.is_journaled) {
            Some(scope) => Some(CommitOrder::open(statements, &query.journal, scope).await?),
            None => None,
        };
        let order = [
            commit_order.as_ref().map(|_| "journal".into()),
            by_commit_time.then(|| "commit time".into()),
            query.order.as_ref().map(|column| format!("{} {}", column.name, column.type_name)),
        ];
        let layout = Layout {
            order: Vec::from_iter(order.into_iter().flatten()).join(", "),
            files: leaves.iter().map(|leaf| (leaf.oid, leaf.file)).collect(),
        };
        let listed_values = format!(
            "outbox.ctid, outbox.xmin, {}, {}, {}, {}",
            if query.has_tx && scope.is_some() { "coalesce(outbox.tx, '0')" } else { "0" },
            if by_commit_time { COMMIT_MICROS } else { "0" },
            query.order_value()?,
            query.time.as_deref().unwrap_or("NULL"),
        );
        let index_walk = Default::default();
        Ok((Self { query, listed_values, leaves, commit_order, searched: 0, index_walk }, layout))
    }

    /// Takes one step of finding the stretches that may hold rows. `None` at the end.
    pub async fn locate(
        &mut self,
        statements: &mut Statements<'_>,
    ) -> Result<Option<Vec<Stretch>>> {
        if let Some(order) = &mut self.commit_order
            && order.survey(statements).await?
        {
            return Ok(Some(Vec::new()));
        }
        let Some(leaf) = self.leaves.get_mut(self.searched) else { return Ok(None) };
        let mut numbers = BTreeSet::from_iter(0..leaf.blocks.div_ceil(STRETCH_BLOCKS));
        if let Some(narrowing) = &self.query.narrowing
            && leaf.is_indexed
            && numbers.len() > 1
            && !self.query.takes_whole(leaf.oid)
        {
            let (from, found) = &mut self.index_walk;
            let source = leaf.source(statements, &self.query.table).await?;
            let step = IndexStep::take(statements, source, narrowing, from.as_deref()).await?;
            found.extend(step.stretches.into_iter().flatten());
            if step.rows < INDEX_STEP_ROWS {
                numbers = std::mem::take(found);
            } else if step.highest != *from && found.len() * INDEX_SHARE < numbers.len() {
                // The rows of that key are read again, since some may have been cut off.
                *from = step.highest;
                return Ok(Some(Vec::new()));
            }
        }
        (self.searched, self.index_walk) = (self.searched + 1, Default::default());
        let stretch = |number: u32| {
            let start = number.saturating_mul(STRETCH_BLOCKS);
            Stretch { leaf: leaf.oid, blocks: start..start.saturating_add(STRETCH_BLOCKS) }
        };
        Ok(Some(numbers.into_iter().map(stretch).collect()))
    }

    /// Lists the first of `stretches`, until there are `enough` rows.
    pub async fn list(
        &mut self,
        statements: &mut Statements<'_>,
        stretches: &[Stretch],
        enough: usize,
    ) -> Result<Listing> {
        let (mut listing, mut transactions) = (Listing::default(), Vec::new());
        for some in stretches.chunks(STRETCHES_PER_ROUND_TRIP) {
            let mut found = Found::default();
            let mut queries = Vec::new();
            for Stretch { leaf, blocks } in some {
                let Self { query, listed_values, leaves, .. } = self;
                let wanted = if query.takes_whole(*leaf) { "true" } else { &query.condition };
                let condition = format!("{} AND {wanted}", in_blocks("outbox", blocks));
                queries.push(
                    find(leaves, *leaf)?
                        .select(statements, &query.table, listed_values, &condition)
                        .await?,
                );
            }
            let is_integer = self.query.has_integer_order();
            let keep = |index: usize, row| {
                found.add(some.get(index).map_or(0, |it| it.leaf), &row, is_integer)
            };
            let next_xid = statements.by_place(&queries, keep).await?;
            for (row, tx) in found.rows {
                if let Some(scope) = &self.query.recovery {
                    let xmin = widen(row.writer, next_xid);
                    let is_late =
                        !scope.until.sees(xmin) || (tx <= xmin && scope.until.has_running(tx));
                    if is_late && !statements.holds_snapshot {
                        continue;
                    }
                    transactions.push(Transaction::of_row(tx, xmin, scope));
                }
                listing.rows.push(row);
            }
            let oldest = found.oldest.and_then(|time| time.parse::<Timestamp>().ok());
            listing.oldest = listing.oldest.into_iter().chain(oldest).min();
            listing.stretches += some.len();
            if listing.rows.len() >= enough {
                break;
            }
        }
        if let Some(order) = &self.commit_order {
            let mut wanted = transactions.clone();
            wanted.sort_unstable();
            wanted.dedup();
            let positions = order.positions(statements, &wanted).await?;
            for (row, transaction) in listing.rows.iter_mut().zip(transactions) {
                row.rank.commit =
                    wanted.binary_search(&transaction).map_or(0, |index| positions[index]);
            }
        }
        Ok(listing)
    }

    /// Gives `each` the row at each of `places`, which are sorted, with its `xmin`. Where there is none, it gives nothing.
    /// It may give some of their neighbours too.
    pub async fn fetch(
        &mut self,
        statements: &mut Statements<'_>,
        places: &[Place],
        mut each: impl FnMut(Place, u32, Frame),
    ) -> Result<()> {
        let values = format!("{}, outbox.ctid, outbox.xmin", self.query.columns);
        let (mut queries, mut leaves) = (Vec::new(), Vec::new());
        for places in places.chunk_by(|one, next| one.leaf == next.leaf) {
            let leaf = find(&mut self.leaves, places[0].leaf)?;
            for condition in places::conditions(places) {
                queries
                    .push(leaf.select(statements, &self.query.table, &values, &condition).await?);
                leaves.push(leaf.oid);
            }
        }
        let mut cells = Cells::default();
        let give = |index: usize, row: Frame| {
            let [tid, xmin] = cells.last(&row)?;
            let (place, writer) =
                (place(leaves.get(index).map_or(0, |it| *it), tid)?, number(xmin)?);
            each(place, writer, row);
            Ok(())
        };
        statements.by_place(&queries, give).await.map(drop)
    }

    /// Gives `each` the rows of one stretch as they are stored, with no listing before.
    pub async fn read(
        &mut self,
        statements: &mut Statements<'_>,
        Stretch { leaf, blocks }: &Stretch,
        mut each: impl FnMut(RowStamp, Frame),
    ) -> Result<()> {
        let ScanQuery { table, columns, condition, has_tx, time, .. } = &self.query;
        let values = format!(
            "{columns}, outbox.xmin, {}, {}",
            if *has_tx { "outbox.tx" } else { "NULL" },
            time.as_ref()
                .map_or("NULL".into(), |time| format!("floor(date_part('epoch', {time}) * 1000)")),
        );
        let condition = format!("{} AND {condition}", in_blocks("outbox", blocks));
        let query =
            find(&mut self.leaves, *leaf)?.select(statements, table, &values, &condition).await?;
        let mut cells = Cells::default();
        let give = |_, row: Frame| {
            let [xmin, tx, time] = cells.last(&row)?;
            let unix_millis =
                time.and_then(|time| time.parse::<f64>().ok()).map(|millis| millis as i64);
            let tx = tx.and_then(|tx| tx.parse().ok());
            each(RowStamp { xmin: number(xmin)?, tx, unix_millis }, row);
            Ok(())
        };
        statements.by_place(&[query], give).await.map(drop)
    }
}

fn find(leaves: &mut [Leaf], oid: u32) -> Result<&mut Leaf> {
    let index = leaves.binary_search_by_key(&oid, |leaf| leaf.oid);
    index
        .ok()
        .and_then(|index| leaves.get_mut(index))
        .ok_or_else(|| Error::protocol("an unknown leaf"))
}

fn place(leaf: u32, tid: Option<&str>) -> Result<Place> {
    let (block, item) = tid.and_then(|tid| tid.trim_matches(['(', ')']).split_once(',')).unzip();
    Ok(Place { leaf, block: number(block)?, item: number(item)? })
}

/// What one round trip has listed.
#[derive(Default)]
struct Found {
    /// Each with its `tx`.
    rows: Vec<(ListedRow, u64)>,
    oldest: Option<String>,
    cells: Cells,
}

impl Found {
    fn add(&mut self, leaf: u32, row: &Frame, has_integer_order: bool) -> Result<()> {
        let [tid, xmin, tx, committed_at, value, time] = self.cells.last(row)?;
        let value = match value {
            None => OrderValue::Null,
            Some(_) if has_integer_order => OrderValue::Integer(number(value)?),
            Some(text) => OrderValue::Text(text.into()),
        };
        let rank = Rank { commit: 0, committed_at: number(committed_at)?, value };
        self.rows.push((
            ListedRow { rank, place: place(leaf, tid)?, writer: number(xmin)? },
            number(tx)?,
        ));
        if self.oldest.as_deref().is_none_or(|oldest| time < Some(oldest)) {
            self.oldest = time.map(String::from);
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct IndexStep {
    rows: u64,
    highest: Option<String>,
    stretches: Option<Vec<u32>>,
}

impl IndexStep {
    async fn take(
        statements: &mut Statements<'_>,
        source: &str,
        Narrowing { key, highest, range, .. }: &Narrowing,
        from: Option<&str>,
    ) -> Result<Self> {
        let rest = from.map_or("true".into(), |from| format!("{key} >= {}", escape_literal(from)));
        let step = format!(
            "SELECT json_build_object('rows', coalesce(sum(rows), 0), 'highest', max(highest)::text, 'stretches', array_agg(stretch))
             FROM (SELECT (ctid::text::point)[0]::bigint / {STRETCH_BLOCKS} AS stretch, count(*) AS rows, {highest} AS highest
                FROM (SELECT {key} AS key, outbox.ctid FROM {source} AND {range} AND {rest}
                    ORDER BY {key} LIMIT {INDEX_STEP_ROWS}) step GROUP BY 1) stretches"
        );
        statements.ask(&format!("{NO_TEMPORARY_FILES} {BY_INDEX}"), &step).await
    }
}
