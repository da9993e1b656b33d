use std::time::Duration;

use outbox_crds::Reason;
use outbox_records::Record;
use outbox_wire::pgoutput::write::*;

use super::*;
use crate::{kafka::DeliveryError, leader::checkpoints::tests::pipeline};

const TABLE: u32 = 7;

impl RecordQueue for Vec<String> {
    fn send(&mut self, _: usize, _: usize, record: &Record<'_>) -> Result<(), DeliveryError> {
        self.push(String::from_utf8_lossy(record.id).into());
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        1000
    }
}

fn decoder() -> Decoder {
    Decoder::new(&pipeline("table: t"))
}

/// The decoder with a producer that only remembers. Sequence numbers count the records sent, from 0.
struct Rig {
    decoder: Decoder,
    dispatcher: Dispatcher,
    sent: Vec<String>,
}

impl Rig {
    fn new() -> Self {
        let mut rig =
            Self { decoder: decoder(), dispatcher: Dispatcher::default(), sent: Vec::new() };
        rig.reconnect();
        rig
    }

    fn reconnect(&mut self) {
        self.decoder = decoder();
        self.dispatcher.start_over(Instant::now());
        self.dispatcher.learn("events.order", Ok(1), Instant::now());
        self.feed(relation(TABLE, &["id", "aggregate_type", "aggregate_id", "payload"]));
        self.decoder.stream_as_described(&RecordSpec::default());
    }

    fn feed(&mut self, data: Vec<u8>) -> DecodeOutcome {
        let (quorum, sink) = (&mut Quorum::new(0, None), (&mut self.dispatcher, &mut self.sent));
        self.decoder.feed((&data, None), quorum, sink, Instant::now()).unwrap()
    }

    fn event(&mut self, id: &str) -> DecodeOutcome {
        self.feed(insert(TABLE, &[Some(id), Some("order"), Some("key"), None]))
    }

    fn transaction(&mut self, lsn: u64, id: &str) {
        assert_eq!(
            [self.feed(begin(lsn)), self.event(id), self.feed(commit(lsn + 1))],
            [DecodeOutcome::Taken, DecodeOutcome::Taken, DecodeOutcome::Taken]
        );
    }

    fn report(&mut self, sequence: usize, accepted: bool) -> u64 {
        let refusal = DeliveryError {
            is_hang_up: false,
            objection: Some(crate::kafka::Objection::Other),
            reason: Reason::DeliveryFailed,
            text: "too large".into(),
        };
        self.dispatcher.report(sequence, accepted.then_some(()).ok_or(refusal), Instant::now());
        self.dispatcher.delivered().0
    }
}

#[test]
fn a_position_is_delivered_only_when_all_before_it_is() {
    let mut rig = Rig::new();
    rig.transaction(10, "a");
    assert_eq!(rig.report(0, true), 11);
    rig.transaction(20, "b");
    rig.transaction(30, "c");
    rig.feed(keepalive(40));
    assert_eq!(rig.report(2, true), 20);
    assert_eq!(rig.report(1, true), 40);
}

#[test]
fn a_keepalive_within_a_transaction_passes_nothing_and_other_tables_are_left_out() {
    let mut rig = Rig::new();
    rig.decoder.settle(TABLE + 1, Relation::Ignored { is_steady: true });
    for message in [begin(10), insert(TABLE + 1, &[]), keepalive(50)] {
        rig.feed(message);
    }
    assert_eq!((rig.dispatcher.delivered(), rig.sent.len()), (Lsn(10), 0));
}

#[test]
fn a_repeat_does_not_take_back_how_far_events_were_sent() {
    let (mut rig, at) = (Rig::new(), |commit| Some(SentLsn { timeline: 0, commit: Lsn(commit) }));
    rig.transaction(10, "a");
    let after = [None, at(5), at(20)].map(|known| rig.decoder.sent_lsn(known));
    assert_eq!(after, [at(10), at(10), at(20)]);
}

#[test]
fn a_new_partition_gets_one_record_before_any_more() {
    let mut rig = Rig::new();
    rig.feed(begin(10));
    assert_eq!(
        [rig.event("a"), rig.event("b")],
        [DecodeOutcome::Taken, DecodeOutcome::AwaitsKafka]
    );
    rig.report(0, true);
    assert_eq!([rig.event("b"), rig.event("c")], [DecodeOutcome::Taken, DecodeOutcome::Taken]);
}

