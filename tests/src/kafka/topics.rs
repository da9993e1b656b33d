//! Creating and reading topics, always through the direct listener.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use super::Kafka;
use crate::process::run_with_input;
use crate::scenario::backlog_deadline;
use crate::{DEADLINE, eventually, tools, unique};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// A record as a consumer sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// In the order sent.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    /// The key, if there is one and it is UTF-8.
    pub fn key_text(&self) -> Option<&str> {
        str::from_utf8(self.key.as_deref()?).ok()
    }

    /// The value, if there is one and it is UTF-8.
    pub fn value_text(&self) -> Option<&str> {
        str::from_utf8(self.value.as_deref()?).ok()
    }

    pub fn json(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(self.value.as_deref().context("the record has no value")?)?)
    }

    /// The last header of this name, as Java's `lastHeader` has it, if it is UTF-8.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().rfind(|(key, _)| key == name)?;
        str::from_utf8(value.as_deref()?).ok()
    }

    fn from_message(message: &BorrowedMessage<'_>) -> Self {
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Self {
            partition: message.partition(),
            offset: message.offset(),
            timestamp_ms: message.timestamp().to_millis(),
            key: message.key().map(Vec::from),
            value: message.payload().map(Vec::from),
            headers: headers
                .map(|header| (header.key.into(), header.value.map(Vec::from)))
                .collect(),
        }
    }
}

impl Kafka {
    /// Creates a topic, and waits until each partition has its leader.
    pub async fn create_topic(
        &self,
        topic: &str,
        partitions: i32,
        config: &[(&str, &str)],
    ) -> Result<()> {
        let mut request = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1));
        request.config = config.to_vec();
        for outcome in self.admin()?.create_topics([&request], &AdminOptions::new()).await? {
            outcome.map_err(|(topic, code)| anyhow!("creating {topic}: {code}"))?;
        }
        self.until_partitions(topic, partitions.try_into()?).await
    }

    /// Replaces a topic's configuration with this one setting.
    pub async fn configure_topic(&self, topic: &str, name: &str, value: &str) -> Result<()> {
        let request = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(name, value);
        for outcome in self.admin()?.alter_configs([&request], &AdminOptions::new()).await? {
            outcome.map_err(|(_, code)| anyhow!("configuring {topic}: {code}"))?;
        }
        // The controller answers before the broker has heard of the change.
        eventually(&format!("{topic} has {name}={value}"), DEADLINE, || async {
            let found = self.topic_setting(topic, name).await?;
            ensure!(found.as_deref() == Some(value), "it has {found:?}");
            Ok(())
        })
        .await
    }

    /// One setting of a topic.
    pub async fn topic_setting(&self, topic: &str, name: &str) -> Result<Option<String>> {
        let resource = ResourceSpecifier::Topic(topic);
        let found = self.admin()?.describe_configs([&resource], &AdminOptions::new()).await?.pop();
        Ok(found.context("no answer")??.get(name).and_then(|entry| entry.value.clone()))
    }

    /// Deletes a topic, and waits until it is gone.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        for outcome in self.admin()?.delete_topics(&[topic], &AdminOptions::new()).await? {
            outcome.map_err(|(topic, code)| anyhow!("deleting {topic}: {code}"))?;
        }
        self.until_partitions(topic, 0).await
    }

    /// Removes every record that the topic has, as retention would.
    pub async fn purge(&self, topic: &str) -> Result<()> {
        let mut ends = TopicPartitionList::new();
        for (partition, end) in self.end_offsets(topic).await? {
            ends.add_partition_offset(topic, partition, Offset::Offset(end))?;
        }
        let purged = self.admin()?.delete_records(&ends, &AdminOptions::new()).await?;
        Ok(purged.elements().iter().try_for_each(|partition| partition.error())?)
    }

    /// Each partition's end offset. Empty if the topic does not exist.
    pub async fn end_offsets(&self, topic: &str) -> Result<BTreeMap<i32, i64>> {
        self.query(topic, |config, topic| end_offsets(&config.create()?, topic)).await
    }

    /// The sum of the end offsets: the number of records, unless transactions wrote them.
    pub async fn count(&self, topic: &str) -> Result<usize> {
        Ok(self.end_offsets(topic).await?.values().sum::<i64>().try_into()?)
    }

    /// Every committed record up to the present end, by partition and then offset.
    /// Empty if the topic does not exist.
    pub async fn read(&self, topic: &str) -> Result<Vec<Record>> {
        self.query(topic, read).await
    }

    /// Waits until the topic has at least `count` records, and returns all that it has.
    pub async fn wait_for(&self, topic: &str, count: usize) -> Result<Vec<Record>> {
        eventually(&format!("{topic} has {count} records"), backlog_deadline(), || async {
            let offsets = self.count(topic).await?;
            ensure!(offsets >= count, "it has {offsets}");
            let records = self.read(topic).await?;
            ensure!(records.len() >= count, "it has {} that are committed", records.len());
            Ok(records)
        })
        .await
    }

    /// A group's committed offset in a topic's first partition.
    pub async fn group_offset(&self, group: &str, topic: &str) -> Result<Option<i64>> {
        let consumer: BaseConsumer =
            client_config(self.broker.address()).set("group.id", group).create()?;
        let mut asked = TopicPartitionList::new();
        asked.add_partition(topic, 0);
        spawn_blocking(move || {
            let found = consumer.committed_offsets(asked, REQUEST_TIMEOUT)?;
            Ok(found.elements()[0].offset().to_raw().filter(|offset| *offset >= 0))
        })
        .await?
    }

    /// Where Kafka's own Java producer puts each key, found by sending them to a new topic.
    /// A key may hold no tab or line break.
    pub async fn java_partitions(
        &self,
        keys: &[String],
        partitions: i32,
    ) -> Result<HashMap<String, i32>> {
        let topic = unique("java");
        self.create_topic(&topic, partitions, &[]).await?;
        let mut producer = tools::kafka().await?;
        producer
            .args(["-Dfile.encoding=UTF-8", "org.apache.kafka.tools.ConsoleProducer"])
            .args(["--bootstrap-server", &self.bootstrap(), "--topic", &topic])
            .args(["--reader-property", "parse.key=true"]);
        let lines: String = keys.iter().map(|key| format!("{key}\t-\n")).collect();
        run_with_input(&mut producer, &lines).await?;
        let records = self.wait_for(&topic, keys.len()).await?;
        let place = |record: &Record| Some((record.key_text()?.to_owned(), record.partition));
        records.iter().map(place).collect::<Option<_>>().context("a record has no key")
    }

    pub(super) fn admin(&self) -> Result<AdminClient<DefaultClientContext>> {
        Ok(client_config(self.broker.address()).create()?)
    }

    async fn until_partitions(&self, topic: &str, count: usize) -> Result<()> {
        eventually(&format!("{topic} has {count} partitions"), DEADLINE, || async {
            let found = self.end_offsets(topic).await?.len();
            ensure!(found == count, "it has {found}");
            Ok(())
        })
        .await
    }

    /// Runs a blocking query, again if it fails: a topic's leader comes a moment after the topic.
    async fn query<T: Send + 'static>(
        &self,
        topic: &str,
        query: fn(ClientConfig, &str) -> Result<T>,
    ) -> Result<T> {
        eventually(&format!("{topic} can be read"), 2 * DEADLINE, || {
            let (config, topic) = (client_config(self.broker.address()), topic.to_owned());
            async move { spawn_blocking(move || query(config, &topic)).await? }
        })
        .await
    }
}

