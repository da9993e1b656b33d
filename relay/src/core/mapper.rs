//! From a row to a Kafka record. Streamed and re-read rows both come through here, so they give the same bytes.

use std::{collections::BTreeMap, fmt, ops::Range};

use outbox_crds::{ID_HEADER, Layout, Part, Problem, RESEND_HEADER, Reason, Template};
use outbox_postgres::Frame;
use serde_json::value::RawValue;

use super::pgoutput::{self, Encoding};

/// Kafka's limit on the name of a topic.
const MAX_TOPIC_BYTES: usize = 249;
/// Each header takes this much memory beside its text, here and in the producer.
const HEADER_BYTES: usize = 64;
/// A larger object of short members would take many times its size.
const MAX_HEADERS_COLUMN_BYTES: usize = 256 << 10;

pub struct Record<'a> {
    pub topic: &'a str,
    pub id: &'a [u8],
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Unix milliseconds, or `None` for the present.
    pub timestamp: Option<i64>,
    headers: &'a Headers,
}

impl Record<'_> {
    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        [(ID_HEADER, self.id)].into_iter().chain(self.headers.iter())
    }

    pub fn size(&self) -> usize {
        let fields =
            [Some(self.id), self.key, self.value].map(|field| field.map_or(0, <[u8]>::len));
        let Headers { names, values, spans } = self.headers;
        fields.iter().sum::<usize>() + names.len() + values.len() + spans.len() * HEADER_BYTES
    }
}

/// How a message names an event.
pub fn name_event(id: &[u8]) -> String {
    format!("the event with id {:?}", String::from_utf8_lossy(&id[..id.len().min(200)]))
}

/// Where a row comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    Stream {
        unix_millis: i64,
    },
    /// `resend` if Kafka may have it already.
    Table {
        resend: bool,
    },
}

#[derive(Clone, Copy)]
struct Source {
    index: usize,
    is_bytea: bool,
}

enum Piece {
    Text(String),
    /// `None` for a column that this row's shape lacks, which reads as NULL.
    Column(Option<Source>),
}

/// Maps rows of one shape. It keeps its buffers, so an ordinary event allocates nothing.
pub struct Mapper {
    topic: Vec<Piece>,
    id: Vec<Piece>,
    key: Option<Vec<Piece>>,
    value: Option<Source>,
    headers: Vec<(String, Vec<Piece>)>,
    headers_column: Option<Source>,
    cells: Vec<Option<Range<usize>>>,
    out: Buffers,
}

#[derive(Default)]
struct Buffers {
    topic: Vec<u8>,
    id: Vec<u8>,
    key: Vec<u8>,
    decoded: Vec<u8>,
    headers: Headers,
}

impl Mapper {
    /// `columns` are the names in a row, each with whether it is `bytea`.
    pub fn new(layout: &Layout, columns: &[(&str, bool)]) -> Result<Self, Problem> {
        // A row written before a header's column was added has none to send.
        let essential = Layout { headers: Vec::new(), headers_column: None, ..layout.clone() };
        essential.require(&columns.iter().map(|(name, _)| *name).collect::<Vec<_>>())?;
        let source = |name: &str| {
            let index = columns.iter().position(|(found, _)| *found == name)?;
            Some(Source { index, is_bytea: columns[index].1 })
        };
        let compile = |template: &Template| {
            let piece = |part: &Part| match part {
                Part::Text(text) => Piece::Text(text.clone()),
                Part::Column(name) => Piece::Column(source(name)),
            };
            template.parts().iter().map(piece).collect()
        };
        Ok(Self {
            topic: compile(&layout.topic),
            id: compile(&layout.id),
            key: layout.key.as_ref().map(compile),
            value: source(&layout.value_column),
            headers: layout
                .headers
                .iter()
                .map(|(name, text)| (name.clone(), compile(text)))
                .collect(),
            headers_column: layout.headers_column.as_deref().and_then(source),
            cells: Vec::new(),
            out: Buffers::default(),
        })
    }

