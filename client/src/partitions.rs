//! The Kafka side of a consumer: which record is next, and which offsets may be committed.
//!
//! A failed record waits here with its partition paused. Polling goes on meanwhile, so the member
//! stays in its group and the other partitions flow.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use tokio::time::{Instant, sleep_until};

use crate::{Error, Record};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A record to handle.
pub(crate) struct Turn {
    pub(crate) record: Record,
    failures: u32,
}

/// The failed records, each with the time of its next attempt.
#[derive(Default)]
struct Waiting(Mutex<Vec<(Instant, Turn)>>);

impl Waiting {
    fn lock(&self) -> MutexGuard<'_, Vec<(Instant, Turn)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the next that is due. Nothing is taken unless this completes.
    async fn next(&self) -> Turn {
        loop {
            let due = self.lock().iter().map(|(due, _)| *due).min();
            let Some(due) = due else { return std::future::pending().await };
            sleep_until(due).await;
            if let Some((_, turn)) = self.lock().extract_if(.., |(at, _)| *at == due).next() {
                return turn;
            }
        }
    }
}

impl ClientContext for Waiting {}

impl ConsumerContext for Waiting {
    /// Whoever gets a revoked partition reads its failed record again, from the committed offset.
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(revoked) = rebalance else { return };
        self.lock().retain(|(_, Turn { record, .. })| {
            let kept = revoked.find_partition(record.topic(), record.partition()).is_none();
            // A pause would outlast the assignment.
            if !kept && let Err(error) = consumer.resume(&partition_of(record)) {
                tracing::warn!(%error, "could not resume a revoked partition");
            }
            kept
        });
    }
}

pub(crate) struct Partitions(StreamConsumer<Waiting>);

impl Partitions {
    pub(crate) fn subscribe(mut config: ClientConfig, topics: &[&str]) -> KafkaResult<Self> {
        if config.get("auto.offset.reset").is_none() {
            config.set("auto.offset.reset", "earliest");
        }
        // The client commits in the background, but only the offsets that `done` has stored.
        let consumer: StreamConsumer<_> = config
            .set("enable.auto.commit", "true")
            .set("enable.auto.offset.store", "false")
            .set("enable.partition.eof", "false")
            .set("isolation.level", "read_committed")
            .create_with_context(Waiting::default())?;
        consumer.subscribe(topics)?;
        Ok(Self(consumer))
    }

    /// A new record, or a failed one that is due. Cancelling this loses none.
    pub(crate) async fn next(&self) -> Result<Turn, Error> {
        loop {
            let received = tokio::select! {
                turn = self.0.context().next() => return Ok(turn),
                received = self.0.recv() => received,
            };
            match received {
                Ok(message) => {
                    return Ok(Turn { record: Record::new(message.detach())?, failures: 0 });
                }
                Err(error) if is_final(&error) => return Err(error.into()),
                Err(error) => tracing::warn!(%error, "Kafka reported an error"),
            }
        }
    }

    /// Lets the partition's offset pass the record.
    pub(crate) fn done(&self, Turn { record, failures }: Turn) -> KafkaResult<()> {
        let mut next = partition_of(&record);
        next.set_all_offsets(Offset::Offset(record.offset() + 1))?;
        if let Err(error) = self.0.store_offsets(&next) {
            tracing::debug!(%error, "the partition has moved, and its next owner will see a repeat");
        }
        if failures > 0 { self.0.resume(&partition_of(&record)) } else { Ok(()) }
    }

    /// Holds back the rest of the partition until the record has had another turn.
    pub(crate) fn failed(&self, mut turn: Turn) -> KafkaResult<()> {
        if turn.failures == 0 {
            self.0.pause(&partition_of(&turn.record))?;
        }
        let pause = (FIRST_PAUSE * 2u32.saturating_pow(turn.failures)).min(LONGEST_PAUSE);
        turn.failures = turn.failures.saturating_add(1);
        self.0.context().lock().push((Instant::now() + pause, turn));
        Ok(())
    }

    /// Commits the stored offsets, and leaves the group.
    pub(crate) async fn close(self) {
        self.0.context().lock().clear();
        let _ = tokio::task::spawn_blocking(|| drop(self)).await;
    }
}

fn partition_of(record: &Record) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition(record.topic(), record.partition());
    list
}

/// The client recovers from most errors by itself. From these it does not, or by skipping records.
fn is_final(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AutoOffsetReset, BadCompression, BadMessage, Fatal, NotImplemented};
    matches!(
        error,
        KafkaError::MessageConsumptionFatal(_)
            | KafkaError::MessageConsumption(
                AutoOffsetReset | BadCompression | BadMessage | Fatal | NotImplemented
            )
    )
}