pub(super) async fn answers(address: SocketAddr) -> Result<()> {
    // Cheaper than a client, and with no backoff of its own.
    tokio::net::TcpStream::connect(address).await?;
    spawn_blocking(move || {
        let consumer: BaseConsumer = client_config(address).create()?;
        let metadata = consumer.fetch_metadata(None, REQUEST_TIMEOUT)?;
        ensure!(!metadata.brokers().is_empty(), "the broker is still fenced");
        Ok(())
    })
    .await?
}

fn client_config(address: SocketAddr) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", address.to_string())
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false");
    config
}

fn end_offsets(consumer: &BaseConsumer, topic: &str) -> Result<BTreeMap<i32, i64>> {
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
    let found = metadata.topics().first().context("the metadata names no topic")?;
    match found.error().map(RDKafkaErrorCode::from) {
        None | Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {}
        Some(code) => return Err(code.into()),
    }
    let end = |id| Ok((id, consumer.fetch_watermarks(topic, id, REQUEST_TIMEOUT)?.1));
    found.partitions().iter().map(|partition| end(partition.id())).collect()
}

fn read(mut config: ClientConfig, topic: &str) -> Result<Vec<Record>> {
    let consumer: BaseConsumer = config
        .set("group.id", "outbox-tests")
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_committed")
        .set("fetch.wait.max.ms", "10")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    let mut unread = end_offsets(&consumer, topic)?;
    unread.retain(|_, end| *end > 0);
    let mut assignment = TopicPartitionList::new();
    for &partition in unread.keys() {
        assignment.add_partition_offset(topic, partition, Offset::Beginning)?;
    }
    consumer.assign(&assignment)?;

    let mut records = Vec::new();
    while !unread.is_empty() {
        match consumer.poll(REQUEST_TIMEOUT).context("the broker sent nothing")? {
            Ok(message) => match unread.get(&message.partition()) {
                Some(&end) if message.offset() < end => {
                    records.push(Record::from_message(&message))
                }
                _ => drop(unread.remove(&message.partition())),
            },
            Err(KafkaError::PartitionEOF(partition)) => drop(unread.remove(&partition)),
            Err(error) => return Err(error.into()),
        }
    }
    records.sort_by_key(|record| (record.partition, record.offset));
    Ok(records)
}
