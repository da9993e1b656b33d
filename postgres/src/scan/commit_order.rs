//! Looks up transactions in the journal, which has no index. Its entries lie roughly in the order of their
//! transactions, so it is enough to know the lowest and highest of each stretch.

use std::ops::{Range, RangeInclusive};

use outbox_model::RecoveryScope;
use outbox_wire::Result;
use postgres_protocol::escape::escape_literal;

use super::{
    Ask, Statements,
    statements::{ByPlace, Cells, in_blocks, number},
};
use crate::xid::widen;

const STRETCH_BLOCKS: u32 = 64;
const STRETCHES_PER_STEP: usize = 32;

/// What a row and its entry in the journal have in common. A restore from a dump uses transaction ids again, and
/// what the dump brought has an `xmin` below such an id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Transaction {
    id: u64,
    is_restored: bool,
}

impl Transaction {
    fn new(id: u64, xmin: u64) -> Self {
        Self { id, is_restored: xmin < id }
    }

    pub fn of_row(tx: u64, xmin: u64, scope: &RecoveryScope) -> Self {
        // A row that is read though its `tx` is covered, or lies in the future, was given that value.
        let is_given =
            scope.since.as_ref().is_some_and(|since| since.sees(tx) || tx >= scope.until.xmax);
        Self::new(if is_given { xmin } else { tx }, xmin)
    }
}

pub(super) struct CommitOrder {
    journal: String,
    file: u32,
    /// Earlier entries may be trimmed at any time, which would change the order.
    lowest: u64,
    unsurveyed: Range<u32>,
    stretches: Vec<(Range<u32>, RangeInclusive<u64>)>,
}

impl CommitOrder {
    pub async fn open(
        connection: &mut impl Ask,
        journal: &str,
        scope: &RecoveryScope,
    ) -> Result<Self> {
        let size = format!(
            "json_build_array(pg_relation_filenode({0})::bigint, pg_relation_size({0}) / current_setting('block_size')::int)",
            escape_literal(journal)
        );
        let (file, blocks) = connection.ask("", &size).await?;
        let lowest = scope.since.as_ref().map_or(0, |since| since.xmin);
        Ok(Self {
            journal: journal.into(),
            file,
            lowest,
            unsurveyed: 0..blocks,
            stretches: Vec::new(),
        })
    }

    fn select(&self, values: &str, blocks: &Range<u32>, ids: &RangeInclusive<u64>) -> ByPlace {
        let query = format!(
            "SELECT {values} FROM {} entry WHERE {} AND tx BETWEEN '{}' AND '{}' AND kind IN ('commit', 'overtaken')",
            self.journal,
            in_blocks("entry", blocks),
            ids.start(),
            ids.end(),
        );
        ByPlace { query, relation: escape_literal(&self.journal), file: self.file }
    }

    /// Takes one step through the journal, and gives false if none was left.
    pub async fn survey(&mut self, statements: &mut Statements<'_>) -> Result<bool> {
        let starts =
            self.unsurveyed.clone().step_by(STRETCH_BLOCKS as usize).take(STRETCHES_PER_STEP);
        let stretches =
            Vec::from_iter(starts.map(|start| start..start.saturating_add(STRETCH_BLOCKS)));
        let Some(last) = stretches.last() else { return Ok(false) };
        let ids = self.lowest..=i64::MAX.unsigned_abs();
        let bounds = |blocks| {
            let all = self.select("tx::text::bigint AS id", blocks, &ids);
            ByPlace {
                query: format!("SELECT min(id), max(id) FROM ({} OFFSET 0) entries", all.query),
                ..all
            }
        };
        let (mut found, mut cells) = (Vec::new(), Cells::default());
        let keep = |index: usize, row| {
            if let ([low @ Some(_), high], Some(blocks)) = (cells.last(&row)?, stretches.get(index))
            {
                found.push((blocks.clone(), number(low)?..=number(high)?));
            }
            Ok(())
        };
        statements.by_place(&Vec::from_iter(stretches.iter().map(bounds)), keep).await?;
        self.stretches.append(&mut found);
        self.unsurveyed.start = last.end;
        Ok(true)
    }

    /// The place in commit order of each of `wanted`, which is sorted. It is 0 where the journal has none.
    pub async fn positions(
        &self,
        statements: &mut Statements<'_>,
        wanted: &[Transaction],
    ) -> Result<Vec<u64>> {
        let (mut positions, mut cells) = (vec![0; wanted.len()], Cells::default());
        for (blocks, ids) in &self.stretches {
            let from = wanted.partition_point(|it| it.id < *ids.start());
            let here = &wanted[from..wanted.partition_point(|it| it.id <= *ids.end()).max(from)];
            let Some((first, last)) = here.first().zip(here.last()) else { continue };
            let query = self.select("tx, entry.xmin, position", blocks, &(first.id..=last.id));
            let mut entries: Vec<(u64, u32, u64)> = Vec::new();
            let keep = |_, row| {
                let [tx, xmin, position] = cells.last(&row)?;
                entries.push((number(tx)?, number(xmin)?, number(position)?));
                Ok(())
            };
            let next_xid = statements.by_place(&[query], keep).await?;
            for (tx, xmin, position) in entries {
                if let Ok(index) = here.binary_search(&Transaction::new(tx, widen(xmin, next_xid)))
                {
                    positions[from + index] = position.max(positions[from + index]);
                }
            }
        }
        Ok(positions)
    }
}
