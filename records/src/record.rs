//! What goes to Kafka for one event.

use std::ops::Range;

/// Each header takes this much memory beside its text, here and in the producer.
const HEADER_BYTES: usize = 64;
const BATCH_HEADER_BYTES: usize = 61;

pub struct Record<'a> {
    pub topic: &'a str,
    /// The header is among `headers`.
    pub id: &'a [u8],
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The value is JSON that is yet to be encoded with the schema of this subject.
    pub subject: Option<&'a str>,
    /// Unix milliseconds, or `None` for the present.
    pub timestamp: Option<i64>,
    /// `None` leaves it to the key.
    pub partition: Option<usize>,
    pub headers: &'a Headers,
}

impl Record<'_> {
    /// The memory that it takes.
    pub fn size(&self) -> usize {
        self.bytes() + self.headers.spans.len() * HEADER_BYTES
    }

    /// The size of a batch that holds it alone and uncompressed, which is what `max.message.bytes` applies to.
    pub fn batch_bytes(&self) -> usize {
        let varint = |length: usize| (2 * length + 1).ilog2() as usize / 7 + 1;
        let field =
            |bytes: Option<&[u8]>| bytes.map_or(1, |bytes| varint(bytes.len()) + bytes.len());
        let headers =
            self.headers.iter().map(|(name, value)| field(Some(name.as_bytes())) + field(value));
        // Attributes, the time and the offset within the batch take one byte each.
        let record = 3
            + field(self.key)
            + field(self.value)
            + varint(headers.len())
            + headers.sum::<usize>();
        BATCH_HEADER_BYTES + varint(record) + record
    }

    /// The length of its key, value and headers.
    pub fn bytes(&self) -> usize {
        let fields = [self.key, self.value].map(|field| field.map_or(0, <[u8]>::len));
        fields.iter().sum::<usize>() + self.headers.names.len() + self.headers.values.len()
    }
}

/// How a message names an event.
pub fn name_event(id: &[u8]) -> String {
    format!("the event with id {:?}", String::from_utf8_lossy(&id[..id.len().min(200)]))
}

/// In order, in buffers that are kept from one record to the next.
#[derive(Default)]
pub struct Headers {
    names: String,
    values: Vec<u8>,
    spans: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl Headers {
    pub fn clear(&mut self) {
        self.names.clear();
        self.values.clear();
        self.spans.clear();
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Option<&[u8]>)> {
        self.spans.iter().map(|(name, value)| {
            (&self.names[name.clone()], value.clone().map(|value| &self.values[value]))
        })
    }

    pub fn push(&mut self, name: &str, value: Option<&[u8]>) {
        let (name_start, value_start) = (self.names.len(), self.values.len());
        self.names.push_str(name);
        self.values.extend_from_slice(value.unwrap_or_default());
        let value = value.map(|_| value_start..self.values.len());
        self.spans.push((name_start..self.names.len(), value));
    }
}
