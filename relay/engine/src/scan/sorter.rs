//! Sorts listed rows in bounded memory.
//!
//! It keeps the earliest rows that fit. Of the others it remembers, for each stretch, only how many there are and
//! which comes first. An outbox is stored roughly in order, so each stretch is listed again about once. A table in
//! no order at all is listed again each time that the memory has been emptied.

use std::collections::{BTreeMap, VecDeque};

use outbox_model::{ListedRow, OrderValue, Place, Rank, Stretch};

/// How many stretches are offered for one listing.
const MAX_DUE: usize = 256;

/// The rows of a stretch that are not in memory. They follow all of its rows that are.
struct Deferred {
    first: ListedRow,
    rows: u64,
}

pub(super) struct Sorter {
    /// Rows up to here were given by an earlier scan.
    after: Option<(Rank, Place)>,
    budget: usize,
    /// The first `ready` are sorted, and precede all other rows.
    rows: VecDeque<ListedRow>,
    ready: usize,
    /// By leaf and first block, with the block where each ends.
    stretches: BTreeMap<(u32, u32), (u32, Option<Deferred>)>,
    /// How many deferred rows were not found again.
    missed: u64,
}

fn key(row: &ListedRow) -> (&Rank, Place) {
    (&row.rank, row.place)
}

fn memory(row: &ListedRow) -> usize {
    let text = if let OrderValue::Text(text) = &row.rank.value { text.len() + 16 } else { 0 };
    size_of::<ListedRow>() + text
}

impl Sorter {
    pub fn new(after: Option<(Rank, Place)>, budget: usize) -> Self {
        let (rows, stretches) = Default::default();
        Self { after, budget, rows, ready: 0, stretches, missed: 0 }
    }

    /// Takes the first listing of `stretches`, and gives how many of its rows are still to be given.
    pub fn add(
        &mut self,
        stretches: impl Iterator<Item = Stretch>,
        mut rows: Vec<ListedRow>,
    ) -> u64 {
        let unseen = |Stretch { leaf, blocks }| ((leaf, blocks.start), (blocks.end, None));
        self.stretches.extend(stretches.map(unseen));
        if let Some((rank, place)) = &self.after {
            rows.retain(|row| key(row) > (rank, *place));
        }
        self.keep_earliest(rows)
    }

    /// Takes a listing of stretches that were [`due`](Self::due).
    pub fn add_again(&mut self, stretches: &[Stretch], mut rows: Vec<ListedRow>) {
        rows.retain(|row| {
            let deferred = self.deferred_at(row.place).and_then(|it| it.as_ref());
            deferred.is_some_and(|deferred| key(row) >= key(&deferred.first))
        });
        let expected = stretches.iter().filter_map(|Stretch { leaf, blocks }| {
            Some(self.stretches.get_mut(&(*leaf, blocks.start))?.1.take()?.rows)
        });
        let (expected, found) = (expected.sum::<u64>(), self.keep_earliest(rows));
        self.missed += expected.saturating_sub(found);
    }

    fn deferred_at(&mut self, place: Place) -> Option<&mut Option<Deferred>> {
        let (_, (_, deferred)) =
            self.stretches.range_mut(..=(place.leaf, place.block)).next_back()?;
        Some(deferred)
    }

    /// No row is ready at this point.
    fn keep_earliest(&mut self, rows: Vec<ListedRow>) -> u64 {
        let added = rows.len() as u64;
        self.rows.reserve_exact(rows.len());
        self.rows.extend(rows);
        let bytes: usize = self.rows.iter().map(memory).sum();
        let kept = (self.rows.len() * self.budget / bytes.max(1)).max(1);
        if kept < self.rows.len() {
            self.rows.make_contiguous().select_nth_unstable(kept);
        }
        while self.rows.len() > kept
            && let Some(row) = self.rows.pop_back()
        {
            match self.deferred_at(row.place) {
                Some(Some(deferred)) => {
                    deferred.rows += 1;
                    if row < deferred.first {
                        deferred.first = row;
                    }
                }
                Some(none) => *none = Some(Deferred { first: row, rows: 1 }),
                None => {}
            }
        }
        added
    }

