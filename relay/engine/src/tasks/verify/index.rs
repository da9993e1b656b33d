//! The events of one pass and what was seen of each, in 16 bytes an event. No I/O.

use super::digest::{ANY_TOPIC, Digest, TOPIC_BITS};

/// With more rows of one id, each record would take long to place.
pub const MAX_NAMESAKES: usize = 64;

/// It is a row's. Any other entry is that of a record which no row of the range explains.
const ROW: u8 = 1;
const EQUAL: u8 = 1 << 1;
const REPEATED: u8 = 1 << 2;
const DIFFERENT: u8 = 1 << 3;
/// A record that differs proves nothing against it.
const DOUBTFUL: u8 = 1 << 4;
/// The second reading has met an equal record.
const MET_AGAIN: u8 = 1 << 5;
/// It needs no finding, or has one.
const SETTLED: u8 = 1 << 6;

/// What the second reading says of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    First,
    Repeat,
    Altered,
    /// It differs from its row, and there may be a good cause.
    Doubtful,
    NoRow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub matched: u64,
    /// The others count what has no finding yet.
    pub absent: u64,
    pub different: u64,
    pub orphans: u64,
    pub repeated: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    digest: Digest,
    flags: u8,
}

impl Entry {
    fn unpack([id, rest]: [u64; 2]) -> Self {
        let topic = (rest >> 8) as u32 & ((1 << TOPIC_BITS) - 1);
        Self { digest: Digest { id, topic, content: (rest >> 32) as u32 }, flags: rest as u8 }
    }

    fn pack(Digest { id, topic, content }: Digest, flags: u8) -> [u64; 2] {
        [id, u64::from(content) << 32 | u64::from(topic) << 8 | u64::from(flags)]
    }

    fn has(self, flags: u8) -> bool {
        self.flags & flags == flags
    }

    fn is_absent(self) -> bool {
        self.flags & (ROW | EQUAL | DIFFERENT | SETTLED) == ROW
    }

    fn is_matched(self) -> bool {
        self.has(EQUAL) && (!self.has(DIFFERENT) || self.has(DOUBTFUL))
    }
}

/// A hash table that never grows.
pub struct Index {
    slots: Vec<[u64; 2]>,
    capacity: usize,
    len: usize,
    /// How many entries it had no room for. With any, it is of no use.
    refused: usize,
}

impl Index {
    pub fn new(capacity: usize) -> Self {
        Self { slots: vec![[0; 2]; capacity + capacity / 5 + 1], capacity, len: 0, refused: 0 }
    }

    /// Into how many parts its ids must be divided, if they did not fit.
    pub fn parts_needed(&self) -> Option<u32> {
        let wanted = self.len + self.refused;
        (self.refused > 0).then(|| (wanted + wanted / 32).div_ceil(self.capacity) as u32)
    }

    /// The slots from where `id` belongs, up to the first free one.
    fn run(&self, id: u64) -> impl Iterator<Item = usize> {
        let home = id as u32 as usize % self.slots.len();
        (home..self.slots.len()).chain(0..home)
    }

    fn namesakes(&self, id: u64) -> impl Iterator<Item = (usize, Entry)> {
        let taken = self.run(id).take_while(|slot| self.slots[*slot][0] != 0);
        taken
            .filter(move |slot| self.slots[*slot][0] == id)
            .map(|slot| (slot, Entry::unpack(self.slots[slot])))
    }

    fn insert(&mut self, digest: Digest, flags: u8) {
        let free = self.run(digest.id).find(|slot| self.slots[*slot][0] == 0);
        match free.filter(|_| self.len < self.capacity) {
            Some(slot) => (self.slots[slot], self.len) = (Entry::pack(digest, flags), self.len + 1),
            None => self.refused += 1,
        }
    }

    fn set(&mut self, slot: usize, flags: u8) {
        self.slots[slot][1] |= u64::from(flags);
    }

    /// A row that is read twice, as an update can make it, counts once. Gives false if too many have its id.
    pub fn add_row(&mut self, digest: Digest, is_doubtful: bool) -> bool {
        let (mut namesakes, mut is_known) = (0, false);
        for (_, entry) in self.namesakes(digest.id) {
            (namesakes, is_known) = (namesakes + 1, is_known || entry.digest == digest);
        }
        if !is_known && namesakes < MAX_NAMESAKES {
            self.insert(digest, if is_doubtful { ROW | DOUBTFUL } else { ROW });
        }
        is_known || namesakes < MAX_NAMESAKES
    }

    /// The entry that a record is about. The error says whether any has its id, as one of a row for another topic.
    fn place(&self, record: Digest) -> Result<(usize, Entry), bool> {
        let mut found = Err(false);
        for (slot, entry) in self.namesakes(record.id) {
            if entry.digest == record || !entry.has(ROW) {
                return Ok((slot, entry));
            }
            let is_its_topic = [record.topic, ANY_TOPIC].contains(&entry.digest.topic);
            found = found.or(if is_its_topic { Ok((slot, entry)) } else { Err(true) });
        }
        found
    }

