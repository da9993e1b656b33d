//! The mapping that `record.debezium` describes: the records of Debezium's outbox router.
//!
//! ```text
//! PostgreSQL's text ──value──▶ Value ──(expand)──▶ convert ──▶ bytes
//!          the catalog ──field──▶ schema ─────────────┘
//! ```

mod convert;
mod expand;
mod field;
mod java;
mod schema;
mod time;
mod value;

use std::{collections::HashMap, io::Write};

use convert::Item;
use expand::Keep;
use field::Field;
use outbox_crds::{ID_HEADER, Problem, valid_topic};
use outbox_model::{Row, StreamColumn, Table};
use value::Value;

use crate::mapping::{Converter, Kind, Mapping, Place};

/// How many routes keep their topic at hand, and how long such a route may be.
const MAX_ROUTES: usize = 1024;
const MAX_ROUTE_BYTES: usize = 4096;

pub struct Encoder {
    bound: BoundMapping,
    topics: HashMap<String, String>,
    id: Vec<u8>,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// A record, less its headers.
pub struct Encoded<'a> {
    pub topic: &'a str,
    pub id: &'a [u8],
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Unix milliseconds, if a column gives them.
    pub timestamp: Option<i64>,
    pub partition: Option<usize>,
}

/// The mapping, with each of its columns found.
struct BoundMapping {
    mapping: Mapping,
    id: Field,
    route: Field,
    key: Field,
    payload: Field,
    timestamp: Option<Field>,
    version: Option<Field>,
    placed: Vec<(Place, String, Field)>,
    /// What comes before the route in the name of an envelope's schema.
    namespace: String,
}

impl Encoder {
    pub fn new(
        mapping: Mapping,
        columns: &[StreamColumn],
        table: Option<&Table>,
    ) -> Result<Self, Problem> {
        mapping.require(&columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
        mapping.require_types(|name| {
            Some(field::column_type(columns.iter().find(|column| column.name == name)?, table))
        })?;
        let bound = BoundMapping::new(mapping, columns, table)
            .ok_or_else(|| Problem::invalid("record.debezium", "a column cannot be used"))?;
        let (id, key, value) = Default::default();
        Ok(Self { bound, topics: HashMap::new(), id, key, value })
    }

    pub fn shrink(&mut self) {
        (self.id, self.key, self.value) = Default::default();
    }

    pub fn id(&self, row: Row<'_>) -> Option<Vec<u8>> {
        let text = row.text(self.bound.id.index)?;
        match serde_json::from_slice::<Option<String>>(text) {
            Ok(unquoted) if self.bound.id.kind == Kind::Member => unquoted.map(String::into_bytes),
            _ => Some(text.to_vec()),
        }
    }

    pub fn id_columns(&self) -> Vec<usize> {
        vec![self.bound.id.index]
    }

    /// Gives each header to `add_header`, in order. An error completes a sentence about the event.
    pub fn encode<'a>(
        &'a mut self,
        row: Row<'a>,
        mut add_header: impl FnMut(&str, Option<&[u8]>),
    ) -> Result<Encoded<'a>, String> {
        let Self { bound, topics, id, key, value } = self;
        let route = match bound.read(&bound.route, row)?.value {
            Value::Text(text) => text,
            Value::Integer(number) => number.to_string().into(),
            _ => {
                return Err(format!(
                    "has no topic, since {:?} is NULL or no text",
                    bound.route.name
                ));
            }
        };
        if !topics.contains_key(&*route) {
            if topics.len() >= MAX_ROUTES {
                topics.clear();
            }
            topics.insert(route.to_string(), bound.topic(&route)?);
        }
        let topic = topics.get(&*route).map_or("", String::as_str);

        let Mapping { header_converter, key_converter, modes, .. } = &bound.mapping;
        let mut header = |item: Item<'_>, name: &str, scratch: &mut Vec<u8>| {
            convert::item(header_converter, modes, &item, scratch)
                .map(|is_there| add_header(name, is_there.then_some(scratch)))
        };
        header(bound.read(&bound.id, row)?, ID_HEADER, id)?;
        let mut partition = None;
        for (place, name, field) in bound.placed(row).filter(|(it, ..)| *it != Place::Envelope) {
            match place {
                Place::Partition => partition = bound.number(field, row)?,
                _ => header(bound.read(field, row)?, name, key)?,
            }
        }
        let has_key = convert::item(key_converter, modes, &bound.read(&bound.key, row)?, key)?;
        Ok(Encoded {
            topic,
            id,
            key: has_key.then_some(key),
            value: bound.value(row, &route, value)?,
            timestamp: bound.timestamp(row)?,
            partition,
        })
    }
}

impl BoundMapping {
    fn new(mapping: Mapping, columns: &[StreamColumn], table: Option<&Table>) -> Option<Self> {
        let router = &mapping.router;
        let field = |name: &str| Field::new(name, columns, table, &mapping);
        let placed = router.placements.iter().filter_map(|placement| {
            Some((placement.place, placement.alias.clone(), field(&placement.column)?))
        });
        let prefix = mapping.prefix.as_deref().unwrap_or_default();
        let namespace =
            format!("{prefix}.{}", table.map(|table| table.name.path()).unwrap_or_default());
        Some(Self {
            id: field(&router.id)?,
            route: field(&router.route)?,
            key: field(&router.key)?,
            payload: field(&router.payload)?,
            timestamp: router.timestamp.as_deref().and_then(field),
            version: router.version.as_deref().and_then(field),
            placed: placed.collect(),
            namespace: if mapping.avro_names { schema::avro_name(&namespace) } else { namespace },
            mapping,
        })
    }

