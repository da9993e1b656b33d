use super::*;

const SECOND: Duration = Duration::from_secs(1);
const LIMIT: Duration = Dispatcher::STALL_OF_REQUEST;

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
    let (key, value, timestamp, partition) = (Some(&b"key"[..]), None, None, None);
    let headers = &Default::default();
    let record = Record { topic, id: b"id", key, value, timestamp, partition, headers };
    dispatcher.offer(Position { commit: Lsn(1), index }, &record, &mut Discard, now).unwrap()
}

#[test]
fn a_held_record_stalls_though_kafka_answers_and_commits_the_bookmark() {
    let (mut dispatcher, start) = (Dispatcher::transactional(None), Instant::now());
    for now in (0..10).map(|seconds| start + seconds * SECOND) {
        assert_eq!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Later);
        dispatcher.asked(now);
        dispatcher.answered();
        dispatcher.refresh_source_offset("b", now);
        dispatcher.committed();
        assert_eq!(dispatcher.stalls_at(), Some(start + LIMIT));
    }
    assert!(dispatcher.stall_cause().contains(r#"the topic "a""#));
}

#[test]
fn a_record_behind_a_refused_one_stalls_until_a_new_producer_takes_it() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    dispatcher.learn("a", Ok(1), now);
    dispatcher.isolate(Position { commit: Lsn(1), index: 1 });
    assert_eq!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Isolated);
    dispatcher.report(0, Err(DeliveryError { reason: Reason::BadEvent, text: String::new() }), now);
    assert!(matches!(offer(&mut dispatcher, 1, "a", now), SendOutcome::Bad(_)));
    assert_eq!(offer(&mut dispatcher, 2, "a", now), SendOutcome::Later);
    dispatcher.start_over();
    assert_eq!(dispatcher.stalls_at(), Some(now + LIMIT));

    dispatcher.learn("a", Ok(1), now);
    assert_eq!(offer(&mut dispatcher, 2, "a", now), SendOutcome::Taken);
    dispatcher.report(1, Ok(()), now);
    assert_eq!(dispatcher.stalls_at(), None);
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
        assert!(dispatcher.stalls_at() > Some(now));
        dispatcher.report(sequence as usize, Ok(()), now);
    }
}

#[test]
fn an_unanswered_request_stalls_with_no_record_waiting() {
    let (mut dispatcher, now) = (Dispatcher::default(), Instant::now());
    dispatcher.asked(now);
    assert_eq!(dispatcher.stalls_at(), Some(now + LIMIT));
    dispatcher.answered();
    assert_eq!(dispatcher.stalls_at(), None);
}
