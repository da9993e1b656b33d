//! Decodes, maps, dispatches and counts events with no I/O, and fails if that allocates.

use std::{hint::black_box, time::Instant};

use outbox_crds::{Pipeline, manifest};
use outbox_engine::{
    kafka::{DeliveryError, Dispatcher, RecordQueue},
    standbys::Quorum,
    stats::{DatabaseClock, Deliveries},
    stream::{DecodeOutcome, Decoder},
};
use outbox_records::Record;
use outbox_wire::pgoutput::write;

const TABLE: u32 = 7;
const EVENTS: u64 = if cfg!(debug_assertions) { 1000 } else { 2_000_000 };

#[derive(Default)]
struct Drain {
    last_sequence: usize,
}

impl RecordQueue for Drain {
    fn send(
        &mut self,
        sequence: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), DeliveryError> {
        black_box((partition, record));
        self.last_sequence = sequence;
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        256 << 10
    }
}

fn main() -> anyhow::Result<()> {
    let payload = format!(r#"{{"padding": "{}"}}"#, "x".repeat(470));
    let (names, values): (Vec<_>, Vec<_>) = [
        ("id", Some("0b8f6c1e-52f5-4c1b-9a57-1f0e6f3b7d42")),
        ("aggregate_type", Some("order")),
        ("aggregate_id", Some("order-4711")),
        ("event_type", Some("Created")),
        ("payload", Some(payload.as_str())),
        ("headers", None),
        ("traceparent", Some("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00")),
    ]
    .into_iter()
    .unzip();
    let pipeline = Pipeline::new(&manifest::parse(
        "{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {name: p}, spec: {
           postgres: {uri: {value: x}}, kafka: {bootstrapServers: {value: k}}, outbox: {table: t}}}",
    )?)?;
    let mut decoder = Decoder::new(&pipeline);
    let (mut dispatcher, mut quorum, mut drain) =
        (Dispatcher::default(), Quorum::new(0, None), Drain::default());
    let now = Instant::now();
    let (mut clock, mut deliveries) = (DatabaseClock::default(), Deliveries::default());
    clock.set(0, now, now);
    dispatcher.learn("events.order", Ok(12), now);
    let relation = write::relation(TABLE, &names);
    decoder.feed((&relation, None), &mut quorum, (&mut dispatcher, &mut drain), now)?;
    decoder.stream_as_described(&pipeline.spec.record);

    let transaction = |lsn| [write::begin(lsn), write::commit(lsn + 1)];
    let transactions = Vec::from_iter((0..=EVENTS).map(|number| transaction(2 * number + 1)));
    let insert = write::insert(TABLE, &values);
    let mut run = |transactions: &[[Vec<u8>; 2]]| {
        for [begin, commit] in transactions {
            for message in [begin, &insert, commit] {
                let outcome =
                    decoder.feed((message, None), &mut quorum, (&mut dispatcher, &mut drain), now);
                assert_eq!(outcome, Ok(DecodeOutcome::Taken));
            }
            dispatcher.report(drain.last_sequence, Ok(()), now);
            for receipt in dispatcher.receipts() {
                let latency = receipt.committed.and_then(|time| clock.since(time, now));
                deliveries.add(&receipt, latency);
            }
        }
    };
    // The first sizes the buffers.
    run(&transactions[..1]);
    let began = Instant::now();
    let allocations = allocation_counter::measure(|| run(&transactions[1..])).count_total;
    let nanos = began.elapsed().as_nanos() / u128::from(EVENTS);
    println!("decode and map: {nanos} ns an event, {allocations} allocations in {EVENTS} events");
    assert_eq!((allocations, deliveries.events), (0, EVENTS + 1));
    Ok(())
}
