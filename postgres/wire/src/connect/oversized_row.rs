//! Reads a row that is too large to hold, and keeps only its short values. They name and find the row.

use bytes::{Buf, BytesMut};

/// A longer value is kept as NULL. No row has more than 1600.
const VALUE_BYTES: usize = 4 << 10;
/// CopyData's header, XLogData's, and pgoutput's for an insert up to its count of values.
const INSERT_BYTES: usize = 5 + 25 + 8;
const DATA_ROW_BYTES: usize = 5 + 2;
/// How much is kept of a frame that is no row.
const OTHER_BYTES: usize = 64 << 10;
const MAX_VALUES: usize = 1600;

pub(super) struct OversizedRowReader {
    pub kept: BytesMut,
    pub size: usize,
    /// How much of the frame has not been read.
    left: usize,
    /// How much of that is to be passed over next.
    discard: usize,
    values: usize,
    /// pgoutput puts a letter before each value.
    is_tuple: bool,
}

impl OversizedRowReader {
    /// How much of the frame [`OversizedRowReader::new`] needs.
    pub const START_BYTES: usize = OTHER_BYTES;

    /// `input` starts with a frame of `size` bytes.
    pub fn new(input: &mut BytesMut, size: usize) -> Self {
        let is_tuple = (input[0], input[5], input[30]) == (b'd', b'w', b'I');
        let (start, values) = match input[0] {
            _ if is_tuple => (INSERT_BYTES, MAX_VALUES),
            b'D' => (DATA_ROW_BYTES, MAX_VALUES),
            _ => (OTHER_BYTES, 0),
        };
        let kept = BytesMut::from(&input[..start]);
        input.advance(start);
        Self { kept, size, left: size - start, discard: 0, values, is_tuple }
    }

    /// Takes what it can from `input`, and gives whether the frame has ended.
    pub fn read(&mut self, input: &mut BytesMut) -> bool {
        loop {
            let wanted = if self.values == 0 { self.left } else { self.discard.min(self.left) };
            let passed = wanted.min(input.len());
            input.advance(passed);
            (self.left, self.discard) = (self.left - passed, wanted - passed);
            if self.left == 0 || self.discard > 0 {
                return self.left == 0;
            }
            let here = &input[..input.len().min(self.left)];
            let (head, length) = match (self.is_tuple, here) {
                (true, [b'n', ..]) => (1, 0),
                (true, [_, a, b, c, d, ..]) => (5, i32::from_be_bytes([*a, *b, *c, *d])),
                (false, [a, b, c, d, ..]) => (4, i32::from_be_bytes([*a, *b, *c, *d])),
                _ => (5, 0),
            };
            let length = usize::try_from(length).unwrap_or(0);
            let taken = if length > VALUE_BYTES { head } else { head + length }.min(self.left);
            if input.len() < taken {
                return false;
            }
            if length > VALUE_BYTES {
                self.kept.extend_from_slice(if self.is_tuple { b"n" } else { &[0xFF; 4] });
                self.discard = length;
            } else {
                self.kept.extend_from_slice(&input[..taken]);
            }
            input.advance(taken);
            (self.left, self.values) = (self.left - taken, self.values - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &[u8]) -> Vec<u8> {
        [&(text.len() as u32).to_be_bytes(), text].concat()
    }

    #[test]
    fn the_values_on_both_sides_of_a_long_one_are_kept_however_the_bytes_arrive() {
        let (start, long) = (b"D\0\0\0\0\0\x04".to_vec(), value(&[7; 70_000]));
        let frame = [&start[..], &value(b"a"), &long, &[0xFF; 4], &value(b"id")].concat();
        let kept = [&start[..], &value(b"a"), &[0xFF; 8], &value(b"id")].concat();
        for step in [1, 3, 100_000] {
            let sent = [&frame[..], b"next"].concat();
            let mut input = BytesMut::from(&sent[..OversizedRowReader::START_BYTES]);
            let mut chunks = sent[OversizedRowReader::START_BYTES..].chunks(step);
            let mut oversized = OversizedRowReader::new(&mut input, frame.len());
            while !oversized.read(&mut input) {
                input.extend_from_slice(chunks.next().unwrap());
            }
            input.extend(chunks.flatten());
            assert_eq!((&oversized.kept[..], &input[..]), (&kept[..], &b"next"[..]));
        }
    }
}
