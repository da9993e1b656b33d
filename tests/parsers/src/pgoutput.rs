//! Replication messages and pgoutput, through the decoder as far as the producer. The input is messages
//! with [`BETWEEN`] between them.

use std::time::{Duration, Instant};

use outbox_crds::{Pipeline, Problem, manifest};
use outbox_engine::{
    kafka::{DeliveryError, Dispatcher, RecordQueue},
    standbys::Quorum,
    stream::{DecodeOutcome, Decoder},
};
use outbox_records::Record;
use outbox_wire::FixedBuffer;

use crate::{Parser, uncounted};

pub const PARSER: Parser =
    Parser { name: "pgoutput", examples, read, memory: |input| (32 << 10) + 64 * input.len() };

const BETWEEN: u8 = 0xFE;

thread_local! {
    static PIPELINE: Pipeline = uncounted(|| {
        let text = "{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {name: p}, spec: {
            postgres: {uri: {value: x}}, kafka: {bootstrapServers: {value: k}},
            outbox: {table: s.t, messagePrefix: outbox}}}";
        Pipeline::new(&manifest::parse(text).unwrap()).unwrap()
    });
}

fn examples() -> Vec<Vec<u8>> {
    let change = |parts: &[&[u8]]| [&b"w"[..], &[0; 24], &parts.concat()].concat();
    let sized = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let (mut columns, mut values) = (Vec::new(), Vec::new());
    for (name, kind, value) in [
        ("id", 20_u32, "1"),
        ("aggregate_type", 25, "order"),
        ("aggregate_id", 9000, "k"),
        ("payload", 17, "\\x7b7d"),
        ("headers", 3802, r#"{"a": "b"}"#),
    ] {
        columns.extend([b"\0", name.as_bytes(), b"\0", &kind.to_be_bytes(), &[0xFF; 4]].concat());
        values.extend([&b"t"[..], &sized(value)].concat());
    }
    let content = r#"{"id": 1, "aggregate_type": "order", "aggregate_id": "k\n", "payload": [1]}"#;
    let row = [
        change(&[b"Y\0\0\x23\x28s\0text\0"]),
        change(&[b"R\0\0\0\x07s\0t\0d\0\x05", &columns]),
        change(&[b"I\0\0\0\x07N\0\x05", &values]),
    ];
    let message = change(&[b"M\x01", &[0; 8], b"outbox\0", &sized(content)]);
    let transaction = |changes: Vec<u8>| {
        let (begin, commit) = (change(&[b"B", &[1; 20]]), change(&[b"C", &[2; 25]]));
        [begin, changes, commit, [&b"k"[..], &[3; 17]].concat()].join(&BETWEEN)
    };
    vec![transaction(row.join(&BETWEEN)), transaction(message)]
}

/// Keeps the tickets of the records that it is yet to acknowledge.
pub struct Producer(pub Vec<usize>);

impl RecordQueue for Producer {
    fn send(
        &mut self,
        sequence: usize,
        _: usize,
        record: &Record<'_>,
    ) -> Result<(), DeliveryError> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        assert!((1..250).contains(&record.topic.len()) && record.topic.bytes().all(is_legal));
        assert_eq!(record.headers.iter().next().map(|(name, _)| name), Some("id"));
        self.0.push(sequence);
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        100
    }
}

impl Producer {
    /// Answers as a Kafka that takes everything. The dispatcher must be waiting for something.
    pub fn answer(&mut self, dispatcher: &mut Dispatcher, now: Instant) {
        match dispatcher.wanted_topic().map(String::from) {
            Some(topic) => dispatcher.learn(&topic, Ok(2), now),
            None => assert!(!self.0.is_empty(), "an event waits for nothing"),
        }
        self.0.drain(..).for_each(|sequence| dispatcher.report(sequence, Ok(()), now));
    }
}

fn read(input: &[u8]) -> bool {
    stream(input.split(|byte| *byte == BETWEEN)).is_ok()
}

fn stream<'a>(messages: impl Iterator<Item = &'a [u8]>) -> Result<(), Problem> {
    let mut decoder = PIPELINE.with(Decoder::new);
    decoder.reads.fixed_buffer = Some(FixedBuffer { bytes: 200_000, round_trip: Duration::ZERO });
    let (mut dispatcher, mut producer) = (Dispatcher::default(), Producer(Vec::new()));
    let (mut quorum, now) = (Quorum::new(0, None), Instant::now());
    for data in messages {
        while decoder.feed((data, None), &mut quorum, (&mut dispatcher, &mut producer), now)?
            == DecodeOutcome::AwaitsKafka
        {
            producer.answer(&mut dispatcher, now);
        }
        PIPELINE.with(|pipeline| decoder.stream_as_described(&pipeline.spec.record));
        decoder.reads.reads_at();
        assert!(dispatcher.delivered() <= decoder.received);
    }
    Ok(())
}
