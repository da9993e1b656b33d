//! The W3C trace context. OpenTelemetry's global propagator does nothing until one is installed,
//! and the usual one would bring its whole SDK.

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::Record;

/// `traceparent` and `tracestate` of the current `tracing` span, or else of OpenTelemetry's own.
pub(crate) fn current() -> Option<(String, String)> {
    let contexts = [Span::current().context(), Context::current()];
    let mut spans = contexts.iter().map(|context| context.span().span_context().clone());
    let span = spans.find(SpanContext::is_valid)?;
    let sampled = u8::from(span.is_sampled());
    let parent = format!("00-{}-{}-{sampled:02x}", span.trace_id(), span.span_id());
    Some((parent, span.trace_state().header()))
}

/// A span for handling `record`, as a child of the span that wrote it.
pub(crate) fn span(record: &Record) -> Span {
    let span = tracing::info_span!(
        "process",
        otel.kind = "consumer",
        topic = record.topic(),
        partition = record.partition(),
        offset = record.offset(),
    );
    let header = |name| str::from_utf8(record.header(name)?).ok();
    let state = header("tracestate").unwrap_or_default();
    if let Some(parent) = header("traceparent").and_then(|parent| parse(parent, state)) {
        // This fails where the application exports no traces.
        let _ = span.set_parent(Context::new().with_remote_span_context(parent));
    }
    span
}

fn parse(parent: &str, state: &str) -> Option<SpanContext> {
    let mut fields = parent.split('-');
    let mut field = |digits| {
        let is_hex =
            |text: &str| text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let text = fields.next().filter(|text| text.len() == digits && is_hex(text))?;
        u128::from_str_radix(text, 16).ok()
    };
    let (version, trace, span, flags) = (field(2)?, field(32)?, field(16)?, field(2)?);
    // Only a later version may have more fields.
    if version == 0xff || version == 0 && fields.next().is_some() {
        return None;
    }
    let (span, flags) =
        (u64::try_from(span).ok()?, TraceFlags::default().with_sampled(flags & 1 == 1));
    let state = state.parse().unwrap_or_default();
    Some(SpanContext::new(trace.into(), span.into(), flags, true, state))
        .filter(SpanContext::is_valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "00-000000000000000000000000000000ab-00000000000000cd-01";

    #[test]
    fn a_context_is_written_as_it_was_read() {
        assert_eq!(current(), None);
        for parent in [PARENT, &PARENT.replace("-01", "-00")] {
            let span = parse(parent, "a=1,b=2").unwrap();
            let _current = Context::new().with_remote_span_context(span).attach();
            assert_eq!(current(), Some((parent.into(), "a=1,b=2".into())));
        }
    }

    #[test]
    fn a_malformed_parent_is_ignored() {
        let changes =
            [("ab", "00"), ("ab", "AB"), ("ab", "é"), ("cd", "c"), ("-01", ""), ("-01", "-01-x")];
        for (from, to) in changes {
            assert_eq!(parse(&PARENT.replace(from, to), ""), None, "{from} to {to}");
        }
        assert_eq!(parse(&PARENT.replacen("00", "ff", 1), ""), None);
        assert!(parse(&format!("01{}-x", &PARENT[2..]), "not a state").is_some());
    }
}