    /// `oversize` is the row's size if `bytes` is only its start. `place` names an event that has no id.
    pub fn map<'a>(
        &'a mut self,
        bytes: &'a [u8],
        oversize: Option<usize>,
        origin: Origin,
        place: impl fmt::Display,
    ) -> Result<Record<'a>, Problem> {
        let (encoding, timestamp, resend) = match origin {
            Origin::Stream { unix_millis } => (Encoding::Tuple, Some(unix_millis), false),
            Origin::Table { resend } => (Encoding::DataRow, None, resend),
        };
        let whole = pgoutput::split(encoding, bytes, &mut self.cells);
        let row = Row { bytes, cells: &self.cells };
        let Buffers { topic, id, key, decoded, headers } = &mut self.out;
        let has_id = row.render(&self.id, id);
        let bad = |why: &str| {
            let event = if has_id { name_event(id) } else { place.to_string() };
            Problem::new(Reason::BadEvent, format!("{event} {why}"))
        };
        if let Some(size) = oversize {
            let limit = Frame::MAX_BYTES >> 20;
            return Err(bad(&format!("is a row of {size} bytes, and the limit is {limit} MiB"))
                .with_remedy(
                    "Delete or shrink the row, drop the slot, and run a recover task if asked.",
                ));
        }
        if !whole {
            return Err(bad("is a malformed row"));
        }
        if !has_id {
            return Err(bad("has no id, since a column of record.id is NULL"));
        }
        if !row.render(&self.topic, topic) {
            return Err(bad("has no topic, since a column of record.topic is NULL"));
        }
        let topic = valid_topic(topic).ok_or_else(|| {
            let name = String::from_utf8_lossy(&topic[..topic.len().min(MAX_TOPIC_BYTES)]);
            bad(&format!("would go to {name:?}, and a topic has 1 to {MAX_TOPIC_BYTES} of a-z, A-Z, 0-9, ., _ and -"))
        })?;

        headers.clear();
        for (name, template) in &self.headers {
            if row.render(template, key) {
                headers.push(name, key);
            }
        }
        if let Some(json) = self.headers_column.and_then(|source| row.value(source, decoded)) {
            if json.len() > MAX_HEADERS_COLUMN_BYTES {
                let limit = MAX_HEADERS_COLUMN_BYTES >> 10;
                return Err(bad(&format!("has more than {limit} KiB in record.headersColumn")));
            }
            headers
                .extend(json)
                .ok_or_else(|| bad("has no JSON object in record.headersColumn"))?;
        }
        if resend {
            headers.push(RESEND_HEADER, b"recovery");
        }
        let has_key = self.key.as_ref().is_some_and(|template| row.render(template, key));
        let value = self.value.and_then(|source| row.value(source, decoded));
        Ok(Record { topic, id, key: has_key.then_some(key), value, timestamp, headers })
    }
}

fn valid_topic(name: &[u8]) -> Option<&str> {
    let legal = name.len() <= MAX_TOPIC_BYTES
        && !matches!(name, b"" | b"." | b"..")
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    str::from_utf8(name).ok().filter(|_| legal)
}

struct Row<'a, 'c> {
    bytes: &'a [u8],
    cells: &'c [Option<Range<usize>>],
}

impl<'a> Row<'a, '_> {
    fn text(&self, source: Source) -> Option<&'a [u8]> {
        self.bytes.get(self.cells.get(source.index)?.clone()?)
    }

    fn append(&self, source: Source, out: &mut Vec<u8>) -> Option<()> {
        let text = self.text(source)?;
        match text.strip_prefix(b"\\x").filter(|_| source.is_bytea) {
            None => out.extend_from_slice(text),
            Some(digits) => {
                let start = out.len();
                out.resize(start + digits.len() / 2, 0);
                hex::decode_to_slice(digits, &mut out[start..]).ok()?;
            }
        }
        Some(())
    }

    /// The value where it lies, unless it has to be decoded.
    fn value<'b>(&self, source: Source, decoded: &'b mut Vec<u8>) -> Option<&'b [u8]>
    where
        'a: 'b,
    {
        if !source.is_bytea {
            return self.text(source);
        }
        decoded.clear();
        self.append(source, decoded).map(|()| &decoded[..])
    }

    /// Gives false if a column of the template is NULL.
    fn render(&self, template: &[Piece], out: &mut Vec<u8>) -> bool {
        out.clear();
        template.iter().all(|piece| match piece {
            Piece::Text(text) => {
                out.extend_from_slice(text.as_bytes());
                true
            }
            Piece::Column(source) => source.and_then(|source| self.append(source, out)).is_some(),
        })
    }
}