    /// All rows come first. A record that `wants_row` is remembered if it has none.
    pub fn add_record(&mut self, digest: Digest, wants_row: bool, may_be_anothers: bool) {
        match self.place(digest) {
            Err(false) if wants_row => self.insert(digest, 0),
            Ok((slot, entry)) if entry.has(ROW) => self.set(
                slot,
                match entry.digest == digest {
                    true if entry.has(EQUAL) => REPEATED,
                    true => EQUAL,
                    false if may_be_anothers => DIFFERENT | DOUBTFUL,
                    false => DIFFERENT,
                },
            ),
            _ => {}
        }
    }

    /// Notes that a row outside the range has this id.
    pub fn explain(&mut self, id: u64) {
        let orphan = self.namesakes(id).find(|(_, entry)| !entry.has(ROW));
        orphan.into_iter().for_each(|(slot, _)| self.set(slot, SETTLED));
    }

    /// For the second reading of the records. An event is `Altered`, `Doubtful` or `NoRow` only once.
    pub fn revisit_record(&mut self, digest: Digest, wants_row: bool) -> Option<Sighting> {
        let (slot, entry) = self.place(digest).ok()?;
        let (sighting, flag) = match entry.has(ROW) {
            true if entry.digest == digest && entry.has(EQUAL | MET_AGAIN) => (Sighting::Repeat, 0),
            true if entry.digest == digest => {
                self.set(slot, MET_AGAIN);
                return entry.is_matched().then_some(Sighting::First);
            }
            _ if entry.has(SETTLED) || entry.is_matched() => return None,
            true if entry.has(DIFFERENT | DOUBTFUL) => (Sighting::Doubtful, SETTLED),
            true if entry.has(DIFFERENT) => (Sighting::Altered, SETTLED),
            false if wants_row => (Sighting::NoRow, SETTLED),
            _ => return None,
        };
        self.set(slot, flag);
        Some(sighting)
    }

    /// For the second reading of the rows. Gives true, once, for a row that has no record.
    pub fn revisit_row(&mut self, digest: Digest) -> bool {
        let absent =
            self.namesakes(digest.id).find(|(_, it)| it.digest == digest && it.is_absent());
        absent.map(|(slot, _)| self.set(slot, SETTLED)).is_some()
    }

    /// How many rows with this id have no record.
    pub fn absent_with(&self, id: u64) -> u64 {
        self.namesakes(id).filter(|(_, entry)| entry.is_absent()).count() as u64
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for slot in &self.slots {
            if slot[0] == 0 {
                continue;
            }
            let entry = Entry::unpack(*slot);
            counts.repeated += u64::from(entry.has(REPEATED));
            match () {
                () if entry.is_matched() => counts.matched += 1,
                () if entry.has(SETTLED) => {}
                () if entry.has(DIFFERENT) => counts.different += 1,
                () if entry.has(ROW) => counts.absent += 1,
                () => counts.orphans += 1,
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::{Sighting::*, *};

    fn event(id: u64, content: u32) -> Digest {
        Digest { id, topic: 1, content }
    }

    #[test]
    fn each_event_ends_in_one_class_whatever_the_order_of_its_records() {
        let mut index = Index::new(10);
        // Row 1 is read twice, two rows have the id 6, and row 5 may have had another mapping.
        for (id, content) in
            [(1, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0), (6, 1), (7, 0)]
        {
            assert!(index.add_row(event(id, content), id == 5));
        }
        let elsewhere = Digest { topic: 2, ..event(7, 0) };
        let records = [
            (1, 0),
            (2, 0),
            (2, 0),
            (3, 0),
            (3, 9),
            (3, 9),
            (5, 9),
            (6, 1),
            (8, 0),
            (8, 0),
            (9, 0),
        ];
        let records = Vec::from_iter(
            records.map(|(id, content)| event(id, content)).into_iter().chain([elsewhere]),
        );
        records.iter().for_each(|record| index.add_record(*record, true, false));
        index.explain(9);
        assert_eq!(
            index.counts(),
            Counts { matched: 3, absent: 3, different: 2, orphans: 1, repeated: 1 }
        );

        let seen = records
            .iter()
            .filter_map(|record| Some((record.id, index.revisit_record(*record, true)?)));
        assert_eq!(
            Vec::from_iter(seen),
            [
                (1, First),
                (2, First),
                (2, Repeat),
                (3, Altered),
                (5, Doubtful),
                (6, First),
                (8, NoRow)
            ]
        );
        let absent = [(1, 0), (4, 0), (4, 0), (6, 0), (6, 1), (7, 0)]
            .map(|(id, it)| index.revisit_row(event(id, it)));
        assert_eq!(absent, [false, true, false, true, false, true]);
        assert_eq!(index.counts(), Counts { matched: 3, repeated: 1, ..Counts::default() });
    }

    #[test]
    fn what_does_not_fit_is_counted_and_namesakes_are_bounded() {
        let mut index = Index::new(100);
        assert_eq!(
            (0..99).filter(|content| index.add_row(event(7, *content), false)).count(),
            MAX_NAMESAKES
        );
        assert_eq!(index.parts_needed(), None);
        (100..400).for_each(|id| index.add_record(event(id, 0), true, false));
        assert_eq!(index.parts_needed(), Some(4));
    }
}
