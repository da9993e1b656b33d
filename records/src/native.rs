//! The mapping that the fields of `record` describe.

use std::collections::BTreeMap;

use outbox_crds::{ID_HEADER, Problem, RESEND_HEADER, Reason, spec::Format, valid_topic};
use outbox_model::{Row, StreamColumn};
use serde_json::value::RawValue;

use super::{cloudevents::Envelope, time};
use crate::{Headers, Layout, Origin, Part, Record, Template};

/// A larger object of short members would take many times its size.
const MAX_HEADERS_COLUMN_BYTES: usize = 256 << 10;
const MAX_SUBJECT_BYTES: usize = 512;

#[derive(Clone, Copy)]
struct Source {
    index: usize,
    is_bytea: bool,
}

enum Piece {
    Text(String),
    /// `None` for a column that this row's shape lacks, which reads as NULL.
    StreamColumn(Option<Source>),
}

pub struct Native {
    topic: Vec<Piece>,
    id: Vec<Piece>,
    key: Option<Vec<Piece>>,
    value: Option<Source>,
    subject: Option<Vec<Piece>>,
    headers: Vec<(String, Vec<Piece>)>,
    headers_column: Option<Source>,
    timestamp: Option<Source>,
    partition: Option<Source>,
    envelope: Option<Envelope>,
    out: Buffers,
}

#[derive(Default)]
struct Buffers {
    topic: Vec<u8>,
    id: Vec<u8>,
    key: Vec<u8>,
    subject: Vec<u8>,
    decoded: Vec<u8>,
    headers: Headers,
}

impl Native {
    pub fn new(layout: &Layout, columns: &[StreamColumn]) -> Result<Self, Problem> {
        let source = |name: &str| {
            let index = columns.iter().position(|found| found.name == name)?;
            Some(Source { index, is_bytea: columns[index].type_name == "bytea" })
        };
        // Any other column may have been added since the row was written, and reads as NULL.
        let is_lacking = |(field, name): &(&str, &str)| {
            matches!(*field, "topic" | "id" | "key" | "valueColumn") && source(name).is_none()
        };
        if let Some((field, name)) = layout.columns().into_iter().find(is_lacking) {
            let cause = format!("record.{field} needs the column {name:?}, which the event lacks");
            return Err(Problem::new(Reason::ColumnMissing, cause));
        }
        let value = source(&layout.value_column);
        let compile = |template: &Template| {
            let piece = |part: &Part| match part {
                Part::Text(text) => Piece::Text(text.clone()),
                Part::Column(name) => Piece::StreamColumn(source(name)),
            };
            template.parts().iter().map(piece).collect()
        };
        Ok(Self {
            topic: compile(&layout.topic),
            id: compile(&layout.id),
            key: layout.key.as_ref().map(compile),
            value,
            subject: layout.schema.as_ref().map(|(_, subject)| compile(subject)),
            headers: layout
                .headers
                .iter()
                .map(|(name, text)| (name.clone(), compile(text)))
                .collect(),
            headers_column: layout.headers_column.as_deref().and_then(source),
            timestamp: layout.timestamp_column.as_deref().and_then(source),
            partition: layout.partition_column.as_deref().and_then(source),
            envelope: value
                .filter(|_| layout.format == Format::CloudEvents)
                .map(|value| Envelope::new(&columns[value.index], layout.schema.is_some())),
            out: Buffers::default(),
        })
    }

    pub fn shrink(&mut self) {
        self.out = Buffers::default();
    }

    pub fn id(&self, row: Row<'_>) -> Option<Vec<u8>> {
        let mut id = Vec::new();
        render(row, &self.id, &mut id).then_some(id)
    }

    pub fn id_columns(&self) -> Vec<usize> {
        let index = |piece: &Piece| match piece {
            Piece::StreamColumn(source) => source.map(|source| source.index),
            Piece::Text(_) => None,
        };
        self.id.iter().filter_map(index).collect()
    }

    pub fn map<'a>(&'a mut self, row: Row<'a>, origin: Origin) -> Result<Record<'a>, String> {
        let (committed, resend) = origin.parts();
        let Buffers { topic, id, key, subject, decoded, headers } = &mut self.out;
        if !render(row, &self.id, id) {
            return Err("has no id, since a column of record.id is NULL".into());
        }
        if id.is_empty() {
            return Err("has an empty id, so consumers would take it for a repeat".into());
        }
        if !render(row, &self.topic, topic) {
            return Err("has no topic, since a column of record.topic is NULL".into());
        }
        let topic = valid_topic(topic)?;
        let text = |source: Option<Source>| row.text(source?.index);
        let time = text(self.timestamp).map(time::parse).transpose()?.flatten();
        // Kafka takes no negative timestamp, and librdkafka reads 0 as the present.
        let timestamp =
            time.map(|time| time.as_millisecond()).filter(|millis| *millis > 0).or(committed);
        let partition = text(self.partition).map(partition).transpose()?;

        headers.clear();
        headers.push(ID_HEADER, Some(id));
        if let Some(envelope) = &mut self.envelope {
            envelope.open(headers, id, time);
        }
        for (name, template) in &self.headers {
            if render(row, template, key) {
                headers.push(name, Some(key));
            }
        }
        if let Some(json) = self.headers_column.and_then(|source| value(row, source, decoded)) {
            if json.len() > MAX_HEADERS_COLUMN_BYTES {
                let limit = MAX_HEADERS_COLUMN_BYTES >> 10;
                return Err(format!("has more than {limit} KiB in record.headersColumn"));
            }
            add_members(headers, json).ok_or("has no JSON object in record.headersColumn")?;
        }
        if let Some(envelope) = &self.envelope {
            envelope.close(headers, text(self.value).is_some())?;
        }
        if let Some(why) = resend {
            headers.push(RESEND_HEADER, Some(why.as_bytes()));
        }
        let has_key = self.key.as_ref().is_some_and(|template| render(row, template, key));
        let value = self.value.and_then(|source| value(row, source, decoded));
        let key = has_key.then_some(&key[..]);
        // A tombstone needs no schema.
        let template = self.subject.as_ref().filter(|_| value.is_some());
        let subject =
            template.map(|template| render_subject(row, template, subject)).transpose()?;
        Ok(Record { topic, id, key, value, subject, timestamp, partition, headers })
    }
}

