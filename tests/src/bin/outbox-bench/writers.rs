//! The least that any relay could take: the writer itself sends each record, straight after its commit.

use std::{sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result};
use outbox_tests::{DEADLINE, unique};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DefaultProducerContext, Producer as _, ThreadedProducer},
};

use crate::rig::{PADDING, Rig};

type Producer = ThreadedProducer<DefaultProducerContext>;

/// Sends the record of the event with this id.
pub type Produce = Box<dyn Fn(&str) -> Result<()>>;

fn settings(rig: &Rig<'_>) -> Result<ClientConfig> {
    let mut settings = ClientConfig::new();
    settings
        .set("bootstrap.servers", &rig.bench.tls.bootstrap)
        .set("security.protocol", "ssl")
        .set("ssl.ca.pem", rig.bench.tls.authority.certificate()?)
        .set("enable.idempotence", "true")
        .set("retry.backoff.ms", "5")
        .set("linger.ms", "0");
    Ok(settings)
}

fn send(producer: &Producer, topic: &str, id: &str) -> Result<()> {
    let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
    let value = [b'x'; PADDING as usize];
    let record = BaseRecord::to(topic).key(id).payload(&value).headers(headers);
    Ok(producer.send(record).map_err(|(error, _)| error)?)
}

pub fn plain(rig: &Rig<'_>) -> Result<Produce> {
    let (producer, topic) = (settings(rig)?.create()?, rig.outbox.topic());
    Ok(Box::new(move |id| send(&producer, &topic, id)))
}

/// In Kafka transactions that also commit an offset, as those of `ExactlyOnce` do.
pub fn transactional(rig: &Rig<'_>) -> Result<Produce> {
    let (name, topic) = (unique("writer"), rig.outbox.topic());
    let consumer: BaseConsumer = settings(rig)?.set("group.id", &name).create()?;
    let producer: Producer = settings(rig)?.set("transactional.id", &name).create()?;
    let (sender, ids) = mpsc::channel::<String>();
    let work = move || -> Result<()> {
        let group = consumer.group_metadata().context("no group")?;
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(&topic, 0, Offset::Offset(0))?;
        producer.init_transactions(DEADLINE)?;
        for first in &ids {
            producer.begin_transaction()?;
            [first]
                .into_iter()
                .chain(ids.try_iter())
                .try_for_each(|id| send(&producer, &topic, &id))?;
            producer.send_offsets_to_transaction(&offsets, &group, DEADLINE)?;
            // The commit's own flush would sleep for 100 ms.
            while producer.flush(Duration::from_millis(1)).is_err() {}
            producer.commit_transaction(DEADLINE)?;
        }
        Ok(())
    };
    thread::spawn(move || {
        work().inspect_err(|error| eprintln!("the writer's transaction: {error}"))
    });
    Ok(Box::new(move |id| Ok(sender.send(id.into())?)))
}
