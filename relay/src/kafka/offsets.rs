//! How Kafka keeps a source offset: in JSON, as the metadata of a consumer group's offset under partition 0.

use std::{collections::BTreeSet, time::Duration};

use outbox_engine::ports::StoredOffset;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaResult, RDKafkaErrorCode as Code},
};

use super::{
    clients::{Clients, give_token},
    context::{ProducerContext, code},
};

pub(super) fn consumer(
    clients: &Clients,
    group: &str,
) -> KafkaResult<BaseConsumer<ProducerContext>> {
    let consumer = clients.create(&[("group.id", group), ("enable.auto.commit", "false")]);
    consumer.inspect(|consumer: &BaseConsumer<_>| give_token(consumer.client()))
}

/// What a transaction commits.
pub(super) fn list(stored: &[StoredOffset]) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for StoredOffset { topic, offset, source_offset } in stored {
        let mut element = list.add_partition(topic, 0);
        element.set_offset(Offset::Offset(*offset))?;
        element.set_metadata(serde_json::json!(source_offset).to_string());
    }
    Ok(list)
}

/// Asks the group's coordinator for the offsets under `topics`.
pub(super) fn read(
    consumer: &BaseConsumer<ProducerContext>,
    topics: &BTreeSet<String>,
    timeout: Duration,
) -> KafkaResult<Vec<StoredOffset>> {
    if topics.is_empty() {
        return Ok(Vec::new());
    }
    let mut asked = TopicPartitionList::new();
    for topic in topics {
        asked.add_partition(topic, 0);
    }
    let answer = consumer.committed_offsets(asked, timeout)?;
    let elements = answer.elements();
    collect(elements.iter().map(|element| {
        element.error()?;
        Ok(parse(element.topic(), element.offset(), element.metadata()))
    }))
}

/// `None` if there is no offset, or if someone else has set it.
fn parse(topic: &str, offset: Offset, metadata: &str) -> Option<StoredOffset> {
    let Offset::Offset(offset) = offset else { return None };
    Some(StoredOffset {
        topic: topic.into(),
        offset,
        source_offset: serde_json::from_str(metadata).ok()?,
    })
}

/// An error for one topic fails the whole, since that topic may have the newest source offset.
fn collect(
    answers: impl Iterator<Item = KafkaResult<Option<StoredOffset>>>,
) -> KafkaResult<Vec<StoredOffset>> {
    let mut found = Vec::new();
    for answer in answers {
        match answer {
            // A topic that was deleted took its offsets with it.
            Err(error) if code(&error) == Code::UnknownTopicOrPartition => {}
            answer => found.extend(answer?),
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use rdkafka::error::KafkaError;

    use super::*;

    #[test]
    fn an_error_for_one_topic_is_not_taken_for_no_offset() {
        let stored = || parse("a", Offset::Offset(7), "null");
        let beside = |code| collect([Ok(stored()), Err(KafkaError::OffsetFetch(code))].into_iter());
        for code in [Code::UnstableOffsetCommit, Code::TopicAuthorizationFailed] {
            assert_eq!(beside(code), Err(KafkaError::OffsetFetch(code)));
        }
        assert_eq!(beside(Code::UnknownTopicOrPartition).unwrap()[0].topic, "a");
    }

    #[test]
    fn an_offset_that_someone_has_reset_holds_no_source_offset() {
        assert_eq!(parse("a", Offset::Offset(7), ""), None);
    }
}
