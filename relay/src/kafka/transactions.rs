//! Kafka's transactions, and the bookmark that each one commits as the offset of a consumer group.
//!
//! The offset is filed under partition 0 of a topic that the pipeline writes. Its metadata is the bookmark in
//! JSON, and its value counts the commits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use outbox_postgres::state::Bookmark;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerGroupMetadata},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    producer::Producer as _,
};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout_at,
};

use super::producer::{Client, Inbox, Producer, code, reason};
use crate::core::{Commit, Dispatcher};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Half of the shortest time for which a broker can be told to keep offsets.
const REFRESH: Duration = Duration::from_secs(30);
/// Past the end of any partition, so that no monitor takes the group for a consumer that lags.
const FIRST_OFFSET: i64 = 1 << 62;

pub(super) enum Outcome {
    Unchanged,
    Committed,
    /// Kafka has a commit that we did not know of.
    Moved(Option<Bookmark>),
}

/// Where the bookmark is, and the offset that it was last stored with.
#[derive(Clone)]
struct Place {
    topic: String,
    offset: i64,
}

enum Done {
    Opened(ConsumerGroupMetadata, Option<(Place, Option<Bookmark>)>),
    Committed(Place),
}

pub(super) struct Transactor {
    /// Both the transactional id and the group.
    name: String,
    /// Present once the producer has fenced its predecessors.
    group: Option<Arc<ConsumerGroupMetadata>>,
    place: Option<Place>,
    committed_at: Option<Instant>,
    job: Option<JoinHandle<Result<Done, Problem>>>,
    /// When the job is given up, if it is a commit. librdkafka keeps a broker that has left the cluster as the
    /// group's coordinator, and waits for it past its own timeout.
    deadline: Option<Instant>,
}

impl Transactor {
    pub fn new(name: String) -> Self {
        Self { name, group: None, place: None, committed_at: None, job: None, deadline: None }
    }

    pub fn is_open(&self) -> bool {
        self.group.is_some()
    }

    /// For a new producer, whose transactional id it gives.
    pub fn start_over(&mut self) -> &str {
        (self.group, self.job) = (None, None);
        &self.name
    }

    pub fn start_what_is_due(
        &mut self,
        producer: &Producer,
        settings: &ClientConfig,
        dispatcher: &mut Dispatcher,
    ) {
        if self.job.is_some() {
            return;
        }
        let Some(group) = &self.group else {
            let (client, mut settings) = (producer.client(), settings.clone());
            settings.set("group.id", &self.name).set("enable.auto.commit", "false");
            self.deadline = None;
            dispatcher.asked(Instant::now());
            return self.start(producer, "begin a transaction", move || open(&client, &settings));
        };
        if let Some(place) = self.place.as_ref()
            && self.committed_at.is_none_or(|at| at.elapsed() >= REFRESH)
        {
            dispatcher.refresh_bookmark(&place.topic, Instant::now());
        }
        if let Some(Commit { bookmark, topic }) = dispatcher.due_commit(Instant::now()) {
            let last = self.place.clone().unwrap_or(Place { topic, offset: FIRST_OFFSET });
            let place = Place { offset: last.offset.saturating_add(1), ..last };
            let (client, group) = (producer.client(), group.clone());
            self.deadline = Some(Instant::now() + TIMEOUT);
            self.start(producer, "commit a transaction", move || {
                commit(&client, &group, place, bookmark)
            });
        }
    }

    fn start(
        &mut self,
        producer: &Producer,
        what: &'static str,
        job: impl FnOnce() -> KafkaResult<Done> + Send + 'static,
    ) {
        let (client, name) = (producer.client(), self.name.clone());
        self.job = Some(spawn_blocking(move || {
            job().map_err(|error| failure(client.context(), what, &name, &error))
        }));
    }

