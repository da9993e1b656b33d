//! The proof that a detached pipeline leaves: which rows of a table Kafka has. Its size is bounded.
//!
//! Rows are counted in buckets of neighbouring [marks](Mark). A small table has a bucket for each row, so any later
//! row is told from the delivered ones. In a large table that holds for a row outside every bucket, as nearly all new
//! ones are. Of a bucket that has changed, only that is known.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Mark, MarkColumns, MarkRanges};

/// So many go into each statement of a scan.
const MAX_BOUNDS: usize = 4095;
const BUCKET_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Sum {
    rows: u64,
    digest: u64,
}

impl Sum {
    fn of(Mark(mark): Mark) -> Self {
        Self { rows: 1, digest: mark as u64 }
    }

    fn add(&mut self, other: Self) {
        (self.rows, self.digest) = (self.rows + other.rows, self.digest.wrapping_add(other.digest));
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveredRows {
    pub columns: MarkColumns,
    /// The highest `position` in the table's journal, if it has one. That comes from a sequence, which a dump keeps.
    pub journal_position: Option<i64>,
    /// The marks of a bucket differ only in so many of their last bits.
    shift: u32,
    highest: Mark,
    buckets: Buckets,
}

/// By the bits that their marks share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Buckets(BTreeMap<u128, Sum>);

impl From<Buckets> for String {
    fn from(Buckets(buckets): Buckets) -> Self {
        let digits = |(key, Sum { rows, digest })| format!("{key:032x}{rows:016x}{digest:016x}");
        buckets.into_iter().map(digits).collect()
    }
}

impl TryFrom<String> for Buckets {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        let bucket = |bytes: &[u8]| {
            let (key, rest) = bytes.split_first_chunk()?;
            let (rows, digest) = rest.split_first_chunk()?;
            let digest = u64::from_be_bytes(digest.try_into().ok()?);
            Some((u128::from_be_bytes(*key), Sum { rows: u64::from_be_bytes(*rows), digest }))
        };
        let buckets = hex::decode(digits).ok();
        let buckets = buckets.and_then(|bytes| bytes.chunks(BUCKET_BYTES).map(bucket).collect());
        buckets.map(Self).ok_or("the buckets of a proof are malformed")
    }
}

impl DeliveredRows {
    pub fn is_empty(&self) -> bool {
        self.buckets.0.is_empty()
    }

    /// Of no rows.
    pub fn new(columns: MarkColumns) -> Self {
        Self { columns, ..Self::default() }
    }

    /// Widens the buckets until there are no more than `most`, which is at least 1.
    pub fn add(&mut self, mark: Mark, most: usize) {
        self.highest = self.highest.max(mark);
        let key = self.key(mark);
        self.buckets.0.entry(key).or_default().add(Sum::of(mark));
        while self.buckets.0.len() > most.max(1) {
            self.shift += 1;
            for (key, sum) in std::mem::take(&mut self.buckets.0) {
                self.buckets.0.entry(key >> 1).or_default().add(sum);
            }
        }
    }

    fn key(&self, Mark(mark): Mark) -> u128 {
        mark.unbounded_shr(self.shift)
    }

    /// The first mark of a bucket, and the first after it.
    fn bounds(&self, key: u128) -> [Mark; 2] {
        let start = key.unbounded_shl(self.shift);
        let last = start | !u128::MAX.unbounded_shl(self.shift);
        [Mark(start), Mark(last.min(self.highest.0).saturating_add(1))]
    }
}

/// The rows of a table as they are now, beside its proof.
pub struct Comparison {
    proof: DeliveredRows,
    /// The key of each bucket, what it held, and what it holds.
    buckets: Vec<(u128, Sum, Sum)>,
    /// How many rows lie before each bucket and in none, and at last how many lie after all.
    between: Vec<u64>,
}

/// The rows that a proof does not show to be delivered.
#[derive(Debug, PartialEq, Eq)]
pub struct Unproven {
    pub ranges: MarkRanges,
    pub rows: u64,
    /// None of them was delivered.
    pub are_all_new: bool,
}

impl Comparison {
    pub fn new(mut proof: DeliveredRows) -> Self {
        let buckets = std::mem::take(&mut proof.buckets.0).into_iter();
        let buckets = Vec::from_iter(buckets.map(|(key, then)| (key, then, Sum::default())));
        Self { proof, between: vec![0; buckets.len() + 1], buckets }
    }

    pub fn add(&mut self, mark: Mark) {
        let found = match mark > self.proof.highest {
            true => Err(self.buckets.len()),
            false => self.buckets.binary_search_by_key(&self.proof.key(mark), |(key, ..)| *key),
        };
        match found {
            Ok(index) => self.buckets[index].2.add(Sum::of(mark)),
            Err(index) => self.between[index] += 1,
        }
    }