#[derive(Default)]
struct Headers {
    names: String,
    values: Vec<u8>,
    spans: Vec<(Range<usize>, Range<usize>)>,
}

impl Headers {
    fn clear(&mut self) {
        self.names.clear();
        self.values.clear();
        self.spans.clear();
    }

    fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.spans
            .iter()
            .map(|(name, value)| (&self.names[name.clone()], &self.values[value.clone()]))
    }

    fn push(&mut self, name: &str, value: &[u8]) {
        let (name_start, value_start) = (self.names.len(), self.values.len());
        self.names.push_str(name);
        self.values.extend_from_slice(value);
        self.spans.push((name_start..self.names.len(), value_start..self.values.len()));
    }

    /// Adds the members of a JSON object: a string as its text, anything else but null as its JSON.
    fn extend(&mut self, json: &[u8]) -> Option<()> {
        let members: Option<BTreeMap<String, &RawValue>> = serde_json::from_slice(json).ok()?;
        let given = self.spans.len();
        for (name, value) in members.into_iter().flatten() {
            let taken = [ID_HEADER, RESEND_HEADER].contains(&name.as_str())
                || self.iter().take(given).any(|(found, _)| found == name);
            if !taken && value.get() != "null" {
                let text = serde_json::from_str::<String>(value.get());
                self.push(&name, text.as_deref().unwrap_or(value.get()).as_bytes());
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLUMNS: [(&str, bool); 6] = [
        ("id", false),
        ("aggregate_type", false),
        ("aggregate_id", false),
        ("payload", true),
        ("event_type", false),
        ("headers", false),
    ];

    fn map(values: [Option<&str>; 6]) -> Result<String, Problem> {
        let layout = Layout::resolve(&Default::default(), |_| true)?;
        let (mut mapper, row) = (Mapper::new(&layout, &COLUMNS)?, pgoutput::write::tuple(&values));
        let record = mapper.map(&row, None, Origin::Stream { unix_millis: 1 }, "event 3")?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers: Vec<_> =
            record.headers().map(|(name, value)| format!("{name}={}", text(value))).collect();
        Ok(format!(
            "{} {:?} {:?} {}",
            record.topic,
            record.key.map(text),
            record.value.map(text),
            headers.join(" ")
        ))
    }

    #[test]
    fn the_headers_column_adds_to_the_given_headers_and_overrides_none() {
        let headers = r#"{"id": "x", "eventType": "y", "a": "b\n", "n": 1.50, "none": null}"#;
        assert_eq!(
            map([
                Some("1"),
                Some("order"),
                Some("k"),
                Some("\\x6869"),
                Some("Paid"),
                Some(headers)
            ])
            .unwrap(),
            "events.order Some(\"k\") Some(\"hi\") id=1 eventType=Paid a=b\n n=1.50"
        );
        assert_eq!(
            map([Some("1"), Some("order"), None, None, None, None]).unwrap(),
            "events.order None None id=1"
        );
    }

    #[test]
    fn a_bad_event_names_itself() {
        let large = format!(r#"{{"a": "{}"}}"#, "x".repeat(MAX_HEADERS_COLUMN_BYTES));
        for (id, kind, headers, cause) in [
            (
                Some("7"),
                Some("order"),
                Some(&*large),
                r#"the event with id "7" has more than 256 KiB"#,
            ),
            (None, Some("order"), None, "event 3 has no id"),
            (Some("7"), None, None, r#"the event with id "7" has no topic"#),
            (Some("7"), Some("a b"), None, r#"the event with id "7" would go to "events.a b""#),
            (Some("7"), Some("order"), Some("[]"), r#"the event with id "7" has no JSON object"#),
        ] {
            let problem = map([id, kind, None, None, None, headers]).unwrap_err();
            assert!(
                problem.reason == Reason::BadEvent && problem.cause.starts_with(cause),
                "{problem}"
            );
        }
    }
}
