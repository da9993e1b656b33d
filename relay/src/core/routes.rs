//! Picks a record's partition as Java's producer does, and knows which partitions are safe to pipeline.
//!
//! A broker with no state for a producer takes any sequence number. So when a first batch is refused it
//! writes those behind it, and a partition that has acknowledged nothing lately gets one record at a time.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// How long a partition count, and an acknowledgement, are relied on.
const TRUST: Duration = Duration::from_secs(60);
/// Records with no key stay on a partition for this many, so that they form batches.
const STICKY_RECORDS: usize = 256;
const MAX_TOPICS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    topic: usize,
    pub partition: usize,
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
    keyless: usize,
}

#[derive(Default)]
pub struct Routes {
    by_name: HashMap<String, usize>,
    topics: Vec<Topic>,
}

impl Routes {
    pub fn learn(&mut self, name: &str, partitions: usize, now: Instant) {
        let index = *self.by_name.entry(name.into()).or_insert_with(|| {
            self.topics.push(Topic {
                name: name.into(),
                partitions: Vec::new(),
                learned_at: now,
                keyless: 0,
            });
            self.topics.len() - 1
        });
        self.topics[index].partitions.resize(partitions.max(1), Partition::default());
        self.topics[index].learned_at = now;
    }

    /// Whether so many topics have come by that it is time to start afresh.
    pub fn is_full(&self) -> bool {
        self.topics.len() > MAX_TOPICS
    }

    /// `None` if the topic must be looked up first.
    pub fn pick(&self, name: &str, key: Option<&[u8]>, now: Instant) -> Option<Route> {
        let index = *self.by_name.get(name)?;
        let topic = Some(&self.topics[index]).filter(|topic| now - topic.learned_at < TRUST)?;
        let hash = match key {
            Some(key) => (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7FFF_FFFF) as usize,
            None => topic.keyless / STICKY_RECORDS,
        };
        Some(Route { topic: index, partition: hash % topic.partitions.len() })
    }

    /// Another partition of the route's topic. The error completes a sentence about the event.
    pub fn place(&self, route: Route, partition: usize) -> Result<Route, String> {
        let Topic { name, partitions, .. } = &self.topics[route.topic];
        let count = partitions.len();
        if partition >= count {
            return Err(format!(
                "would go to partition {partition} of {name:?}, which has {count}"
            ));
        }
        Ok(Route { partition, ..route })
    }

    pub fn topic(&self, route: Route) -> &str {
        &self.topics[route.topic].name
    }

    pub fn is_open(&self, route: Route) -> bool {
        !self.topics[route.topic].partitions[route.partition].probing
    }

    pub fn sent(&mut self, route: Route, has_key: bool, now: Instant) {
        let topic = &mut self.topics[route.topic];
        topic.keyless = topic.keyless.wrapping_add(usize::from(!has_key));
        let partition = &mut topic.partitions[route.partition];
        partition.probing = partition.acknowledged_at.is_none_or(|at| now - at >= TRUST);
    }

    pub fn acknowledged(&mut self, route: Route, now: Instant) {
        if let Some(partition) = self.topics[route.topic].partitions.get_mut(route.partition) {
            *partition = Partition { acknowledged_at: Some(now), probing: false };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_key_goes_where_java_puts_it() {
        let (mut routes, now) = (Routes::default(), Instant::now());
        routes.learn("t", 12, now);
        assert_eq!(routes.pick("t", Some(b""), now).unwrap().partition, 9);
        assert!(routes.pick("t", Some(b""), now + TRUST).is_none());
    }
}
