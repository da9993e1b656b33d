//! Notices when a topic that the pipeline wrote to is deleted, replaced or truncated. It reads offsets, and no record.

use std::{collections::BTreeMap, convert::Infallible, ops::Bound, time::Duration};

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use outbox_model::verify::{Loss, Marks, Witness};

use super::{SKEW, command, database_time, history};
use crate::{
    leader::Leader,
    ports::{Broker, Clock, Consumer, Environment, Seek, VerifyStore},
};

const PERIOD: Duration = Duration::from_secs(10);
/// Where there are more topics, they take turns.
const TOPICS_PER_ROUND: usize = 10;

pub async fn run<E: Environment>(leader: &Leader<'_, E>) -> Infallible {
    // Another leader may have dealt with a loss since an earlier term.
    leader.relay.stats.lock().written.topics.clear();
    loop {
        let Err(problem) = watch(leader).await;
        tracing::debug!("the topics cannot be watched at present: {problem}");
        leader.clock.sleep(PERIOD).await;
    }
}

async fn watch<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    let Leader { relay, session, clock, store, .. } = leader;
    store.verify_obstacle().await?.map_or(Ok(()), Err)?;
    history::note_mapping(leader).await?;
    let mut topics = BTreeMap::from_iter(
        store.written_topics().await?.into_iter().map(|it| (it.topic, it.marks)),
    );
    let (consumer, mut last) =
        (relay.environment.broker(&session.secrets)?.consumer(), String::new());
    loop {
        clock.sleep(PERIOD).await;
        for name in relay.stats.lock().written.topics.keys() {
            if !topics.contains_key(name) {
                topics.insert(name.clone(), Marks::default());
            }
        }
        let later = topics.range::<str, _>((Bound::Excluded(&*last), Bound::Unbounded));
        let turn = later.chain(&topics).take(TOPICS_PER_ROUND.min(topics.len()));
        for (name, stored) in
            Vec::from_iter(turn.map(|(name, marks)| (name.clone(), marks.clone())))
        {
            last.clone_from(&name);
            let (marks, why) = match look_twice(leader, &consumer, &name, &stored).await {
                Ok(seen) => seen,
                Err(problem) if problem.reason == Reason::KafkaDenied => continue,
                Err(problem) => {
                    tracing::debug!(
                        topic = name,
                        "its offsets cannot be read at present: {problem}"
                    );
                    break;
                }
            };
            let loss = match why {
                Some(why) => Some(loss(leader, &name, why).await?),
                None => None,
            };
            if loss.is_some() || marks != stored {
                store.store_topic(&name, &marks, loss.as_ref()).await?;
            }
            if loss.is_some() {
                relay.stats.lock().written.topics.remove(&name);
                relay.environment.request_maintenance();
            }
            topics.insert(name, marks);
        }
    }
}

async fn loss<E: Environment>(
    leader: &Leader<'_, E>,
    topic: &str,
    why: &str,
) -> Result<Loss, Problem> {
    let command = command(leader.relay, Timestamp::UNIX_EPOCH);
    let problem = Problem::new(
        Reason::TopicLost,
        format!("the topic {topic:?} {why}, so it lacks events that were sent"),
    )
    .with_remedy(format!("Events that verify calls unknowable need a replay. To send the others that the table still has, run: {command} --repair"));
    Ok(Loss { problem, noticed_at: database_time(leader).await? })
}

/// A broker that has just started, or just lost a partition, may be behind for a moment.
async fn look_twice<E: Environment>(
    leader: &Leader<'_, E>,
    consumer: &impl Consumer,
    topic: &str,
    stored: &Marks,
) -> Result<(Marks, Option<&'static str>), Problem> {
    let seen = look(leader, consumer, topic, stored).await?;
    if seen.1.is_none() {
        return Ok(seen);
    }
    leader.clock.sleep(Duration::from_secs(2)).await;
    look(leader, consumer, topic, stored).await
}

