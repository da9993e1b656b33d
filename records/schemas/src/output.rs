//! The buffer of a value that is being encoded. It is kept from one event to the next.

use std::ops::Range;

use crate::Misfit;

/// Defaults can make a value far larger than its JSON.
const MAX_BYTES: usize = 16 << 20;
/// After a larger value, the memory is given back.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Output {
    pub(crate) bytes: Vec<u8>,
    /// A stack, with the members or keys of each object that is open.
    pub(crate) spans: Vec<Span>,
}

/// Where the bytes of one member or key are.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    /// Of the field, from 1. With 0, the member has not come yet.
    pub number: u32,
    start: u32,
    end: u32,
}

impl Span {
    pub fn new(number: u32, Range { start, end }: Range<usize>) -> Self {
        Self { number, start: start as u32, end: end as u32 }
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl Output {
    pub fn value(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn clear(&mut self) {
        if self.bytes.capacity() > KEPT_BYTES {
            *self = Self::default();
        }
        self.bytes.clear();
        self.spans.clear();
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn require_room(&self) -> Result<(), Misfit> {
        match self.len() <= MAX_BYTES {
            true => Ok(()),
            false => Err(Misfit::fatal(format!("takes the value past {} MiB", MAX_BYTES >> 20))),
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub(crate) fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }

    pub(crate) fn zigzag(&mut self, value: i64) {
        self.varint((value << 1 ^ value >> 63) as u64);
    }

    /// Puts a length or count, which is known only now, before the bytes from `start` on.
    pub(crate) fn prefix(&mut self, start: usize, write: impl FnOnce(&mut Self)) {
        let end = self.len();
        write(self);
        let added = self.len() - end;
        self.bytes[start..].rotate_right(added);
    }

    /// Takes the spans from `base` on, which cover the bytes from `start` on, and puts those bytes in their order.
    pub(crate) fn arrange(&mut self, base: usize, start: usize) {
        let (spans, end) = (&self.spans[base..], self.bytes.len());
        if !spans.is_sorted_by_key(|span| span.start) {
            spans.iter().for_each(|span| self.bytes.extend_from_within(span.range()));
            self.bytes.drain(start..end);
        }
        self.spans.truncate(base);
    }

    /// Takes the spans from `base` on, which are the keys of a map.
    pub(crate) fn require_distinct(&mut self, base: usize) -> Result<(), Misfit> {
        let (keys, key) = (&mut self.spans[base..], |span: &Span| &self.bytes[span.range()]);
        keys.sort_unstable_by_key(key);
        let has_repeat = keys.windows(2).any(|pair| key(&pair[0]) == key(&pair[1]));
        self.spans.truncate(base);
        if has_repeat { Err(Misfit::fatal("has a key twice")) } else { Ok(()) }
    }
}
