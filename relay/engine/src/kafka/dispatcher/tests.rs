use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const LIMIT: Duration = deadlines::STALL_OF_REQUEST;

struct Discard;

impl RecordQueue for Discard {
    fn send(&mut self, _: usize, _: usize, _: &Record<'_>) -> Result<(), DeliveryError> {
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        1000
    }
}

fn offer(
    dispatcher: &mut Dispatcher,
    index: u64,
    topic: &str,
    now: Instant,
) -> SendOutcome<String> {
    try_offer(dispatcher, index, topic, now).unwrap()
}

fn try_offer(
    dispatcher: &mut Dispatcher,
    index: u64,
    topic: &str,
    now: Instant,
) -> Result<SendOutcome<String>, Problem> {
    let (key, value, timestamp, partition) = (Some(&b"key"[..]), None, None, None);
    let headers = &Default::default();
    let record =
        Record { topic, id: b"id", key, value, subject: None, timestamp, partition, headers };
    dispatcher.offer(Position { commit: Lsn(1), index }, &record, &mut Discard, now)
}

#[test]
fn a_held_record_stalls_though_kafka_answers_and_commits_the_bookmark() {
    let (mut dispatcher, start) = (Dispatcher::transactional(None), Instant::now());
    for now in (0..10).map(|seconds| start + seconds * SECOND) {
        assert_eq!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Later);
        dispatcher.deadlines.asked(now);
        dispatcher.deadlines.answered();
        dispatcher.refresh_source_offset("b", now);
        dispatcher.committed();
        assert_eq!(dispatcher.deadlines.stalls_at(false), Some(start + LIMIT));
    }
    assert!(dispatcher.stall_cause().contains(r#"the topic "a""#));
}

#[test]
fn a_record_behind_a_refused_one_stalls_until_a_new_producer_takes_it() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    dispatcher.learn("a", Ok(1), now);
    dispatcher.isolate(Position { commit: Lsn(1), index: 1 });
    assert_eq!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Isolated);
    dispatcher.report(0, refusal(Objection::Other), now);
    assert!(matches!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Bad(_)));
    assert_eq!(offer(&mut dispatcher, 2, "a", now), SendOutcome::Later);
    dispatcher.start_over(now);
    assert_eq!(dispatcher.deadlines.stalls_at(false), Some(now + LIMIT));

    dispatcher.learn("a", Ok(1), now);
    assert_eq!(offer(&mut dispatcher, 2, "a", now), SendOutcome::Isolated);
    dispatcher.report(1, Ok(()), now);
    assert_eq!(dispatcher.deadlines.stalls_at(false), None);
}

#[test]
fn a_record_may_be_held_for_as_long_as_those_before_it_are_acknowledged() {
    let (mut dispatcher, start) = (Dispatcher::default(), Instant::now());
    dispatcher.learn("a", Ok(1), start);
    assert_eq!(offer(&mut dispatcher, 1, "a", start), SendOutcome::Taken);
    dispatcher.report(0, Ok(()), start);
    for index in 2..12 {
        assert_eq!(offer(&mut dispatcher, index, "a", start), SendOutcome::Taken);
    }
    dispatcher.isolate(Position { commit: Lsn(1), index: 12 });
    assert_eq!(offer(&mut dispatcher, 12, "a", start), SendOutcome::Later);
    for sequence in 1..=10 {
        let now = start + 4 * sequence * SECOND;
        assert!(dispatcher.deadlines.stalls_at(false) > Some(now));
        dispatcher.report(sequence as usize, Ok(()), now);
    }
}

#[test]
fn an_unanswered_request_stalls_with_no_record_waiting() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    dispatcher.deadlines.asked(now);
    assert_eq!(dispatcher.deadlines.stalls_at(false), Some(now + LIMIT));
    dispatcher.deadlines.answered();
    assert_eq!(dispatcher.deadlines.stalls_at(false), None);
}

fn refusal(objection: Objection) -> Result<(), DeliveryError> {
    Err(DeliveryError {
        is_hang_up: false,
        objection: Some(objection),
        reason: Reason::DeliveryFailed,
        text: String::new(),
    })
}

#[test]
fn what_was_acknowledged_behind_a_stuck_record_is_not_sent_again() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    for (index, topic) in [(1, "sick"), (2, "healthy")] {
        dispatcher.learn(topic, Ok(1), now);
        assert_eq!(offer(&mut dispatcher, index, topic, now), SendOutcome::Taken);
    }
    dispatcher.report(1, Ok(()), now);
    assert!(dispatcher.stall_cause().contains(r#""sick""#));
    dispatcher.fail_at_oldest(Problem::new(Reason::KafkaUnreachable, ""));
    dispatcher.start_over(now);

    dispatcher.learn("sick", Ok(1), now);
    assert_eq!(offer(&mut dispatcher, 1, "sick", now), SendOutcome::Later);
    assert!(dispatcher.needs_new_producer() && dispatcher.needs().gives_up);
    assert_eq!(offer(&mut dispatcher, 2, "healthy", now), SendOutcome::Taken);
    assert!(dispatcher.is_idle());
}

#[test]
fn a_topic_that_refuses_every_event_is_at_fault_itself() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    dispatcher.learn("a", Ok(1), now);
    offer(&mut dispatcher, 1, "a", now);
    dispatcher.report(0, refusal(Objection::Size), now);
    dispatcher.start_over(now);
    dispatcher.learn("a", Ok(1), now);
    dispatcher.learn_limits(
        "a",
        Some(TopicLimits { max_bytes: Some(1), ..Default::default() }),
        now,
        0,
    );
    // To try one event again does not count.
    for index in (1..=100).chain([100; 5]) {
        assert!(matches!(offer(&mut dispatcher, index, "a", now), SendOutcome::Bad(_)));
    }
    assert_eq!(
        try_offer(&mut dispatcher, 101, "a", now).unwrap_err().reason,
        Reason::TopicRefusesEvents
    );
}
