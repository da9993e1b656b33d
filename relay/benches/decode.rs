//! Decodes, maps, dispatches and counts unsampled events with tracing on and no I/O, and fails if that allocates.

#[expect(unused, reason = "the core is private to the relay, and this uses a part of it")]
#[path = "../src/core/mod.rs"]
mod core;
#[expect(unused, reason = "no span is exported here")]
#[path = "../src/telemetry/traces.rs"]
mod traces;

use std::{
    hint::black_box,
    time::{Instant, SystemTime},
};

use outbox_crds::{TableName, spec::RecordSpec};

use crate::{
    core::{
        Clock, Decoder, Dispatcher, Fed, Quorum, Record, Refusal, Sink, Tally, pgoutput::write,
    },
    traces::{Tracer, Traces},
};

const TABLE: u32 = 7;
const EVENTS: u64 = if cfg!(debug_assertions) { 1000 } else { 2_000_000 };

#[derive(Default)]
struct Drain {
    last_ticket: usize,
    traces: Traces,
}

impl Sink for Drain {
    fn send(
        &mut self,
        ticket: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), Refusal> {
        self.traces.begin(ticket, partition, black_box(record));
        self.last_ticket = ticket;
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
    let table = TableName::parse("outbox").map_err(anyhow::Error::msg)?;
    let mut decoder = Decoder::new(RecordSpec::default(), Some(table), [TABLE]);
    let (mut dispatcher, mut quorum, mut drain) =
        (Dispatcher::default(), Quorum::new(0, None), Drain::default());
    let (queue, _spans) = tokio::sync::mpsc::channel(1);
    drain.traces.tracer = Some(Tracer { queue, missed: Default::default() });
    let (now, wall_time) = (Instant::now(), SystemTime::now());
    let (mut clock, mut tally) = (Clock::default(), Tally::default());
    clock.set(0, now, now);
    dispatcher.learn("events.order", Ok(12), now);
    let relation = write::relation(TABLE, &names);
    decoder.feed((&relation, None), &mut quorum, (&mut dispatcher, &mut drain), now)?;
    decoder.describe(None);

    let transaction = |lsn| [write::begin(lsn), write::commit(lsn + 1)];
    let transactions = Vec::from_iter((0..=EVENTS).map(|number| transaction(2 * number + 1)));
    let insert = write::insert(TABLE, &values);
    let mut run = |transactions: &[[Vec<u8>; 2]]| {
        for [begin, commit] in transactions {
            for message in [begin, &insert, commit] {
                let fed =
                    decoder.feed((message, None), &mut quorum, (&mut dispatcher, &mut drain), now);
                assert_eq!(fed, Ok(Fed::Taken));
            }
            dispatcher.report(drain.last_ticket, Ok(()), now);
            for receipt in dispatcher.receipts() {
                let latency = receipt.committed.and_then(|time| clock.since(time, now));
                tally.add(&receipt, latency);
                drain.traces.end(receipt.ticket, latency, wall_time);
            }
        }
    };
    // The first sizes the buffers.
    run(&transactions[..1]);
    let began = Instant::now();
    let allocations = allocation_counter::measure(|| run(&transactions[1..])).count_total;
    let nanos = began.elapsed().as_nanos() / u128::from(EVENTS);
    println!("decode and map: {nanos} ns an event, {allocations} allocations in {EVENTS} events");
    assert_eq!((allocations, tally.events), (0, EVENTS + 1));
    Ok(())
}
