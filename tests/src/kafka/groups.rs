//! How far a consumer group has come.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use super::Kafka;
use crate::{DEADLINE, eventually};

impl Kafka {
    /// The group's offset in each partition for which it has committed one.
    pub async fn committed(&self, group: &str, topic: &str) -> Result<BTreeMap<i32, i64>> {
        let mut partitions = TopicPartitionList::new();
        for partition in self.end_offsets(topic).await?.into_keys() {
            partitions.add_partition(topic, partition);
        }
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.bootstrap()).set("group.id", group);
        spawn_blocking(move || {
            let found = config.create::<BaseConsumer>()?.committed_offsets(partitions, DEADLINE)?;
            let elements = found.elements();
            let offsets = elements.iter().filter_map(|element| match element.offset() {
                Offset::Offset(offset) => Some((element.partition(), offset)),
                _ => None,
            });
            Ok(offsets.collect())
        })
        .await?
    }

    /// Waits until the group's offsets have passed every committed record that the topic has now.
    pub async fn consumed(&self, group: &str, topic: &str) -> Result<()> {
        let records = self.read(topic).await?;
        let last: BTreeMap<_, _> =
            records.iter().map(|last| (last.partition, last.offset)).collect();
        eventually(&format!("{group} has consumed {topic}"), DEADLINE, || async {
            let committed = self.committed(group, topic).await?;
            let passed = last.iter().all(|(partition, last)| committed.get(partition) > Some(last));
            ensure!(passed, "it is at {committed:?}, and the last records are {last:?}");
            Ok(())
        })
        .await
    }
}
