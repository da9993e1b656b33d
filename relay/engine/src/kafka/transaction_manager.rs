//! Kafka's transactions. Each one also commits the source offset, as the metadata of a consumer group's offset.
//!
//! A transaction files it under each topic that it wrote. So if Kafka has an event, the source offset under that
//! event's own topic covers it, and no list of the topics has to be complete.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use outbox_model::SourceOffset;

use super::{Dispatcher, transactions::Commit};
use crate::ports::{Clock, Producer, Request, StoredOffset};

/// librdkafka keeps a broker that has left the cluster as the group's coordinator, and waits for it past its own
/// timeout.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// Half of the shortest time for which a broker can be told to keep offsets.
const REFRESH: Duration = Duration::from_secs(30);
/// Past the end of any partition, so that no monitor takes the group for a consumer that lags.
const FIRST_OFFSET: i64 = 1 << 62;

pub(super) enum Outcome {
    Unchanged,
    Committed,
    /// Kafka has a commit that we did not know of.
    Moved(Option<SourceOffset>),
}

enum Answer {
    /// With the topics that Kafka lists.
    Fenced(BTreeSet<String>),
    Offsets(Vec<StoredOffset>),
    Committed {
        topic: Option<String>,
        offset: i64,
    },
}

#[derive(Default)]
pub(super) struct TransactionManager {
    /// Both the transactional id and the group.
    id: String,
    /// The producer has fenced its predecessors.
    has_fenced: bool,
    /// The highest offset of the group that we know of.
    offset: Option<i64>,
    /// A topic that has an offset, under which that is committed again while nothing is sent.
    topic: Option<String>,
    /// The topics whose offsets were read since the producer fenced.
    read_topics: BTreeSet<String>,
    /// Those whose offsets the next record waits for.
    unread_topics: Option<BTreeSet<String>>,
    committed_at: Option<Instant>,
    /// Those of this producer's commits. A request that is under way would hide why Kafka refuses any other.
    committed_topics: BTreeSet<String>,
    /// The offset that was sent ahead of the open transaction's commit.
    early_offset: Option<i64>,
    request: Option<Request<Answer>>,
    /// When the request is given up, if it is a commit. The dispatcher bounds all others.
    deadline: Option<Instant>,
}

impl TransactionManager {
    pub fn new(id: String) -> Self {
        Self { id, ..Self::default() }
    }

    /// Whether the producer has fenced its predecessors, and no offset is still to be read.
    pub fn is_open(&self) -> bool {
        self.has_fenced && self.unread_topics.is_none()
    }

    /// Whether records may go to `topic`. If not, its offset is read first.
    pub fn may_write(&mut self, topic: &str) -> bool {
        self.unread_topics = (!self.read_topics.contains(topic)).then(|| [topic.into()].into());
        self.unread_topics.is_none()
    }

    /// For a new producer, whose transactional id it gives.
    pub fn start_over(&mut self) -> &str {
        (self.has_fenced, self.request, self.unread_topics) = (false, None, None);
        self.read_topics.clear();
        (self.committed_topics, self.early_offset) = Default::default();
        &self.id
    }