    /// `None` if nothing is under way. Cancelling it loses nothing.
    pub async fn outcome(&mut self) -> Option<Result<Outcome, Problem>> {
        let job = self.job.as_mut()?;
        let done = match self.deadline {
            Some(deadline) => timeout_at(deadline.into(), job).await.unwrap_or_else(|_| {
                let cause = format!("Kafka did not commit a transaction in {TIMEOUT:?}");
                Ok(Err(Problem::new(Reason::KafkaUnreachable, cause)))
            }),
            None => job.await,
        };
        self.job = None;
        let done = done.map_err(|error| Problem::new(Reason::TransactionFailed, error.to_string()));
        Some(done.flatten().map(|done| match done {
            Done::Committed(place) => {
                (self.place, self.committed_at) = (Some(place), Some(Instant::now()));
                Outcome::Committed
            }
            Done::Opened(group, found) => {
                self.group = Some(Arc::new(group));
                let (place, bookmark) = found.unzip();
                let known = std::mem::replace(&mut self.place, place).map(|place| place.offset);
                match bookmark {
                    Some(bookmark) if self.place.as_ref().map(|place| place.offset) != known => {
                        Outcome::Moved(bookmark)
                    }
                    _ => Outcome::Unchanged,
                }
            }
        }))
    }
}

/// Fences every earlier producer, which settles its last transaction, and only then reads the bookmark.
fn open(client: &Client, settings: &ClientConfig) -> KafkaResult<Done> {
    client.init_transactions(TIMEOUT)?;
    let consumer: BaseConsumer<Inbox> = settings.create_with_context(Inbox::default())?;
    let mut candidates = TopicPartitionList::new();
    for topic in client.client().fetch_metadata(None, TIMEOUT)?.topics() {
        candidates.add_partition(topic.name(), 0);
    }
    if candidates.count() > 0 {
        candidates = consumer.committed_offsets(candidates, TIMEOUT)?;
    }
    let stored = candidates.elements().into_iter().filter_map(|element| {
        let Offset::Offset(offset) = element.offset() else { return None };
        let bookmark = serde_json::from_str(element.metadata()).ok().flatten();
        Some((Place { topic: element.topic().into(), offset }, bookmark))
    });
    let found = stored.max_by_key(|(place, _)| place.offset);
    let group = consumer.group_metadata().ok_or(KafkaError::Global(Code::InvalidGroupId))?;
    client.begin_transaction()?;
    Ok(Done::Opened(group, found))
}

/// Every record has been acknowledged. Leaves the next transaction begun, which costs no request.
fn commit(
    client: &Client,
    group: &ConsumerGroupMetadata,
    place: Place,
    bookmark: Option<Bookmark>,
) -> KafkaResult<Done> {
    let mut offsets = TopicPartitionList::new();
    let mut element = offsets.add_partition(&place.topic, 0);
    element.set_offset(Offset::Offset(place.offset))?;
    element.set_metadata(serde_json::json!(bookmark).to_string());
    client.send_offsets_to_transaction(&offsets, group, TIMEOUT)?;
    // While a report is still being handed over, the commit's own flush would sleep for 100 ms.
    for _ in 0..100 {
        if client.flush(Duration::from_millis(1)).is_ok() {
            break;
        }
    }
    client.commit_transaction(TIMEOUT)?;
    client.begin_transaction()?;
    Ok(Done::Committed(place))
}

fn failure(inbox: &Inbox, what: &str, name: &str, error: &KafkaError) -> Problem {
    let code = code(error);
    let cause = format!("Kafka did not {what}: {code}");
    match (code, reason(code)) {
        (_, Reason::KafkaDenied) => Problem::new(Reason::KafkaDenied, cause).with_remedy(format!(
            "Grant Write on the transactional id {name}, Read on the group of that name, and Read on the topics."
        )),
        (Code::OperationTimedOut | Code::BrokerTransportFailure, _) => inbox.unreachable(cause),
        _ => Problem::new(Reason::TransactionFailed, cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_commit_that_never_returns_is_given_up() {
        let mut transactor = Transactor::new("name".into());
        transactor.job = Some(tokio::spawn(std::future::pending()));
        transactor.deadline = Some(Instant::now());
        let outcome = tokio::time::timeout(TIMEOUT, transactor.outcome()).await.unwrap();
        assert_eq!(outcome.unwrap().err().unwrap().reason, Reason::KafkaUnreachable);
        assert!(transactor.outcome().await.is_none());
    }
}