fn append<'a>(row: Row<'a>, source: Source, out: &mut Vec<u8>) -> Option<()> {
    let text = row.text(source.index)?;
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
fn value<'a, 'b>(row: Row<'a>, source: Source, decoded: &'b mut Vec<u8>) -> Option<&'b [u8]>
where
    'a: 'b,
{
    if !source.is_bytea {
        return row.text(source.index);
    }
    decoded.clear();
    append(row, source, decoded).map(|()| &decoded[..])
}

/// Gives false if a column of the template is NULL.
fn render<'a>(row: Row<'a>, template: &[Piece], out: &mut Vec<u8>) -> bool {
    out.clear();
    template.iter().all(|piece| match piece {
        Piece::Text(text) => {
            out.extend_from_slice(text.as_bytes());
            true
        }
        Piece::StreamColumn(source) => source.and_then(|source| append(row, source, out)).is_some(),
    })
}

fn render_subject<'a>(
    row: Row<'_>,
    template: &[Piece],
    out: &'a mut Vec<u8>,
) -> Result<&'a str, String> {
    if !render(row, template, out) {
        return Err("has no subject, since a column of record.schema.subject is NULL".into());
    }
    // In a URL, the dots would lead to another path.
    let is_valid = out.len() <= MAX_SUBJECT_BYTES
        && !matches!(&out[..], b"" | b"." | b"..")
        && !out.iter().any(u8::is_ascii_control);
    str::from_utf8(out).ok().filter(|_| is_valid).ok_or_else(|| {
        format!("has no valid subject, which is 1 to {MAX_SUBJECT_BYTES} bytes of text with no control character")
    })
}

fn partition(text: &[u8]) -> Result<usize, &'static str> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    number.ok_or("has no whole number from 0 up in record.kafkaPartitionColumn")
}

/// Adds the members of a JSON object: a string as its text, anything else but null as its JSON.
fn add_members(headers: &mut Headers, json: &[u8]) -> Option<()> {
    let members: Option<BTreeMap<String, &RawValue>> = serde_json::from_slice(json).ok()?;
    let given = headers.iter().len();
    for (name, value) in members.into_iter().flatten() {
        let taken =
            name == RESEND_HEADER || headers.iter().take(given).any(|(found, _)| found == name);
        if !taken && value.get() != "null" {
            let text = serde_json::from_str::<String>(value.get());
            headers.push(&name, Some(text.as_deref().unwrap_or(value.get()).as_bytes()));
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use outbox_wire::pgoutput;

    const COLUMNS: [&str; 6] =
        ["id", "aggregate_type", "aggregate_id", "payload", "event_type", "headers"];

    fn map(values: [Option<&str>; 6]) -> Result<String, String> {
        let columns = COLUMNS.map(|name| StreamColumn {
            name: name.into(),
            type_name: if name == "payload" { "bytea" } else { "text" }.into(),
            modifier: -1,
        });
        let layout = Layout::resolve(&Default::default(), |_| true).unwrap();
        let mut mapper = Native::new(&layout, &columns).unwrap();
        let (bytes, mut cells) = (pgoutput::write::tuple(&values), Vec::new());
        pgoutput::split(pgoutput::Encoding::Tuple, &bytes, &mut cells);
        let row = Row { bytes: &bytes, cells: &cells };
        let record = mapper.map(row, Origin::Stream { unix_millis: 1, may_repeat: false })?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers: Vec<_> = record
            .headers
            .iter()
            .map(|(name, value)| format!("{name}={}", text(value.unwrap())))
            .collect();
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
    fn a_bad_event_says_why() {
        let large = format!(r#"{{"a": "{}"}}"#, "x".repeat(MAX_HEADERS_COLUMN_BYTES));
        for (id, kind, headers, cause) in [
            (Some("7"), Some("order"), Some(&*large), "has more than 256 KiB"),
            (None, Some("order"), None, "has no id"),
            (Some("7"), None, None, "has no topic"),
            (Some("7"), Some("a b"), None, r#"would go to "events.a b""#),
            (Some("7"), Some("order"), Some("[]"), "has no JSON object"),
        ] {
            let why = map([id, kind, None, None, None, headers]).unwrap_err();
            assert!(why.starts_with(cause), "{why}");
        }
    }
}