/// Gives the topic's marks as they are now, and what has befallen it if it belies the `stored` ones.
async fn look<E: Environment>(
    leader: &Leader<'_, E>,
    consumer: &impl Consumer,
    topic: &str,
    stored: &Marks,
) -> Result<(Marks, Option<&'static str>), Problem> {
    let (mut known, mut has_gone_back) = (stored.clone(), false);
    if let Some(written) = leader.relay.stats.lock().written.topics.get(topic) {
        has_gone_back = written.has_gone_back;
        for (partition, end) in written.ends().enumerate() {
            known.ends.resize(known.ends.len().max(partition + 1), 0);
            known.ends[partition] = known.ends[partition].max(end);
        }
    }
    if known.ends.is_empty() {
        return Ok((known, None));
    }
    let now = leader.clock.wall_time().as_millisecond();
    let then = known.witness.as_ref().map_or(now, |witness| witness.unix_millis);
    let [starts, ends, since_then, since_now] = consumer
        .offsets(topic, [Seek::Start, Seek::End, Seek::Time(then), Seek::Time(now)])
        .await?;
    let mut why = belies(&known, &ends, &since_then).or(has_gone_back.then_some(REPLACED));
    let mut marks = Marks { was_empty: starts == ends, ..known.clone() };
    if why.is_some() || ends != stored.ends {
        let offsets = since_now.iter().zip(&ends).map(|(first, end)| *first.min(end)).collect();
        (marks.witness, marks.written_at, marks.ends) =
            (Some(Witness { unix_millis: now, offsets }), now, ends);
    }
    // A timestamp from a column may have expired at once.
    let record = &leader.pipeline.spec.record;
    let is_dated = record.timestamp_column.is_some()
        || record.debezium.iter().flatten().any(|it| it.0.ends_with(".timestamp"));
    let may_be_old = ends_rose_after_a_pause(stored, &marks, now);
    if why.is_none() && marks.was_empty && !known.was_empty && !is_dated && !may_be_old {
        let is_young = |millis: i64| now - marks.written_at + 10 * SKEW < millis / 2;
        let cleanup = consumer
            .cleanup(topic)
            .await?
            .filter(|cleanup| !cleanup.has_size_limit && !cleanup.is_compacted);
        why = cleanup
            .filter(|it| it.retention_millis.is_none_or(is_young))
            .map(|_| "was emptied before its retention ran out");
    }
    Ok((marks, why))
}

/// Then nobody knows when the last record was written: no relay may have been watching.
fn ends_rose_after_a_pause(stored: &Marks, marks: &Marks, now: i64) -> bool {
    marks.ends != stored.ends && stored.written_at > 0 && now - stored.written_at > 10 * SKEW
}

const REPLACED: &str = "was replaced or truncated";

/// `since_then` is the present answer to the question of the witness.
fn belies(known: &Marks, ends: &[i64], since_then: &[i64]) -> Option<&'static str> {
    let is_below = |now: &[i64], then: &[i64]| now.iter().zip(then).any(|(now, then)| now < then);
    if known.ends.iter().all(|end| *end == 0) {
        None
    } else if ends.is_empty() {
        Some("was deleted")
    } else {
        let is_refilled =
            known.witness.as_ref().is_some_and(|witness| is_below(since_then, &witness.offsets));
        (ends.len() < known.ends.len() || is_below(ends, &known.ends) || is_refilled)
            .then_some(REPLACED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_that_grows_or_expires_is_intact_and_one_that_was_filled_again_is_not() {
        const NONE: i64 = i64::MAX;
        let witness = Some(Witness { unix_millis: 1, offsets: vec![10, 5] });
        let known = Marks { ends: vec![10, 5], witness, ..Marks::default() };
        let is_lost = |ends: &[i64], since_then: &[i64]| belies(&known, ends, since_then).is_some();
        assert!(!is_lost(&[10, 5], &[NONE, NONE]));
        assert!(!is_lost(&[90, 5, 3], &[40, NONE, 0]));
        assert!(is_lost(&[], &[]));
        assert!(is_lost(&[90], &[40]));
        assert!(is_lost(&[10, 4], &[NONE, NONE]));
        assert!(is_lost(&[90, 90], &[0, 0]));
    }
}