    /// A bucket with fewer rows than it had may hide a new one. It passes if something else will `account_for_inserts`.
    pub fn unproven(&self, accounts_for_inserts: bool) -> Unproven {
        let ranges = MarkRanges { columns: self.proof.columns.clone(), bounds: Vec::new() };
        let mut unproven = Unproven { ranges, rows: 0, are_all_new: true };
        let may_shrink = accounts_for_inserts || self.proof.shift == 0;
        let mut from = Mark(0);
        for ((key, then, now), before) in self.buckets.iter().zip(&self.between) {
            let [start, end] = self.proof.bounds(*key);
            unproven.note(from, *before, true);
            let is_delivered = now == then || now.rows == 0 || (now.rows < then.rows && may_shrink);
            unproven.note(start, now.rows, !is_delivered);
            unproven.are_all_new &= is_delivered;
            from = end;
        }
        unproven.note(from, self.between.last().copied().unwrap_or(0), true);
        if unproven.ranges.bounds.len() > MAX_BOUNDS {
            unproven.ranges.bounds.truncate(MAX_BOUNDS);
            unproven.are_all_new = false;
        }
        unproven
    }
}

impl Unproven {
    /// Takes the next `rows` in order of mark, which begin at `from` or later.
    fn note(&mut self, from: Mark, rows: u64, are_unproven: bool) {
        let bounds = &mut self.ranges.bounds;
        if rows > 0 && are_unproven != (bounds.len() % 2 == 1) {
            bounds.push(from);
        }
        self.rows += if are_unproven { rows } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mark of the row `id`, whose rising column holds `rising`.
    fn mark(rising: u64, id: u64) -> Mark {
        let hash = (id + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let hash = (hash ^ hash >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 4;
        Mark(u128::from(rising) << Mark::HASH_BITS | u128::from(hash))
    }

    fn numbered(ids: impl IntoIterator<Item = u64>) -> Vec<Mark> {
        ids.into_iter().map(|id| mark(id, id)).collect()
    }

    /// Gives the rows of `now` that would be sent, and whether all are said to be new.
    fn compare(then: &[Mark], most: usize, now: &[Mark], is_accounted: bool) -> (Vec<Mark>, bool) {
        let mut proof = DeliveredRows::default();
        then.iter().for_each(|mark| proof.add(*mark, most));
        let stored = serde_json::to_string(&proof).unwrap();
        assert!(stored.len() < 200 + 2 * BUCKET_BYTES * most);
        let mut comparison = Comparison::new(serde_json::from_str(&stored).unwrap());
        now.iter().rev().for_each(|mark| comparison.add(*mark));
        let Unproven { ranges, are_all_new, .. } = comparison.unproven(is_accounted);
        (now.iter().copied().filter(|mark| ranges.contains(*mark)).collect(), are_all_new)
    }

    #[test]
    fn rows_that_were_appended_are_found_exactly_in_a_table_of_any_size() {
        let (then, now) = (numbered(0..5000), numbered(0..5100));
        for most in [1, 16, 10_000] {
            assert_eq!(compare(&then, most, &then, false), (vec![], true));
            assert_eq!(compare(&then, most, &now, false), (numbered(5000..5100), true));
        }
        assert_eq!(compare(&[], 16, &now, false), (now, true));
    }

    #[test]
    fn a_small_table_needs_no_rising_column_and_may_lose_any_rows() {
        let rows = |ids: std::ops::Range<u64>| Vec::from_iter(ids.map(|id| mark(0, id)));
        assert_eq!(compare(&rows(0..500), 500, &rows(200..900), false), (rows(500..900), true));
    }

    #[test]
    fn a_row_that_takes_the_place_of_a_delivered_one_is_never_passed() {
        let (then, late) = (numbered(0..5000), mark(700, 9999));
        for removed in [0, 1, 20] {
            let now = [&then[..700], &[late], &then[700 + removed..]].concat();
            let (sent, are_all_new) = compare(&then, 64, &now, false);
            assert!(sent.contains(&late) && sent.len() < 200 && !are_all_new, "{removed}");
        }
    }

    #[test]
    fn removed_rows_leave_one_bucket_in_doubt_unless_the_inserts_are_accounted_for() {
        let (then, now) = (numbered(0..5000), numbered(1000..5010));
        assert_eq!(compare(&then, 64, &now, true), (numbered(5000..5010), true));
        assert_eq!(
            compare(&then, 64, &now, false),
            (numbered((1000..1024).chain(5000..5010)), false)
        );
    }

    #[test]
    fn too_many_ranges_become_one_that_has_every_new_row() {
        let (then, now) = (numbered((0..10_000).step_by(2)), numbered(0..10_000));
        let (sent, are_all_new) = compare(&then, 10_000, &now, false);
        let is_sent = |mark: &Mark| sent.binary_search(mark).is_ok();
        assert!(!are_all_new && now.iter().skip(1).step_by(2).all(is_sent));
    }
}