    fn read<'a>(&'a self, field: &'a Field, row: Row<'a>) -> Result<Item<'a>, String> {
        let Some(text) = row.text(field.index) else {
            return Ok(Item { field, value: Value::Null });
        };
        let value = str::from_utf8(text).ok().and_then(|text| match field.kind {
            Kind::Member => {
                let keep =
                    Keep { nulls: self.mapping.router.keeps_message_nulls, empty_arrays: false };
                expand::member(text, keep)
            }
            _ => Value::read(text, &field.kind, &self.mapping.modes),
        });
        let why = || format!("has a value in {:?} that Debezium cannot represent", field.name);
        Ok(Item { field, value: value.ok_or_else(why)? })
    }

    /// The placements, less those that name a member which this message lacks and may lack.
    fn placed<'a>(&'a self, row: Row<'a>) -> impl Iterator<Item = &'a (Place, String, Field)> {
        let router = &self.mapping.router;
        self.placed.iter().filter(move |(.., field)| {
            let is_there = |json: &[u8]| json != b"null" || router.keeps_message_nulls;
            field.kind != Kind::Member
                || !router.ignores_missing
                || row.text(field.index).is_some_and(is_there)
        })
    }

    fn topic(&self, route: &str) -> Result<String, String> {
        if route.len() > MAX_ROUTE_BYTES {
            return Err(format!("has more than {MAX_ROUTE_BYTES} bytes in {:?}", self.route.name));
        }
        let mut rewrites = self.mapping.router.rewrites.iter();
        let topic = rewrites
            .try_fold(route.to_owned(), |name, rewrite| rewrite.apply(&name))
            .map_err(|why| format!("has no topic, since its route could not be matched: {why}"))?;
        valid_topic(topic.as_bytes())?;
        Ok(topic)
    }

    fn number(&self, field: &Field, row: Row<'_>) -> Result<Option<usize>, String> {
        match self.read(field, row)?.value {
            Value::Null => Ok(None),
            Value::Integer(number @ 0..=0x7fff_ffff) => Ok(usize::try_from(number).ok()),
            _ => Err(format!("has no number from 0 to {} in {:?}", i32::MAX, field.name)),
        }
    }

    fn timestamp(&self, row: Row<'_>) -> Result<Option<i64>, String> {
        let Some(field) = &self.timestamp else { return Ok(None) };
        let Some(text) = row.text(field.index).filter(|text| text != b"null") else {
            return Ok(None);
        };
        let millis = str::from_utf8(text).ok().and_then(|text| match field.kind {
            Kind::Integer(_) | Kind::Member => text.parse().ok(),
            _ => time::epoch_micros(text).map(|micros| micros.div_euclid(1000)),
        });
        if matches!(field.kind, Kind::Integer(_) | Kind::Member)
            && millis.is_some_and(outbox_model::is_in_seconds)
        {
            return Err(format!("has seconds in {:?}, which takes milliseconds", field.name));
        }
        let why = || format!("has no time since 1970 in {:?}", field.name);
        millis.filter(|millis| *millis >= 0).map(Some).ok_or_else(why)
    }

    fn value<'a>(
        &'a self,
        row: Row<'a>,
        route: &str,
        out: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>, String> {
        let Mapping { router, value_converter: converter, modes, .. } = &self.mapping;
        let payload = self.read(&self.payload, row)?;
        if router.tombstones && payload.value.is_blank() {
            return Ok(None);
        }
        let expanded = match &payload.value {
            Value::Text(text) if router.expands => {
                let keep =
                    Keep { nulls: router.keeps_nulls, empty_arrays: router.keeps_empty_arrays };
                expand::payload(text, keep, converter.has_schemas())
            }
            // The common case needs no copy.
            Value::Text(std::borrow::Cow::Borrowed(text)) if *converter == Converter::String => {
                return Ok(Some(text.as_bytes()));
            }
            _ => None,
        };
        let expanded = expanded.map(|json| Item { field: payload.field, value: Value::Json(json) });
        let payload = expanded.as_ref().unwrap_or(&payload);
        if !router.has_envelope() {
            return Ok(convert::item(converter, modes, payload, out)?.then_some(out));
        }

        let placed = self.placed(row).filter(|(place, ..)| *place == Place::Envelope);
        let placed: Vec<_> = placed
            .map(|(_, name, field)| Ok((name.as_str(), self.read(field, row)?)))
            .collect::<Result<_, String>>()?;
        let placed = placed.iter().map(|(name, item)| (*name, item));
        let members: Vec<_> = [("payload", payload)].into_iter().chain(placed).collect();
        // What follows the fields in the schema.
        let mut tail = Vec::new();
        if converter.has_schemas() {
            let name = match self.payload.kind {
                Kind::Member => route.to_owned(),
                _ => format!("{}.{route}.Value", self.namespace),
            };
            tail.extend(b",\"name\":");
            java::json_string(&name, &mut tail);
            let version = self.version.as_ref().map(|field| self.number(field, row));
            if let Some(version) = version.transpose()?.flatten() {
                let _ = write!(tail, ",\"version\":{version}");
            }
        }
        convert::envelope(converter.delegate(), &members, &tail, out)?;
        Ok(Some(out))
    }
}
