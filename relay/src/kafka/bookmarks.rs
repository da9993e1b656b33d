//! How Kafka keeps the bookmark: in JSON, as the metadata of a consumer group's offset. The highest offset has the
//! newest bookmark.
//!
//! A transaction files its bookmark under partition 0 of each topic that it wrote. So if Kafka has an event, the
//! bookmark under that event's own topic covers it, and no list of the topics has to be complete.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use outbox_postgres::state::Bookmark;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaResult, RDKafkaErrorCode as Code},
};

use super::producer::{Inbox, code};

/// Past the end of any partition, so that no monitor takes the group for a consumer that lags.
const FIRST_OFFSET: i64 = 1 << 62;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub topic: String,
    pub offset: i64,
    pub bookmark: Option<Bookmark>,
}

/// The settings for a [`consumer`] of `group`.
pub(super) fn settings(producer: &ClientConfig, group: &str) -> ClientConfig {
    let mut settings = producer.clone();
    settings.set("group.id", group).set("enable.auto.commit", "false");
    settings
}

pub(super) fn consumer(settings: &ClientConfig) -> KafkaResult<BaseConsumer<Inbox>> {
    settings.create_with_context(Inbox::default())
}

/// A topic that this relay has not read may have a higher offset than `last`. A bookmark with new records is newer
/// than that topic's, so its offset follows the clock. One that is only committed again must not overtake it.
pub(super) fn next_offset(last: Option<i64>, has_records: bool) -> i64 {
    let next = last.unwrap_or(FIRST_OFFSET).saturating_add(1);
    if has_records { next.max(FIRST_OFFSET + Timestamp::now().as_microsecond()) } else { next }
}

/// What a transaction that wrote `topics` commits.
pub(super) fn offsets(
    topics: &BTreeSet<String>,
    offset: i64,
    bookmark: Option<Bookmark>,
) -> KafkaResult<TopicPartitionList> {
    let (mut offsets, json) = (TopicPartitionList::new(), serde_json::json!(bookmark).to_string());
    for topic in topics {
        let mut element = offsets.add_partition(topic, 0);
        element.set_offset(Offset::Offset(offset))?;
        element.set_metadata(&json);
    }
    Ok(offsets)
}

/// Asks the group's coordinator for the newest bookmark under any of `topics`.
pub(super) fn newest(
    consumer: &BaseConsumer<Inbox>,
    topics: &BTreeSet<String>,
    timeout: Duration,
) -> KafkaResult<Option<Stored>> {
    if topics.is_empty() {
        return Ok(None);
    }
    let mut asked = TopicPartitionList::new();
    for topic in topics {
        asked.add_partition(topic, 0);
    }
    let answer = consumer.committed_offsets(asked, timeout)?;
    let elements = answer.elements();
    newest_of(elements.iter().map(|element| {
        element.error()?;
        Ok(parse(element.topic(), element.offset(), element.metadata()))
    }))
}

/// `None` if there is no offset, or if someone else has set it.
fn parse(topic: &str, offset: Offset, metadata: &str) -> Option<Stored> {
    let Offset::Offset(offset) = offset else { return None };
    Some(Stored { topic: topic.into(), offset, bookmark: serde_json::from_str(metadata).ok()? })
}

/// An error for one topic fails the whole, since that topic may have the newest bookmark.
fn newest_of(
    answers: impl Iterator<Item = KafkaResult<Option<Stored>>>,
) -> KafkaResult<Option<Stored>> {
    let mut found = Vec::new();
    for answer in answers {
        match answer {
            // A topic that was deleted took its offsets with it.
            Err(error) if code(&error) == Code::UnknownTopicOrPartition => {}
            answer => found.extend(answer?),
        }
    }
    Ok(found.into_iter().max_by_key(|stored| stored.offset))
}

#[cfg(test)]
mod tests {
    use rdkafka::error::KafkaError;

    use super::*;

    #[test]
    fn an_error_for_one_topic_is_not_taken_for_no_bookmark() {
        let stored = || parse("a", Offset::Offset(FIRST_OFFSET), "null");
        let beside =
            |code| newest_of([Ok(stored()), Err(KafkaError::OffsetFetch(code))].into_iter());
        for code in [Code::UnstableOffsetCommit, Code::TopicAuthorizationFailed] {
            assert_eq!(beside(code), Err(KafkaError::OffsetFetch(code)));
        }
        assert_eq!(beside(Code::UnknownTopicOrPartition).unwrap().unwrap().topic, "a");
    }

    #[test]
    fn only_new_records_take_a_bookmark_past_one_that_was_not_read() {
        let unread = next_offset(None, true) - 1000;
        let read = Some(unread - 1000);
        assert!(next_offset(read, false) < unread);
        assert!(next_offset(read, true) > unread);
    }

    #[test]
    fn an_offset_that_someone_has_reset_holds_no_bookmark() {
        assert_eq!(parse("a", Offset::Offset(7), ""), None);
    }
}
