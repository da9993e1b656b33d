//! Reads stretches of a topic as a `read_committed` consumer does, and keeps track of what it cannot see.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use outbox_crds::Problem;
use outbox_model::verify::WrittenTopic;

use super::judge::Blindness;
use crate::ports::{Clock, ConsumedRecord, Consumer, Seek};

/// For a transaction that is open when the reading begins. One of ours would have timed out by then.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(35);
const LONGEST_STALL: Duration = Duration::from_secs(30);

/// One topic in one pass.
pub struct Topic {
    pub name: String,
    pub is_shared: bool,
    lost_at: Option<i64>,
    is_held: bool,
    partitions: Vec<Partition>,
}

struct Partition {
    start: i64,
    /// What is read, or was.
    window: Range<i64>,
    records: i64,
    /// The offset and timestamp of the earliest of those.
    first: Option<(i64, Option<i64>)>,
}

/// The offsets to read in each partition.
pub type Stretches = Vec<Range<i64>>;

impl Topic {
    /// Its window has every record with a timestamp from `since` on that was acknowledged by now.
    pub async fn open(
        (consumer, clock): (&impl Consumer, &impl Clock),
        name: &str,
        written: Option<&WrittenTopic>,
        since: i64,
    ) -> Result<Self, Problem> {
        let seeks =
            [Seek::Start, Seek::End, if since > 0 { Seek::Time(since) } else { Seek::Start }];
        let mut offsets = consumer.offsets(name, seeks).await?;
        if offsets[0].is_empty() {
            // A broker that has just started may not know it yet.
            clock.sleep(Duration::from_secs(1)).await;
            offsets = consumer.offsets(name, seeks).await?;
        }
        let ([starts, ends, firsts], began) = (offsets, clock.now());
        let (stable_ends, is_held) = loop {
            let [stable] = consumer.offsets(name, [Seek::StableEnd]).await?;
            let is_held = stable.iter().zip(&ends).any(|(stable, end)| stable < end);
            if !is_held || clock.now() - began > LONGEST_TRANSACTION {
                break (stable, is_held);
            }
            clock.sleep(Duration::from_millis(100)).await;
        };
        if stable_ends.len() < ends.len() {
            return Err(consumer.unreachable(&format!("the topic {name:?} went while it was read")));
        }
        let bounds = starts.into_iter().zip(firsts).zip(ends.into_iter().zip(stable_ends));
        let partitions = bounds.map(|((start, first), (end, stable)): ((i64, i64), (i64, i64))| {
            let end = end.min(stable).max(start);
            Partition { start, window: first.clamp(start, end)..end, records: 0, first: None }
        });
        Ok(Self {
            name: name.into(),
            is_shared: written.is_some_and(|topic| topic.is_shared),
            lost_at: written
                .and_then(|topic| Some(topic.loss.as_ref()?.noticed_at.as_millisecond())),
            is_held,
            partitions: partitions.collect(),
        })
    }

    pub fn window(&self) -> Stretches {
        self.partitions.iter().map(|partition| partition.window.clone()).collect()
    }

    /// Has the window begin at the topic's start, and gives what that adds.
    pub fn widen(&mut self) -> Stretches {
        let widen =
            |it: &mut Partition| it.start..std::mem::replace(&mut it.window.start, it.start);
        self.partitions.iter_mut().map(widen).collect()
    }

    /// For each record of the window, once.
    pub fn count(&mut self, record: &ConsumedRecord) {
        if let Some(partition) = self.partitions.get_mut(record.partition) {
            partition.records += 1;
            partition.first =
                partition.first.into_iter().chain([(record.offset, record.unix_millis)]).min();
        }
    }

    /// Once all of it is read. Retention may have gone on meanwhile, so its start is asked for again.
    pub async fn blindness(&self, consumer: &impl Consumer) -> Result<Blindness, Problem> {
        let [starts] = consumer.offsets(&self.name, [Seek::Start]).await?;
        let mut blindness =
            Blindness { is_held: self.is_held, lost_at: self.lost_at, ..Blindness::default() };
        for (Partition { window, records, first, .. }, start) in self.partitions.iter().zip(starts)
        {
            blindness.has_holes |= *records < window.end - window.start;
            if start > 0 {
                blindness.is_trimmed = true;
                blindness.has_emptied_partition |= first.is_none();
                blindness.first_kept =
                    blindness.first_kept.max(first.map(|(_, time)| time.unwrap_or(i64::MAX)));
            }
        }
        if blindness.has_holes || blindness.is_trimmed {
            blindness.cleanup = consumer.cleanup(&self.name).await?;
        }
        Ok(blindness)
    }
}

/// One reading of one topic.
pub struct Reading {
    topic: String,
    /// What is left of each partition.
    left: BTreeMap<usize, Range<i64>>,
    advanced_at: Instant,
}

impl Reading {
    pub async fn begin(
        (consumer, clock): (&impl Consumer, &impl Clock),
        topic: &str,
        stretches: Stretches,
    ) -> Result<Self, Problem> {
        let left =
            BTreeMap::from_iter(stretches.into_iter().enumerate().filter(|(_, it)| !it.is_empty()));
        if !left.is_empty() {
            consumer
                .assign(topic, left.iter().map(|(partition, it)| (*partition, it.start)).collect())
                .await?;
        }
        Ok(Self { topic: topic.into(), left, advanced_at: clock.now() })
    }

    /// The next few records, in order within each partition. `None` at the end.
    pub async fn next(
        &mut self,
        (consumer, clock): (&impl Consumer, &impl Clock),
    ) -> Result<Option<Vec<ConsumedRecord>>, Problem> {
        if self.left.is_empty() {
            return Ok(None);
        }
        let (mut fetched, open) = (consumer.fetch(&self.topic).await?, self.left.len());
        fetched.records.retain(|record| {
            let Some(left) = self.left.get_mut(&record.partition) else { return false };
            let is_wanted = left.contains(&record.offset);
            left.start = left.start.max(record.offset + 1);
            is_wanted
        });
        self.left.retain(|partition, left| !left.is_empty() && !fetched.ended.contains(partition));
        if self.left.is_empty() {
            consumer.assign(&self.topic, Vec::new()).await?;
        }
        if !fetched.records.is_empty() || self.left.len() < open {
            self.advanced_at = clock.now();
        } else if clock.now() - self.advanced_at > LONGEST_STALL {
            return Err(
                consumer.unreachable(&format!("Kafka gave no record of {:?} for 30 s", self.topic))
            );
        }
        Ok(Some(fetched.records))
    }
}
