//! A `read_committed` consumer that tells whether new events arrive. The verdict reads the topic anew.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

pub(super) const PARTITIONS: [i32; 3] = [0, 1, 2];

#[derive(Default)]
struct Seen {
    mark: i64,
    ranks: HashSet<i64>,
    partitions: HashSet<i32>,
}

/// Reads until dropped.
pub(super) struct Consumer(Arc<Mutex<Seen>>);

impl Consumer {
    pub fn start(bootstrap: &str, topic: &str) -> Result<Self> {
        let consumer: BaseConsumer = ClientConfig::new()
            .set("bootstrap.servers", bootstrap)
            .set("group.id", "outbox-tests")
            .set("enable.auto.commit", "false")
            .set("enable.metrics.push", "false")
            .set("isolation.level", "read_committed")
            .set("auto.offset.reset", "earliest")
            .set("reconnect.backoff.max.ms", "500")
            .set("topic.metadata.refresh.interval.ms", "2000")
            .create()?;
        let mut assignment = TopicPartitionList::new();
        for partition in PARTITIONS {
            assignment.add_partition_offset(topic, partition, Offset::Beginning)?;
        }
        consumer.assign(&assignment)?;
        let seen = Arc::new(Mutex::new(Seen::default()));
        let wanted = Arc::downgrade(&seen);
        std::thread::spawn(move || {
            while let Some(seen) = wanted.upgrade().map(Self) {
                // Errors are those of the brokers' faults, which the client gets over by itself.
                if let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) {
                    seen.note(&message);
                }
            }
        });
        Ok(Self(seen))
    }

    fn note(&self, message: &impl Message) {
        let value = serde_json::from_slice::<Value>(message.payload().unwrap_or_default());
        let (rank, mut seen) = (value.ok().and_then(|value| value["rank"].as_i64()), self.seen());
        if let Some(rank) = rank.filter(|rank| *rank >= seen.mark) {
            seen.ranks.insert(rank);
            seen.partitions.insert(message.partition());
        }
    }

    /// Counts anew, and only the events from this rank on.
    pub fn mark(&self, rank: i64) {
        *self.seen() = Seen { mark: rank, ..Seen::default() };
    }

    /// How many events it has counted, and in how many partitions.
    pub fn since_mark(&self) -> (usize, usize) {
        let seen = self.seen();
        (seen.ranks.len(), seen.partitions.len())
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
