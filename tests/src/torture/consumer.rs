//! A `read_committed` consumer that tells whether new events arrive. The verdict reads the topic anew.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

pub(super) const PARTITIONS: [i32; 3] = [0, 1, 2];
/// A client that has read nothing for this long is replaced, since it may have forgotten every broker.
const GIVE_UP: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Seen {
    mark: i64,
    ranks: HashSet<i64>,
    partitions: HashSet<i32>,
}

/// Reads until dropped.
pub(super) struct Consumer(Arc<Mutex<Seen>>);

impl Consumer {
    pub fn start(bootstrap: &str, topic: &str) -> Self {
        let seen = Arc::new(Mutex::new(Seen::default()));
        let (wanted, bootstrap, topic) =
            (Arc::downgrade(&seen), bootstrap.to_owned(), topic.to_owned());
        std::thread::spawn(move || {
            let mut offsets = BTreeMap::from(PARTITIONS.map(|at| (at, Offset::Beginning)));
            while wanted.strong_count() > 0 {
                let Ok(client) = client(&bootstrap, &topic, &offsets) else { return };
                let mut heard_at = Instant::now();
                while let Some(seen) = wanted.upgrade().filter(|_| heard_at.elapsed() < GIVE_UP) {
                    // Errors are those of the brokers' faults.
                    if let Some(Ok(message)) = client.poll(Duration::from_millis(100)) {
                        offsets.insert(message.partition(), Offset::Offset(message.offset() + 1));
                        heard_at = Instant::now();
                        Self(seen).note(&message);
                    }
                }
            }
        });
        Self(seen)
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

fn client(bootstrap: &str, topic: &str, offsets: &BTreeMap<i32, Offset>) -> Result<BaseConsumer> {
    let client: BaseConsumer = ClientConfig::new()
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
    for (&partition, &offset) in offsets {
        assignment.add_partition_offset(topic, partition, offset)?;
    }
    client.assign(&assignment)?;
    Ok(client)
}
