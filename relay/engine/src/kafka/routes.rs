//! Picks a record's partition as Java's producer does, and knows which partitions are safe to pipeline.
//!
//! A broker with no state for a producer takes any sequence number. So when a first batch is refused it
//! writes those behind it, and a partition that has acknowledged nothing lately gets one record at a time.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outbox_records::Record;

/// How long a partition count, and an acknowledgement, are relied on.
const TRUST: Duration = Duration::from_secs(60);
/// What makes an event bad must be fresher than this.
const FRESH: Duration = Duration::from_secs(1);
/// Records with no key stay on a partition for this many, so that they form batches.
const STICKY_RECORDS: usize = 256;
const MAX_TOPICS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    topic: usize,
    pub partition: usize,
    has_key: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Miss {
    /// The topic must be looked up first.
    Unknown,
    /// Completes a sentence about the event.
    Never(String),
}

#[derive(Clone, Default)]
struct Partition {
    acknowledged_at: Option<Instant>,
    /// One record is out, and no other may follow yet.
    probing: bool,
}

struct Topic {
    name: String,
    partitions: Vec<Partition>,
    learned_at: Instant,
    /// Why Kafka can have no topic of this name.
    refusal: Option<String>,
    keyless: usize,
    /// The largest record that it has taken.
    proven_bytes: usize,
    /// It has taken a record with no key, which a compacted topic does not.
    takes_keyless: bool,
}

#[derive(Default)]
pub struct Routes {
    by_name: HashMap<String, usize>,
    topics: Vec<Topic>,
}

impl Routes {
    pub fn learn(&mut self, name: &str, partitions: Result<usize, String>, now: Instant) {
        let index = *self.by_name.entry(name.into()).or_insert_with(|| {
            self.topics.push(Topic {
                name: name.into(),
                partitions: vec![Partition::default()],
                learned_at: now,
                refusal: None,
                keyless: 0,
                proven_bytes: 0,
                takes_keyless: false,
            });
            self.topics.len() - 1
        });
        let topic = &mut self.topics[index];
        if let Ok(count) = partitions {
            topic.partitions.resize(count.max(1), Partition::default());
        }
        (topic.learned_at, topic.refusal) = (now, partitions.err());
    }

    /// Whether so many topics have come by that it is time to start afresh.
    pub fn is_full(&self) -> bool {
        self.topics.len() > MAX_TOPICS
    }

    pub fn pick(&self, record: &Record<'_>, now: Instant) -> Result<Route, Miss> {
        let index = *self.by_name.get(record.topic).ok_or(Miss::Unknown)?;
        let Topic { name, partitions, learned_at, refusal, keyless, .. } = &self.topics[index];
        let (age, count) = (now - *learned_at, partitions.len());
        let partition = record.partition.unwrap_or_else(|| match record.key {
            Some(key) => {
                (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7FFF_FFFF) as usize % count
            }
            None => keyless / STICKY_RECORDS % count,
        });
        let why = match refusal {
            None if partition < count && age < TRUST => {
                return Ok(Route { topic: index, partition, has_key: record.key.is_some() });
            }
            _ if age >= FRESH => return Err(Miss::Unknown),
            None => format!("would go to partition {partition} of {name:?}, which has {count}"),
            Some(why) => format!("would go to {name:?}, of which Kafka says: {why}"),
        };
        Err(Miss::Never(why))
    }

    /// Whether the topic has yet to show that it takes such a record.
    pub fn is_unproven(&self, route: Route, bytes: usize, batch_bytes: usize) -> bool {
        let topic = &self.topics[route.topic];
        bytes > batch_bytes.max(topic.proven_bytes) || !(route.has_key || topic.takes_keyless)
    }

    pub fn topic(&self, route: Route) -> &str {
        &self.topics[route.topic].name
    }

    pub fn is_open(&self, route: Route) -> bool {
        !self.topics[route.topic].partitions[route.partition].probing
    }

    pub fn sent(&mut self, route: Route, now: Instant) {
        let topic = &mut self.topics[route.topic];
        topic.keyless = topic.keyless.wrapping_add(usize::from(!route.has_key));
        let partition = &mut topic.partitions[route.partition];
        partition.probing = partition.acknowledged_at.is_none_or(|at| now - at >= TRUST);
    }

    pub fn acknowledged(&mut self, route: Route, bytes: usize, now: Instant) {
        let topic = &mut self.topics[route.topic];
        topic.proven_bytes = topic.proven_bytes.max(bytes);
        topic.takes_keyless |= !route.has_key;
        if let Some(partition) = topic.partitions.get_mut(route.partition) {
            *partition = Partition { acknowledged_at: Some(now), probing: false };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(partition: Option<usize>, age: Duration) -> Result<usize, Miss> {
        let (mut routes, now, headers) = (Routes::default(), Instant::now(), &Default::default());
        routes.learn("t", Ok(12), now);
        let (key, value, timestamp) = (Some(&b""[..]), None, None);
        let record = Record {
            topic: "t",
            id: b"",
            key,
            value,
            subject: None,
            timestamp,
            partition,
            headers,
        };
        routes.pick(&record, now + age).map(|route| route.partition)
    }

    #[test]
    fn the_empty_key_goes_where_java_puts_it() {
        assert_eq!([pick(None, FRESH), pick(None, TRUST)], [Ok(9), Err(Miss::Unknown)]);
    }

    #[test]
    fn only_a_fresh_count_of_partitions_makes_an_event_bad() {
        assert_eq!([pick(Some(11), FRESH), pick(Some(12), FRESH)], [Ok(11), Err(Miss::Unknown)]);
        assert!(matches!(pick(Some(12), Duration::ZERO), Err(Miss::Never(_))));
    }
}
