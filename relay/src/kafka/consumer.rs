//! librdkafka's consumer, for `verify`. It is assigned its partitions, so it needs no right on any group.

use std::{
    future::pending,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    time::Duration,
};

use outbox_crds::{Problem, Reason};
use outbox_engine::ports::{self, Cleanup, ConsumedRecord, Fetched, Request, Seek};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    admin::{AdminOptions, ResourceSpecifier},
    consumer::{BaseConsumer, Consumer as _},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    message::{BorrowedMessage, Headers as _},
};
use tokio::{runtime::Handle, sync::oneshot, task::spawn_blocking};

use super::{
    clients::{Admin, Clients, give_token},
    context::{ProducerContext, code, reason},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a fetch waits for its first record, and the most that it gives.
const FETCH_WAIT: Duration = Duration::from_millis(200);
const FETCH_RECORDS: usize = 1000;
const FETCH_BYTES: usize = 1 << 20;

/// Only this level tells how far a partition reaches behind an open transaction.
const INSPECTING: &[(&str, &str)] = &[("isolation.level", "read_uncommitted")];
const READING: &[(&str, &str)] = &[
    ("isolation.level", "read_committed"),
    // librdkafka assigns nothing without one. It is never joined.
    ("group.id", "outbox-operator.verify"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "true"),
    ("auto.offset.reset", "earliest"),
    // These bound its memory. A broker gives a larger batch all the same, if that is the next.
    ("message.max.bytes", "1000000"),
    ("fetch.max.bytes", "1048576"),
    ("queued.max.messages.kbytes", "2048"),
    ("queued.min.messages", "4000"),
    ("fetch.queue.backoff.ms", "1"),
    ("fetch.wait.max.ms", "20"),
];

type Client = BaseConsumer<ProducerContext>;

/// Each is made at its first use.
struct Connections {
    clients: Arc<Clients>,
    inspector: OnceLock<KafkaResult<Client>>,
    reader: OnceLock<KafkaResult<Client>>,
    admin: OnceLock<Option<Admin>>,
}

pub struct Consumer {
    connections: Arc<Connections>,
    /// Ends [`look_after`] when it is dropped.
    _in_use: oneshot::Sender<()>,
}

/// Supplies the clients with tokens until it is `done`. Then a thread of its own drops them, which joins threads.
async fn look_after(connections: Arc<Connections>, done: oneshot::Receiver<()>) {
    let supply = async {
        let Some(tokens) = &connections.clients.tokens else { return pending().await };
        let hand_over = || {
            connections.consumers().for_each(|consumer| give_token(consumer.client()));
            connections
                .admin
                .get()
                .into_iter()
                .flatten()
                .for_each(|admin| give_token(admin.inner()));
        };
        tokens.on_renewal(hand_over).await
    };
    tokio::select! { _ = done => {}, never = supply => match never {} }
    spawn_blocking(move || drop(connections));
}

impl Consumer {
    pub(super) fn new(clients: &Arc<Clients>) -> Self {
        let (inspector, reader, admin) = Default::default();
        let connections =
            Arc::new(Connections { clients: clients.clone(), inspector, reader, admin });
        let (_in_use, done) = oneshot::channel();
        tokio::spawn(look_after(connections.clone(), done));
        Self { connections, _in_use }
    }

    /// Runs a call that blocks on a thread of its own. `right` is the one that it needs on `topic`.
    fn request<T: Send + 'static>(
        &self,
        (topic, right): (&str, &'static str),
        call: impl FnOnce(&Connections, &str) -> Result<T, Code> + Send + 'static,
    ) -> Request<T> {
        let (connections, topic) = (self.connections.clone(), topic.to_owned());
        let call = spawn_blocking(move || {
            call(&connections, &topic).map_err(|code| match code {
                Code::TopicAuthorizationFailed => {
                    let cause = format!(
                        "Kafka does not let the pipeline's user {} the topic {topic:?}",
                        right.to_lowercase()
                    );
                    Problem::new(Reason::KafkaDenied, cause)
                        .with_remedy("Grant Read and Describe on the topic.")
                }
                code => connections
                    .unreachable(&format!("the topic {topic:?} could not be read: {code}")),
            })
        });
        Box::pin(async {
            call.await.map_err(|error| Problem::new(Reason::KafkaUnreachable, error.to_string()))?
        })
    }
}

impl ports::Consumer for Consumer {
    fn offsets<const N: usize>(&self, topic: &str, seeks: [Seek; N]) -> Request<[Vec<i64>; N]> {
        self.request((topic, "Describe"), move |connections, topic| {
            let (partitions, mut all) = (connections.partitions(topic)?, seeks.map(|_| Vec::new()));
            for (offsets, seek) in all.iter_mut().zip(seeks).filter(|_| partitions > 0) {
                *offsets = connections.offsets(topic, partitions, seek)?;
            }
            Ok(all)
        })
    }

    fn cleanup(&self, topic: &str) -> Request<Option<Cleanup>> {
        self.request((topic, "Describe"), |connections, topic| Ok(connections.cleanup(topic)))
    }

    fn assign(&self, topic: &str, starts: Vec<(usize, i64)>) -> Request<()> {
        self.request((topic, "Read"), move |connections, topic| {
            let starts =
                starts.into_iter().map(|(partition, start)| (partition, Offset::Offset(start)));
            connections.reader()?.assign(&list(topic, starts)?).map_err(|error| code(&error))
        })
    }

    fn fetch(&self, topic: &str) -> Request<Fetched> {
        self.request((topic, "Read"), |connections, topic| fetch(connections.reader()?, topic))
    }

    fn unreachable(&self, what: &str) -> Problem {
        self.connections.unreachable(what)
    }
}

impl Connections {
    fn consumers(&self) -> impl Iterator<Item = &Client> {
        [&self.reader, &self.inspector].into_iter().filter_map(|client| client.get()?.as_ref().ok())
    }

    fn client<'c>(
        &self,
        cell: &'c OnceLock<KafkaResult<Client>>,
        settings: &[(&str, &str)],
    ) -> Result<&'c Client, Code> {
        let make =
            || self.clients.create(settings).inspect(|client: &Client| give_token(client.client()));
        cell.get_or_init(make).as_ref().map_err(code)
    }

    fn reader(&self) -> Result<&Client, Code> {
        self.client(&self.reader, READING)
    }

    /// Nothing else takes the errors and log lines off its queue.
    fn inspector(&self) -> Result<&Client, Code> {
        let inspector = self.client(&self.inspector, INSPECTING)?;
        while inspector.poll(Duration::from_millis(1)).is_some() {}
        Ok(inspector)
    }

    fn unreachable(&self, what: &str) -> Problem {
        match self.consumers().next() {
            Some(client) => client.context().unreachable(what),
            None => Problem::new(Reason::KafkaUnreachable, what),
        }
    }

    /// 0 if there is no such topic.
    fn partitions(&self, topic: &str) -> Result<usize, Code> {
        let inspector = self.inspector()?;
        let metadata =
            inspector.fetch_metadata(Some(topic), TIMEOUT).map_err(|error| code(&error))?;
        inspector.context().answered();
        let found = metadata
            .topics()
            .iter()
            .find(|found| found.name() == topic && !metadata.brokers().is_empty());
        let found = found.ok_or(Code::BrokerNotAvailable)?;
        match found.error().map(Code::from) {
            None if found.partitions().is_empty() => Err(Code::LeaderNotAvailable),
            None => Ok(found.partitions().len()),
            Some(code) if reason(code) == Reason::TopicMissing || code == Code::InvalidTopic => {
                Ok(0)
            }
            Some(code) => Err(code),
        }
    }

    fn offsets(&self, topic: &str, partitions: usize, seek: Seek) -> Result<Vec<i64>, Code> {
        let (client, wanted) = match seek {
            Seek::Start => (self.inspector()?, Offset::Beginning),
            Seek::End => (self.inspector()?, Offset::End),
            Seek::StableEnd => (self.reader()?, Offset::End),
            Seek::Time(millis) => (self.inspector()?, Offset::Offset(millis)),
        };
        let asked = list(topic, (0..partitions).map(|partition| (partition, wanted)))?;
        let answer = client.offsets_for_times(asked, TIMEOUT).map_err(|error| code(&error))?;
        let offset = |partition: usize| {
            let element =
                answer.find_partition(topic, partition as i32).ok_or(Code::UnknownPartition)?;
            element.error().map_err(|error| code(&error))?;
            match (element.offset(), seek) {
                (Offset::Offset(offset), _) => Ok(offset),
                (Offset::End, Seek::Time(_)) => Ok(i64::MAX),
                _ => Err(Code::OffsetNotAvailable),
            }
        };
        (0..partitions).map(offset).collect()
    }

    fn cleanup(&self, topic: &str) -> Option<Cleanup> {
        let admin = self.admin.get_or_init(|| self.clients.admin(&[]).ok()).as_ref()?;
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let topic = ResourceSpecifier::Topic(topic);
        let answer = admin.describe_configs([&topic], &options);
        let found = Handle::current().block_on(answer).ok()?.pop()?.ok()?;
        let setting = |name: &str| found.get(name)?.value.as_deref();
        let policy = setting("cleanup.policy")?;
        let limit = |name: &str| {
            setting(name)?
                .parse::<i64>()
                .ok()
                .filter(|limit| *limit >= 0 && policy.contains("delete"))
        };
        Some(Cleanup {
            is_compacted: policy.contains("compact"),
            retention_millis: limit("retention.ms"),
            has_size_limit: limit("retention.bytes").is_some(),
        })
    }
}

