//! A record as a handler sees it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};

use crate::Error;

/// A Kafka record that has an `id` header.
#[derive(Clone, Debug)]
pub struct Record {
    id: Vec<u8>,
    message: OwnedMessage,
}

impl Record {
    pub(crate) fn new(message: OwnedMessage) -> Result<Self, Error> {
        let (topic, partition, offset) =
            (message.topic().into(), message.partition(), message.offset());
        // rdkafka has no other way to say that a name is not UTF-8.
        let read_all = || message.headers().map(|headers| headers.iter().for_each(drop));
        if catch_unwind(AssertUnwindSafe(read_all)).is_err() {
            return Err(Error::UnreadableHeader { topic, partition, offset });
        }
        let id = header(&message, "id").ok_or(Error::MissingId { topic, partition, offset })?;
        Ok(Self { id: id.into(), message })
    }

    /// The `id` header, which every repeat of the event shares.
    pub fn id(&self) -> &[u8] {
        &self.id
    }

    /// By default, the aggregate's id.
    pub fn key(&self) -> Option<&[u8]> {
        self.message.key()
    }

    /// The payload. A tombstone has none.
    pub fn value(&self) -> Option<&[u8]> {
        self.message.payload()
    }

    /// The first header of this name, such as `eventType`.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        header(&self.message, name)
    }

    /// The topic that it came from.
    pub fn topic(&self) -> &str {
        self.message.topic()
    }

    /// Its partition of that topic.
    pub fn partition(&self) -> i32 {
        self.message.partition()
    }

    /// Its offset in that partition.
    pub fn offset(&self) -> i64 {
        self.message.offset()
    }
}

fn header<'a>(message: &'a OwnedMessage, name: &str) -> Option<&'a [u8]> {
    message.headers()?.iter().find(|header| header.key == name)?.value
}