    pub fn request_what_is_due(
        &mut self,
        producer: &impl Producer,
        dispatcher: &mut Dispatcher,
        clock: &impl Clock,
    ) {
        if self.request.is_some() {
            return;
        }
        let now = clock.now();
        self.deadline = None;
        if !self.has_fenced {
            dispatcher.deadlines.asked(now);
            return self.await_request(producer.init_transactions(), Answer::Fenced);
        }
        if let Some(topics) = self.unread_topics.clone().filter(|_| dispatcher.is_idle()) {
            dispatcher.deadlines.asked(now);
            return self.await_request(producer.read_offsets(topics), Answer::Offsets);
        }
        if let Some(topic) = &self.topic
            && dispatcher.is_idle()
            && self.committed_at.is_none_or(|at| now - at >= REFRESH)
        {
            dispatcher.refresh_source_offset(topic, now);
        }
        if let Some(commit) = dispatcher.due_commit(now) {
            let fresh = || next_offset(self.offset, commit.has_records, clock.wall_time());
            let offset = self.early_offset.take().unwrap_or_else(fresh);
            let topic = commit.topics.first().cloned();
            // If the commit fails, the producer is replaced.
            self.committed_topics.extend(commit.topics.iter().cloned());
            self.deadline = Some(now + COMMIT_TIMEOUT);
            self.await_request(producer.commit_transaction(offsets(commit, offset)), move |()| {
                Answer::Committed { topic, offset }
            });
        } else if self.early_offset.is_none()
            && let Some(commit) = dispatcher.coming_commit(now)
            && commit.topics.is_subset(&self.committed_topics)
        {
            let offset = next_offset(self.offset, commit.has_records, clock.wall_time());
            self.early_offset = Some(offset);
            producer.send_offsets_early(offsets(commit, offset));
        }
    }

    fn await_request<T: 'static>(
        &mut self,
        request: Request<T>,
        answer: impl FnOnce(T) -> Answer + 'static,
    ) {
        self.request = Some(Box::pin(async move { request.await.map(answer) }));
    }

    /// `None` if nothing is under way. Cancelling it loses nothing.
    pub async fn outcome(&mut self, clock: &impl Clock) -> Option<Result<Outcome, Problem>> {
        let request = self.request.as_mut()?;
        let answer = tokio::select! {
            biased;
            answer = request => answer,
            () = clock.wake_at(self.deadline) => {
                let cause = format!("Kafka did not commit a transaction in {COMMIT_TIMEOUT:?}");
                Err(Problem::new(Reason::KafkaUnreachable, cause))
            }
        };
        self.request = None;
        Some(answer.map(|answer| match answer {
            Answer::Committed { topic, offset } => {
                (self.topic, self.offset, self.committed_at) =
                    (topic, Some(offset), Some(clock.now()));
                Outcome::Committed
            }
            // Only now is the last transaction of the producer before this one settled.
            Answer::Fenced(mut topics) => {
                topics.extend(self.topic.clone());
                (self.has_fenced, self.unread_topics) = (true, Some(topics));
                Outcome::Unchanged
            }
            Answer::Offsets(stored) => self.learn(stored),
        }))
    }

    fn learn(&mut self, stored: Vec<StoredOffset>) -> Outcome {
        let asked = self.unread_topics.take().unwrap_or_default();
        // The known topic may have been deleted, with its offset.
        self.topic.take_if(|topic| asked.contains(topic));
        self.read_topics.extend(asked);
        let Some(newest) = stored.into_iter().max_by_key(|stored| stored.offset) else {
            return Outcome::Unchanged;
        };
        self.topic.get_or_insert(newest.topic);
        if Some(newest.offset) <= self.offset {
            return Outcome::Unchanged;
        }
        self.offset = Some(newest.offset);
        Outcome::Moved(newest.source_offset)
    }
}

fn offsets(Commit { source_offset, topics, .. }: Commit, offset: i64) -> Vec<StoredOffset> {
    topics.into_iter().map(|topic| StoredOffset { topic, offset, source_offset }).collect()
}

/// A topic that this relay has not read may have a higher offset than `last`. A transaction with records is newer
/// than that, so its offset follows the clock. One that only commits the source offset again must not overtake it.
fn next_offset(last: Option<i64>, has_records: bool, now: Timestamp) -> i64 {
    let next = last.unwrap_or(FIRST_OFFSET).saturating_add(1);
    if has_records { next.max(FIRST_OFFSET + now.as_microsecond()) } else { next }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_records_take_an_offset_past_one_that_was_not_read() {
        let now = Timestamp::constant(1000, 0);
        let unread = next_offset(None, true, now) - 1000;
        let read = Some(unread - 1000);
        assert!(next_offset(read, false, now) < unread);
        assert!(next_offset(read, true, now) > unread);
    }
}