fn list(
    topic: &str,
    offsets: impl Iterator<Item = (usize, Offset)>,
) -> Result<TopicPartitionList, Code> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(topic, partition as i32)
            .set_offset(offset)
            .map_err(|error| code(&error))?;
    }
    Ok(list)
}

fn fetch(reader: &Client, topic: &str) -> Result<Fetched, Code> {
    let (mut fetched, mut bytes, mut wait) = (Fetched::default(), 0, FETCH_WAIT);
    while fetched.records.len() < FETCH_RECORDS && bytes < FETCH_BYTES {
        match reader.poll(std::mem::take(&mut wait)) {
            None => break,
            Some(Ok(message)) if message.topic() == topic => {
                let record = record(&message);
                let headers = record
                    .headers
                    .iter()
                    .map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len));
                bytes += message.key_len() + message.payload_len() + headers.sum::<usize>();
                fetched.records.push(record);
            }
            Some(Ok(_)) => {}
            Some(Err(KafkaError::PartitionEOF(partition))) => {
                fetched.ended.extend(usize::try_from(partition))
            }
            Some(Err(error)) => match code(&error) {
                // librdkafka gets over these by itself. After any other it may have skipped records.
                Code::GroupAuthorizationFailed
                | Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::OperationTimedOut => {}
                code => return Err(code),
            },
        }
    }
    Ok(fetched)
}

fn record(message: &BorrowedMessage<'_>) -> ConsumedRecord {
    let mut record = ConsumedRecord {
        partition: message.partition().unsigned_abs() as usize,
        offset: message.offset(),
        unix_millis: message.timestamp().to_millis(),
        key: message.key().map(Vec::from),
        value: message.payload().map(Vec::from),
        ..ConsumedRecord::default()
    };
    let Some(headers) = message.headers() else { return record };
    for index in 0..headers.count() {
        // The library panics at a name that is not UTF-8, which only another producer can have written.
        match catch_unwind(AssertUnwindSafe(|| headers.try_get(index))) {
            Ok(Some(header)) => record.headers.push(header.key, header.value),
            _ => record.headers.push("\u{FFFD}", None),
        }
    }
    record
}
