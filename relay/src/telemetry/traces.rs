//! Follows each sampled event from the producer to its acknowledgement. Nothing here ever waits: an event that
//! finds no place in the exporter's queue has no span.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use opentelemetry::trace::{SpanId, TraceId};
use outbox_crds::RESEND_HEADER;
use outbox_records::Record;
use tokio::sync::mpsc::{OwnedPermit, Sender};

/// The least that W3C asks to be passed on. A longer `tracestate` stays out of the span.
const MAX_STATE_BYTES: usize = 512;
const MAX_ID_BYTES: usize = 200;

/// All that a span says of its record.
pub(super) struct Sent {
    pub parent: (TraceId, SpanId),
    pub state: String,
    pub topic: String,
    pub partition: usize,
    pub id: String,
    pub value_bytes: usize,
}

pub(super) struct Span {
    pub sent: Sent,
    pub start: SystemTime,
    pub end: SystemTime,
}

#[derive(Clone)]
pub struct Tracer {
    pub(super) queue: Sender<Span>,
    /// How many events found no place in it.
    pub(super) missed: Arc<AtomicU64>,
}

/// The sampled records of one producer, by sequence number. Each holds its place in the queue, so one limit bounds them all.
pub struct Traces {
    tracer: Option<Tracer>,
    open: HashMap<usize, (OwnedPermit<Span>, Sent)>,
}

impl Traces {
    pub fn new(tracer: Option<Tracer>) -> Self {
        Self { tracer, open: HashMap::new() }
    }

    pub fn begin(&mut self, sequence: usize, partition: usize, record: &Record<'_>) {
        let Some(tracer) = &self.tracer else { return };
        let header = |wanted: &str| record.headers.iter().find(|(name, _)| *name == wanted)?.1;
        let Some(parent) = header("traceparent").and_then(sampled) else { return };
        // It has no commit time, and a large recovery would fill the queue for nothing.
        if header(RESEND_HEADER).is_some() {
            return;
        }
        let Ok(place) = tracer.queue.clone().try_reserve_owned() else {
            tracer.missed.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let state = header("tracestate").filter(|state| state.len() <= MAX_STATE_BYTES);
        let sent = Sent {
            parent,
            state: state.and_then(|state| str::from_utf8(state).ok()).unwrap_or_default().into(),
            topic: record.topic.into(),
            partition,
            id: String::from_utf8_lossy(&record.id[..record.id.len().min(MAX_ID_BYTES)]).into(),
            value_bytes: record.value.map_or(0, <[u8]>::len),
        };
        self.open.insert(sequence, (place, sent));
    }

    /// `latency` is the seconds since the commit. An event with no commit time has no span.
    pub fn end(&mut self, sequence: usize, latency: Option<f64>, now: impl FnOnce() -> SystemTime) {
        if !self.open.is_empty()
            && let Some((place, sent)) = self.open.remove(&sequence)
            && let Some(Ok(latency)) = latency.map(Duration::try_from_secs_f64)
            && let end = now()
            && let Some(start) = end.checked_sub(latency)
        {
            place.send(Span { sent, start, end });
        }
    }
}

/// The ids in a W3C `traceparent`, if it is valid and sampled.
fn sampled(header: &[u8]) -> Option<(TraceId, SpanId)> {
    fn field<const N: usize>(digits: Option<&[u8]>) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let digits = digits.filter(|digits| !digits.iter().any(u8::is_ascii_uppercase))?;
        hex::decode_to_slice(digits, &mut bytes).ok().map(|()| bytes)
    }
    let mut fields = header.split(|byte| *byte == b'-');
    let [version] = field(fields.next())?;
    let trace = TraceId::from_bytes(field(fields.next())?);
    let span = SpanId::from_bytes(field(fields.next())?);
    let [flags] = field(fields.next())?;
    // Only a later version may have more fields.
    let is_known = version != 0xff && (version > 0 || fields.next().is_none());
    let has_ids = trace != TraceId::INVALID && span != SpanId::INVALID;
    (is_known && has_ids && flags & 1 == 1).then_some((trace, span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_is_not_sampled_allocates_nothing() {
        let (queue, _spans) = tokio::sync::mpsc::channel(1);
        let mut traces = Traces::new(Some(Tracer { queue, missed: Arc::default() }));
        let mut headers = outbox_records::Headers::default();
        headers
            .push("traceparent", Some(b"00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00"));
        let (key, value, timestamp, partition) = (None, None, None, None);
        let record = Record {
            topic: "t",
            id: b"",
            key,
            value,
            subject: None,
            timestamp,
            partition,
            headers: &headers,
        };
        let allocations = allocation_counter::measure(|| {
            traces.begin(0, 0, &record);
            traces.end(0, Some(0.1), SystemTime::now);
        });
        assert_eq!(allocations.count_total, 0);
    }

    #[test]
    fn only_a_valid_parent_that_is_sampled_is_followed() {
        let parent = "00-000000000000000000000000000000ab-00000000000000cd-01";
        for valid in [parent.into(), parent.replace("-01", "-03"), format!("01{}-x", &parent[2..])]
        {
            let ids = (TraceId::from(0xab), SpanId::from(0xcd));
            assert_eq!(sampled(valid.as_bytes()), Some(ids), "{valid}");
        }
        for (from, to) in [
            ("-01", "-02"),
            ("-01", ""),
            ("-01", "-01-x"),
            ("00-", "ff-"),
            ("ab", "00"),
            ("ab", "AB"),
            ("ab", "é"),
            ("cd", "00"),
            ("cd", "c"),
        ] {
            assert_eq!(sampled(parent.replace(from, to).as_bytes()), None, "{from} to {to}");
        }
    }
}
