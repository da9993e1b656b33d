//! With `record.schema`, which records hold the JSON of their rows.
//!
//! A row's digest is that of its JSON, so no new version changes it. A record counts as that JSON once the row, encoded
//! with the schema that the record names, has given its very bytes.

use std::{collections::BTreeMap, rc::Rc};

use outbox_crds::{Problem, spec::RecordSpec};
use outbox_records::Record;
use outbox_schemas::{Encoder, Output, Schema};

use super::digest::Digest;
use crate::{ports::SchemaRegistry, schemas};

/// They take 13 MB.
const MAX_RECORDS: usize = 1 << 19;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Framed {
    id: u64,
    content: u32,
    schema: u32,
    /// The content of its row, once that has given these bytes.
    row: Option<u32>,
}

#[derive(Default)]
pub struct Encodings {
    /// In order and with no repeats, but while records are added.
    records: Vec<Framed>,
    /// `None` for an id that no record of ours can carry.
    schemas: BTreeMap<u32, Option<Rc<Schema>>>,
    buffer: Output,
}

impl Encodings {
    /// Gives false if there is no room.
    pub fn add_record(&mut self, Digest { id, content, .. }: Digest, schema: u32) -> bool {
        if self.records.len() == MAX_RECORDS {
            self.sort();
            if self.records.len() > MAX_RECORDS / 8 * 7 {
                return false;
            }
        }
        self.records.push(Framed { id, content, schema, row: None });
        true
    }

    fn sort(&mut self) {
        self.records.sort_unstable();
        self.records.dedup();
    }

    /// Comes after the records and before the rows. Gives whether any record waits for its row.
    pub async fn fetch_schemas(
        &mut self,
        registry: &impl SchemaRegistry,
        record: &RecordSpec,
    ) -> Result<bool, Problem> {
        let subject = record.schema.as_ref().and_then(|schema| schema.subject.as_deref());
        let context = schemas::context_of(subject.unwrap_or_default());
        self.sort();
        for Framed { schema, .. } in &self.records {
            if !self.schemas.contains_key(schema) {
                self.schemas.insert(*schema, schemas::by_id(registry, context, *schema).await?);
            }
        }
        Ok(self.records.iter().any(|framed| framed.row.is_none()))
    }

    /// `digest` is that of `row`, whose value is still JSON.
    pub fn add_row(&mut self, digest: Digest, row: &Record<'_>) {
        let Some((subject, json)) = row.subject.zip(row.value) else { return };
        let first = self.records.partition_point(|framed| framed.id < digest.id);
        for framed in self.records[first..].iter_mut().take_while(|framed| framed.id == digest.id) {
            let Some(Some(schema)) = self.schemas.get(&framed.schema) else { continue };
            if Encoder::new(schema.clone(), subject).encode(json, &mut self.buffer).is_ok()
                && Digest::of_row(&Record { value: Some(self.buffer.value()), ..*row }).content
                    == framed.content
            {
                framed.row = Some(digest.content);
            }
        }
    }

    /// The digest of a record as its row has it, if that gave its bytes.
    pub fn decoded(&self, record: Digest) -> Digest {
        let key = (record.id, record.content);
        let first = self.records.partition_point(|framed| (framed.id, framed.content) < key);
        let same =
            self.records[first..].iter().take_while(|framed| (framed.id, framed.content) == key);
        same.filter_map(|framed| framed.row)
            .next()
            .map_or(record, |content| Digest { content, ..record })
    }
}
