//! How far Kafka's acknowledgements say that each topic reaches.

use std::collections::BTreeMap;

/// Further topics are not watched.
const MAX_TOPICS: usize = 10_000;

/// Records of one partition that were acknowledged with consecutive offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffsetRun {
    pub topic: String,
    pub partition: usize,
    pub offsets: std::ops::Range<i64>,
    /// Of its first record.
    pub sequence: usize,
}

#[derive(Clone, Copy, Default)]
struct Furthest {
    end: i64,
    sink: u64,
    sequence: usize,
}

#[derive(Default)]
pub struct WrittenTo {
    partitions: Vec<Furthest>,
    /// A record got a lower offset than one that the same sink sent before it.
    pub has_gone_back: bool,
}

impl WrittenTo {
    pub fn ends(&self) -> impl Iterator<Item = i64> {
        self.partitions.iter().map(|furthest| furthest.end)
    }
}

#[derive(Default)]
pub struct Written {
    pub topics: BTreeMap<String, WrittenTo>,
    sinks: u64,
}

impl Written {
    /// Only the records of one sink have an order.
    pub fn new_sink(&mut self) -> u64 {
        self.sinks += 1;
        self.sinks
    }

    pub fn note(
        &mut self,
        sink: u64,
        OffsetRun { topic, partition, offsets, sequence }: OffsetRun,
    ) {
        if offsets.start < 0
            || (self.topics.len() >= MAX_TOPICS && !self.topics.contains_key(&topic))
        {
            return;
        }
        let topic = self.topics.entry(topic).or_default();
        topic.partitions.resize(topic.partitions.len().max(partition + 1), Furthest::default());
        let furthest = &mut topic.partitions[partition];
        if offsets.start >= furthest.end {
            *furthest = Furthest { end: offsets.end, sink, sequence };
        } else if sink == furthest.sink && sequence > furthest.sequence {
            topic.has_gone_back = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_record_of_the_same_sink_shows_that_offsets_went_back() {
        let mut written = Written::default();
        let mut note = |sink, sequence, offsets| {
            written.note(sink, OffsetRun { topic: "t".into(), partition: 1, offsets, sequence });
            written.topics["t"].has_gone_back
        };
        assert!(!note(1, 10, 50..60));
        assert!(!note(1, 5, 45..50), "a report that came late");
        assert!(!note(2, 99, 40..45), "another sink");
        assert!(!note(1, 20, -1..3), "the broker gave no offset");
        assert!(note(1, 20, 0..3));
    }
}
