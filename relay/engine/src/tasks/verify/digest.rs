//! What makes a record that of a row. This is the one place where the two are compared.
//!
//! Topic, key, value and headers count. The partition does not, since their number may have changed, nor the timestamp,
//! which a row that is read from the table lacks, nor the mark of a record that was sent again.

use murmur2::murmur64a;
use outbox_crds::{ID_HEADER, RESEND_HEADER};
use outbox_records::{Headers, Record};

use crate::ports::ConsumedRecord;

/// The topic of a row that has no record at present.
pub const ANY_TOPIC: u32 = 0;
pub const TOPIC_BITS: u32 = 24;

/// A later version must give the same `id`, or a verification that it takes over would skip events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    /// Never 0.
    pub id: u64,
    pub topic: u32,
    pub content: u32,
}

impl Digest {
    /// Of the record that a row becomes.
    pub fn of_row(record: &Record<'_>) -> Self {
        Self::new(of_id(record.id), record.topic, [record.key, record.value], record.headers)
    }

    /// Of a row that becomes none. With no id, its `bytes` stand for that.
    pub fn of_bad_row(id: Option<&[u8]>, bytes: &[u8]) -> Self {
        Self { id: of_id(id.unwrap_or(bytes)), topic: ANY_TOPIC, content: 0 }
    }

    /// `id` is [`of_id`] of the record's.
    pub fn of_record(id: u64, topic: &str, record: &ConsumedRecord) -> Self {
        Self::new(id, topic, [record.key.as_deref(), record.value.as_deref()], &record.headers)
    }

    fn new(id: u64, topic: &str, key_and_value: [Option<&[u8]>; 2], headers: &Headers) -> Self {
        let headers = headers.iter().filter(|(name, _)| *name != RESEND_HEADER);
        let fields = key_and_value
            .into_iter()
            .chain(headers.flat_map(|(name, value)| [Some(name.as_bytes()), value]));
        // A tombstone is not an empty value.
        let content = fields.fold(0, |seed: u64, field| {
            murmur64a(field.unwrap_or_default(), seed.wrapping_add(1 + u64::from(field.is_some())))
        });
        let topic = (murmur64a(topic.as_bytes(), 0) >> (64 - TOPIC_BITS)) as u32;
        Self { id, topic: topic.max(ANY_TOPIC + 1), content: (content >> 32) as u32 }
    }

    /// As a finding stores it.
    pub fn stored(self) -> i64 {
        first_of_share(share(self.id)) | i64::from(self.id as u32 ^ self.topic ^ self.content)
    }
}

/// Debezium's JSON converter puts an id in quotes. A dead letter and a person give it without them.
pub fn bare(id: &[u8]) -> &[u8] {
    id.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(id)
}

pub fn of_id(id: &[u8]) -> u64 {
    murmur64a(bare(id), 0).max(1)
}

pub fn id_of(record: &ConsumedRecord) -> Option<&[u8]> {
    record.headers.iter().find(|(name, _)| *name == ID_HEADER)?.1
}

pub fn share(id: u64) -> u32 {
    (id >> 33) as u32
}

/// The lowest [stored](Digest::stored) digest in a share.
pub fn first_of_share(share: u32) -> i64 {
    i64::from(share) << 32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(key: Option<&str>, value: Option<&str>, headers: &[(&str, &str)]) -> Digest {
        let mut record = ConsumedRecord {
            key: key.map(Vec::from),
            value: value.map(Vec::from),
            ..Default::default()
        };
        headers.iter().for_each(|(name, value)| record.headers.push(name, Some(value.as_bytes())));
        Digest::of_record(1, "t", &record)
    }

    #[test]
    fn every_field_counts_but_the_mark_of_a_resend() {
        let plain = digest(Some("k"), Some(""), &[("a", "b")]);
        assert_eq!(plain, digest(Some("k"), Some(""), &[("a", "b"), (RESEND_HEADER, "repair")]));
        for other in [
            digest(Some("k"), None, &[("a", "b")]),
            digest(Some(""), Some("k"), &[("a", "b")]),
            digest(Some("k"), Some(""), &[("ab", "")]),
            digest(Some("k"), Some(""), &[]),
        ] {
            assert_ne!(plain, other);
        }
    }
}
