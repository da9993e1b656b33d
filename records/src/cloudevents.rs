//! The headers of CloudEvents 1.0 in Kafka's binary mode, less those that the layout has templates for.

use std::fmt::Write;

use jiff::Timestamp;
use outbox_model::StreamColumn;

use crate::Headers;

const CONTENT_TYPE: &str = "content-type";

pub struct Envelope {
    is_json: bool,
    time: String,
}

impl Envelope {
    /// A value that `is_encoded` with a schema begins with that schema's id, and so is no JSON.
    pub fn new(value: &StreamColumn, is_encoded: bool) -> Self {
        let is_json = !is_encoded && matches!(value.type_name.as_str(), "json" | "jsonb");
        Self { is_json, time: String::new() }
    }

    /// Adds what no other header overrides. The commit time is never `time`, since a re-read would lack it.
    pub fn open(&mut self, headers: &mut Headers, id: &[u8], time: Option<Timestamp>) {
        headers.push("ce_specversion", Some(b"1.0"));
        headers.push("ce_id", Some(id));
        self.time.clear();
        if time.is_some_and(|time| write!(self.time, "{time}").is_ok()) {
            headers.push("ce_time", Some(self.time.as_bytes()));
        }
    }

    /// Adds what any other header overrides, and refuses an event that lacks a required attribute.
    pub fn close(&self, headers: &mut Headers, has_value: bool) -> Result<(), String> {
        if self.is_json && has_value && !headers.iter().any(|(name, _)| name == CONTENT_TYPE) {
            headers.push(CONTENT_TYPE, Some(b"application/json"));
        }
        for required in ["ce_id", "ce_source", "ce_type"] {
            let value =
                headers.iter().find(|(name, _)| *name == required).and_then(|(_, value)| value);
            if !value.is_some_and(|value| !value.is_empty() && str::from_utf8(value).is_ok()) {
                return Err(format!(
                    "is no CloudEvent, since its {required} is NULL, empty or not UTF-8"
                ));
            }
        }
        Ok(())
    }
}