#[test]
fn a_refused_batch_is_sent_singly_from_where_kafka_stopped_and_names_its_culprit() {
    let mut rig = Rig::new();
    rig.feed(begin(10));
    rig.event("a");
    rig.report(0, true);
    assert_eq!(
        [rig.event("b"), rig.event("c"), rig.event("d")],
        [DecodeOutcome::Taken, DecodeOutcome::Taken, DecodeOutcome::Taken]
    );
    rig.report(1, false);
    rig.report(2, false);
    assert_eq!(rig.dispatcher.failure().unwrap().reason, Reason::DeliveryFailed);

    rig.reconnect();
    rig.feed(begin(10));
    assert_eq!(
        [rig.event("a"), rig.event("b")],
        [DecodeOutcome::Taken, DecodeOutcome::AwaitsKafka]
    );
    rig.report(4, true);
    assert_eq!(
        [rig.event("b"), rig.event("c")],
        [DecodeOutcome::Taken, DecodeOutcome::AwaitsKafka]
    );
    assert_eq!(rig.report(5, false), 10);
    let DecodeOutcome::Bad(letter) = rig.event("c") else { panic!("it was not refused") };
    assert!(letter.reason.starts_with(r#"the event with id "c" was refused"#), "{letter:?}");
    assert_eq!(rig.event("d"), DecodeOutcome::AwaitsKafka);
    assert_eq!(rig.sent, ["a", "b", "c", "d", "b", "c"]);
}

fn with_source_offset(commit: u64, xid: u32) -> Rig {
    let mut rig = Rig::new();
    rig.dispatcher = Dispatcher::transactional(None);
    rig.reconnect();
    let (commit, unix_millis) = (Lsn(commit), 946_684_800_000);
    rig.decoder.skipping_to =
        Some(SourceOffset { commit, xid, unix_millis, index: 1, prefix: 0, letter: None });
    rig
}

#[test]
fn what_is_skipped_is_delivered_only_once_the_source_offset_has_appeared_and_what_is_sent_once_committed()
 {
    let mut rig = with_source_offset(20, 0);
    rig.transaction(10, "a");
    rig.feed(keepalive(20));
    assert_eq!(rig.dispatcher.delivered(), Lsn(0));
    rig.feed(begin(20));
    assert_eq!(
        [rig.event("b"), rig.event("c"), rig.feed(commit(21))]
            .map(|outcome| outcome == DecodeOutcome::Taken),
        [true; 3]
    );
    assert_eq!((rig.report(0, true), &rig.sent[..]), (20, &["c".to_owned()][..]));
    let due = rig.dispatcher.due_commit(Instant::now() + Duration::from_secs(1)).unwrap();
    assert_eq!(due.source_offset.map(|last| (last.commit, last.index)), Some((Lsn(20), 2)));
    rig.dispatcher.committed();
    assert_eq!(rig.dispatcher.delivered(), Lsn(21));
}

#[test]
fn a_source_offset_that_counted_other_messages_skips_nothing_of_its_transaction() {
    let mut rig = with_source_offset(20, 0);
    rig.decoder.skipping_to.as_mut().unwrap().prefix = 7;
    rig.transaction(10, "a");
    rig.transaction(20, "b");
    assert_eq!(rig.sent, ["b"]);
}

#[test]
fn a_source_offset_of_another_history_is_found_out() {
    for (xid, next) in [(7, begin(20)), (0, begin(21)), (0, keepalive(21))] {
        let mut rig = with_source_offset(20, xid);
        rig.transaction(10, "a");
        assert_eq!((rig.feed(next), rig.dispatcher.delivered()), (DecodeOutcome::Diverged, Lsn(0)));
    }
}

#[test]
fn a_stream_that_is_to_end_sends_nothing_past_that_even_of_the_source_offsets_transaction() {
    let mut rig = with_source_offset(20, 0);
    rig.decoder.end_at(Some(Lsn(5)));
    rig.transaction(10, "a");
    assert_eq!((rig.feed(begin(20)), rig.dispatcher.delivered()), (DecodeOutcome::Ended, Lsn(5)));
    assert!(rig.sent.is_empty());
}

#[test]
fn one_record_that_is_never_acknowledged_is_a_stall_whatever_passes_it() {
    let mut rig = Rig::new();
    rig.transaction(10, "a");
    rig.report(0, true);
    for lsn in [20, 30] {
        rig.transaction(lsn, "b");
    }
    let later = Instant::now() + Duration::from_secs(20);
    rig.dispatcher.report(2, Ok(()), later);
    assert!(rig.dispatcher.deadlines.stalls_at(false).unwrap() < later);
    rig.dispatcher.report(1, Ok(()), later);
    assert_eq!(rig.dispatcher.deadlines.stalls_at(false), None);
}

#[test]
fn a_stream_that_is_to_end_passes_nothing_beyond_that_by_a_keepalive() {
    let mut rig = Rig::new();
    rig.decoder.end_at(Some(Lsn(15)));
    assert_eq!(
        (rig.feed(keepalive(40)), rig.dispatcher.delivered()),
        (DecodeOutcome::Ended, Lsn(15))
    );
}

#[test]
fn nothing_is_skipped_by_a_count_that_has_an_event_of_a_waiting_table_in_it() {
    let mut rig = with_source_offset(0, 0);
    let introduce = relation(TABLE, &["id", "aggregate_type", "aggregate_id", "payload"]);
    rig.decoder = Decoder::new(&pipeline("tables: [t]"));
    rig.feed(introduce);
    rig.decoder.stream_as_described(&RecordSpec::default());
    rig.decoder.settle(8, Relation::Waiting { table: 8, passed: 0, limit: 0 });
    rig.feed(begin(10));
    let steady = rig.decoder.source().unwrap().prefix;
    assert_eq!(rig.feed(insert(8, &[])), DecodeOutcome::Waits { relation: 8, table: 8, passed: 0 });
    rig.decoder.pass_over(8);
    assert_eq!(
        [rig.feed(insert(8, &[])), rig.event("a")],
        [DecodeOutcome::Taken, DecodeOutcome::Taken]
    );
    let last = rig.decoder.source().unwrap();
    assert_eq!((last.index, last.prefix, rig.decoder.unsteady), (2, !steady, Some(Lsn(10))));
}
