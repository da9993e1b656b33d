//! Kafka's transactions. Each one also commits the [bookmark](super::bookmarks).

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use outbox_postgres::state::Bookmark;
use rdkafka::{
    ClientConfig,
    consumer::{Consumer, ConsumerGroupMetadata},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    producer::Producer as _,
};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout_at,
};

use super::{
    bookmarks::{self, Stored},
    producer::{Client, Inbox, Producer, code, reason},
};
use crate::core::{Commit, Dispatcher};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Half of the shortest time for which a broker can be told to keep offsets.
const REFRESH: Duration = Duration::from_secs(30);

pub(super) enum Outcome {
    Unchanged,
    Committed,
    /// Kafka has a commit that we did not know of.
    Moved(Option<Bookmark>),
}

enum Done {
    Opened(ConsumerGroupMetadata, Read),
    Read(Read),
    Committed { topic: Option<String>, offset: i64 },
}

/// The topics that the group was asked about, and the newest bookmark under any of them.
struct Read {
    topics: BTreeSet<String>,
    newest: Option<Stored>,
}

pub(super) struct Transactor {
    /// Both the transactional id and the group.
    name: String,
    /// Present once the producer has fenced its predecessors.
    group: Option<Arc<ConsumerGroupMetadata>>,
    /// The offset of the newest bookmark that we know of.
    offset: Option<i64>,
    /// A topic that has a bookmark, under which it is committed again while nothing is sent.
    topic: Option<String>,
    /// The topics whose bookmarks were read since the producer opened.
    read_topics: HashSet<String>,
    /// The topic whose bookmark the next record waits for.
    unread_topic: Option<String>,
    committed_at: Option<Instant>,
    job: Option<JoinHandle<Result<Done, Problem>>>,
    /// When the job is given up, if it is a commit. librdkafka keeps a broker that has left the cluster as the
    /// group's coordinator, and waits for it past its own timeout.
    deadline: Option<Instant>,
}

impl Transactor {
    pub fn new(name: String) -> Self {
        Self {
            name,
            group: None,
            offset: None,
            topic: None,
            read_topics: HashSet::new(),
            unread_topic: None,
            committed_at: None,
            job: None,
            deadline: None,
        }
    }

    /// Whether the producer has fenced its predecessors, and no bookmark is still to be read.
    pub fn is_open(&self) -> bool {
        self.group.is_some() && self.unread_topic.is_none()
    }

    /// Whether records may go to `topic`. If not, its bookmark is read first.
    pub fn admits(&mut self, topic: &str) -> bool {
        self.unread_topic = (!self.read_topics.contains(topic)).then(|| topic.into());
        self.unread_topic.is_none()
    }

    /// For a new producer, whose transactional id it gives.
    pub fn start_over(&mut self) -> &str {
        (self.group, self.job, self.unread_topic) = (None, None, None);
        self.read_topics.clear();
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
        self.deadline = None;
        let Some(group) = &self.group else {
            let (client, settings) = (producer.client(), bookmarks::settings(settings, &self.name));
            let known = self.topic.clone();
            dispatcher.asked(Instant::now());
            return self
                .start(producer, "begin a transaction", move || open(&client, &settings, known));
        };
        if let Some(topic) = self.unread_topic.clone().filter(|_| dispatcher.is_idle()) {
            let settings = bookmarks::settings(settings, &self.name);
            dispatcher.asked(Instant::now());
            return self.start(producer, "give the group's offsets", move || {
                let topics = BTreeSet::from([topic]);
                let newest = bookmarks::newest(&bookmarks::consumer(&settings)?, &topics, TIMEOUT)?;
                Ok(Done::Read(Read { topics, newest }))
            });
        }
        if let Some(topic) = &self.topic
            && dispatcher.is_idle()
            && self.committed_at.is_none_or(|at| at.elapsed() >= REFRESH)
        {
            dispatcher.refresh_bookmark(topic, Instant::now());
        }
        if let Some(due) = dispatcher.due_commit(Instant::now()) {
            let offset = bookmarks::next_offset(self.offset, due.has_records);
            let (client, group) = (producer.client(), group.clone());
            self.deadline = Some(Instant::now() + TIMEOUT);
            self.start(producer, "commit a transaction", move || {
                commit(&client, &group, due, offset)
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
            Done::Committed { topic, offset } => {
                (self.topic, self.offset) = (topic, Some(offset));
                self.committed_at = Some(Instant::now());
                Outcome::Committed
            }
            Done::Opened(group, read) => {
                (self.group, self.topic) = (Some(Arc::new(group)), None);
                self.learn(read)
            }
            Done::Read(read) => self.learn(read),
        }))
    }

    fn learn(&mut self, Read { topics, newest }: Read) -> Outcome {
        self.read_topics.extend(topics);
        self.unread_topic = None;
        let Some(Stored { topic, offset, bookmark }) = newest else { return Outcome::Unchanged };
        self.topic.get_or_insert(topic);
        if Some(offset) <= self.offset {
            return Outcome::Unchanged;
        }
        self.offset = Some(offset);
        Outcome::Moved(bookmark)
    }
}

/// Fences every earlier producer, which settles its last transaction, and only then reads the bookmarks: those of
/// the topics that Kafka lists, which may be too few, and of the topic `known`.
fn open(client: &Client, settings: &ClientConfig, known: Option<String>) -> KafkaResult<Done> {
    client.init_transactions(TIMEOUT)?;
    let consumer = bookmarks::consumer(settings)?;
    let metadata = client.client().fetch_metadata(None, TIMEOUT)?;
    let topics = metadata.topics().iter().map(|topic| topic.name().into()).chain(known).collect();
    let newest = bookmarks::newest(&consumer, &topics, TIMEOUT)?;
    let group = consumer.group_metadata().ok_or(KafkaError::Global(Code::InvalidGroupId))?;
    client.begin_transaction()?;
    Ok(Done::Opened(group, Read { topics, newest }))
}

/// Every record has been acknowledged. Leaves the next transaction begun, which costs no request.
fn commit(
    client: &Client,
    group: &ConsumerGroupMetadata,
    Commit { bookmark, mut topics, .. }: Commit,
    offset: i64,
) -> KafkaResult<Done> {
    let offsets = bookmarks::offsets(&topics, offset, bookmark)?;
    client.send_offsets_to_transaction(&offsets, group, TIMEOUT)?;
    // While a report is still being handed over, the commit's own flush would sleep for 100 ms.
    for _ in 0..100 {
        if client.flush(Duration::from_millis(1)).is_ok() {
            break;
        }
    }
    client.commit_transaction(TIMEOUT)?;
    client.begin_transaction()?;
    Ok(Done::Committed { topic: topics.pop_first(), offset })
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