    /// The stretches to list again, the most urgent first. `None` if any row is ready, or none is left.
    pub fn due(&mut self) -> Option<Vec<Stretch>> {
        if self.ready > 0 {
            return None;
        }
        let mut waiting = Vec::from_iter(self.stretches.iter().filter_map(
            |(&(leaf, start), (end, deferred))| {
                Some((&deferred.as_ref()?.first, Stretch { leaf, blocks: start..*end }))
            },
        ));
        waiting.sort_unstable_by_key(|(first, _)| *first);
        let unsorted = self.rows.make_contiguous();
        let is_safe = |row: &&ListedRow| waiting.first().is_none_or(|(first, _)| *row < *first);
        let safe = unsorted.iter().filter(is_safe).count();
        if (1..unsorted.len()).contains(&safe) {
            unsorted.select_nth_unstable(safe);
        }
        unsorted[..safe].sort_unstable();
        self.ready = safe;
        (self.ready == 0 && !waiting.is_empty())
            .then(|| waiting.into_iter().take(MAX_DUE).map(|(_, it)| it).collect())
    }

    /// The next rows in order, as far as they are ready.
    pub fn next(&mut self, most: usize) -> &[ListedRow] {
        &self.rows.make_contiguous()[..self.ready.min(most)]
    }

    pub fn take(&mut self, count: usize) -> impl Iterator<Item = ListedRow> {
        self.ready -= count;
        self.rows.drain(..count)
    }

    /// How many rows have been found to be gone since the last call.
    pub fn take_missed(&mut self) -> u64 {
        std::mem::take(&mut self.missed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRETCH_ROWS: u32 = 50;

    /// Sorts a table whose rows have these values, in memory for 200. Gives them and the number of rows listed.
    fn sort(values: &[i64]) -> (Vec<i64>, usize) {
        let stretches = (0..values.len() as u32 / STRETCH_ROWS).map(|number| Stretch {
            leaf: 1,
            blocks: number * STRETCH_ROWS..(number + 1) * STRETCH_ROWS,
        });
        let mut listed = 0;
        let mut list = |stretch: &Stretch| {
            listed += stretch.blocks.len();
            Vec::from_iter(stretch.blocks.clone().map(|block| ListedRow {
                rank: Rank {
                    value: OrderValue::Integer(values[block as usize]),
                    ..Rank::default()
                },
                place: Place { leaf: 1, block, item: 1 },
                writer: 0,
            }))
        };
        let (mut sorter, mut sorted) =
            (Sorter::new(None, 200 * size_of::<ListedRow>()), Vec::new());
        for stretch in stretches {
            sorter.add([stretch.clone()].into_iter(), list(&stretch));
        }
        loop {
            while let Some(due) = sorter.due() {
                sorter.add_again(&due[..1], list(&due[0]));
                assert!(sorter.rows.len() <= 200);
            }
            let count = sorter.next(30).len();
            if count == 0 {
                assert_eq!(sorter.take_missed(), 0);
                return (sorted, listed);
            }
            sorted.extend(sorter.take(count).map(|row| values[row.place.block as usize]));
        }
    }

    #[test]
    fn a_table_that_is_stored_in_runs_is_listed_twice_and_any_other_still_comes_in_order() {
        let in_order = Vec::from_iter(0..5000);
        let refilled = Vec::from_iter((2500..5000).chain(0..2500));
        let reversed = Vec::from_iter((0..5000).rev());
        for values in [&in_order, &refilled, &reversed] {
            let (sorted, listed) = sort(values);
            assert!(sorted == in_order && listed <= 10_000, "{listed} were listed");
        }
        assert!(sort(&Vec::from_iter((0..5000).map(|n| n * 1237 % 5000))).0 == in_order);
    }
}
