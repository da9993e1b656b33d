//! From a logical message to a Kafka record. Its members become a row, which is mapped like any other.

use std::{collections::BTreeMap, fmt, ops::Range};

use outbox_crds::spec::RecordSpec;
use outbox_debezium::{Kind, Mapping};
use outbox_model::{Row, StreamColumn};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{Layout, Mapper, Origin, Record};

/// As many as a table may have columns. Many more, and short ones, would take many times their size.
const MAX_MEMBERS: usize = 1600;
/// No column has a longer name, so no field can mean such a member.
const MAX_NAME_BYTES: usize = 63;
/// How many lists of members have their mapper kept.
const MAX_SHAPES: usize = 16;

pub struct MessageMapper {
    spec: RecordSpec,
    mappers: Vec<(Vec<StreamColumn>, Mapper)>,
    members: Members,
}

impl MessageMapper {
    pub fn new(spec: &RecordSpec) -> Self {
        Self { spec: spec.clone(), mappers: Vec::new(), members: Members::new(spec) }
    }

    /// An error makes it a bad event, and completes a sentence about it. It quotes nothing of the content.
    pub fn map(&mut self, content: &[u8], origin: Origin) -> Result<Record<'_>, String> {
        self.members.read(content)?;
        let columns = &self.members.columns;
        let place = match self.mappers.iter().position(|(known, _)| known == columns) {
            Some(place) => place,
            None => {
                let mapper = Mapper::new(&self.spec, columns, None).map_err(|problem| {
                    // The list of columns that follows is here a part of the content.
                    let cause = problem.cause.split(", and the table ").next().unwrap_or_default();
                    format!("cannot be mapped: {cause}")
                })?;
                self.mappers.truncate(MAX_SHAPES - 1);
                self.mappers.insert(0, (columns.clone(), mapper));
                0
            }
        };
        self.mappers[place].1.map(self.members.row(), origin)
    }

    /// The id of a message that may not map.
    pub fn id(&self, content: &[u8]) -> Option<Vec<u8>> {
        let mut members = Members::new(&self.spec);
        members.read(content).ok()?;
        // A message that lacks some other member still has its id.
        if let Some(mapping) = Mapping::of(&self.spec).ok()? {
            mapping.columns().into_iter().for_each(|(_, name)| members.complete(name));
        } else if let Ok(layout) = Layout::resolve(&self.spec, |_| false) {
            layout.columns().into_iter().for_each(|(_, name)| members.complete(name));
        }
        let mapper = Mapper::new(&self.spec, &members.columns, None).ok()?;
        mapper.id(members.row())
    }
}

/// A message as a row, in order of name: a string is `text`, null is NULL, and the rest is `json` as written.
#[derive(Default)]
struct Members {
    /// Each stays JSON instead, since Debezium gives a member the type of its value.
    stay_json: bool,
    columns: Vec<StreamColumn>,
    bytes: Vec<u8>,
    cells: Vec<Option<Range<usize>>>,
}

impl Members {
    fn new(spec: &RecordSpec) -> Self {
        Self { stay_json: spec.debezium.is_some(), ..Self::default() }
    }

    /// Adds a NULL for a member that is not there.
    fn complete(&mut self, name: &str) {
        if !self.columns.iter().any(|column| column.name == name) {
            self.push(name.into(), if self.stay_json { Kind::MEMBER } else { "json" }, None);
        }
    }

    fn read(&mut self, content: &[u8]) -> Result<(), String> {
        let malformed =
            |_| format!("is no JSON object in UTF-8 with at most {MAX_MEMBERS} members");
        let Object(members) = serde_json::from_slice(content).map_err(malformed)?;
        self.columns.clear();
        self.bytes.clear();
        self.cells.clear();
        for (name, value) in members {
            match value.get() {
                json if self.stay_json => self.push(name, Kind::MEMBER, Some(json)),
                "null" => self.push(name, "json", None),
                json if json.starts_with('"') => {
                    let text: String = serde_json::from_str(json).map_err(malformed)?;
                    self.push(name, "text", Some(&text));
                }
                json => self.push(name, "json", Some(json)),
            }
        }
        Ok(())
    }

    fn push(&mut self, name: String, type_name: &str, value: Option<&str>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(value.unwrap_or_default().as_bytes());
        self.cells.push(value.map(|_| start..self.bytes.len()));
        self.columns.push(StreamColumn { name, type_name: type_name.into(), modifier: -1 });
    }

    fn row(&self) -> Row<'_> {
        Row { bytes: &self.bytes, cells: &self.cells }
    }
}

/// Of two members with one name the last counts, as in `jsonb`.
#[derive(Default)]
struct Object<'a>(BTreeMap<String, &'a RawValue>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = members.next_entry::<String, _>()? {
            if name.len() <= MAX_NAME_BYTES {
                self.0.insert(name, value);
            }
            if self.0.len() > MAX_MEMBERS {
                return Err(Error::custom("too many members"));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ORIGIN: Origin = Origin::Stream { unix_millis: 1, may_repeat: false };

    fn message(rest: &str) -> Vec<u8> {
        format!(r#"{{"id": 7, "aggregate_type": "order", "aggregate_id": "k\n", {rest}}}"#).into()
    }

    #[test]
    fn members_act_as_columns_and_nothing_is_left_of_the_message_before() {
        let mut mapper = MessageMapper::new(&RecordSpec::default());
        for _ in 0..2 {
            for (rest, value, headers) in [
                (
                    r#""payload": {"b": 1.50,  "a":1e400}, "event_type": "Paid""#,
                    Some(r#"{"b": 1.50,  "a":1e400}"#),
                    "id eventType",
                ),
                (
                    r#""payload": 1, "payload": "\\x41 \u00e9", "headers": {"a": 1}"#,
                    Some(r"\x41 é"),
                    "id a",
                ),
                (r#""payload": null, "event_type": null"#, None, "id"),
            ] {
                let record = mapper.map(&message(rest), ORIGIN).unwrap();
                assert_eq!(
                    (record.topic, record.id, record.key),
                    ("events.order", &b"7"[..], Some(&b"k\n"[..]))
                );
                assert_eq!(record.value, value.map(str::as_bytes));
                assert_eq!(
                    Vec::from_iter(record.headers.iter().map(|(name, _)| name)).join(" "),
                    headers
                );
            }
        }
    }

    #[test]
    fn anything_else_is_refused_without_being_quoted() {
        let mut mapper = MessageMapper::new(&RecordSpec::default());
        let many = Vec::from_iter((0..MAX_MEMBERS).map(|n| format!(r#""m{n}": 0"#))).join(",");
        let whole = message(r#""payload": "secret""#);
        for content in [
            b"".to_vec(),
            br#""secret""#.to_vec(),
            b"[]".to_vec(),
            b"{\"payload\": \"\xff\"}".to_vec(),
            message(r#""payload": "\ud800""#),
            message(&many),
            [&whole[..], b"{}"].concat(),
        ] {
            let why = mapper.map(&content, ORIGIN).err().unwrap();
            assert!(why.starts_with("is no JSON object") && !why.contains("secret"), "{why}");
        }
    }

    #[test]
    fn a_misspelt_payload_is_no_tombstone_and_the_message_keeps_its_id() {
        let (mut mapper, content) =
            (MessageMapper::new(&RecordSpec::default()), message(r#""paylod": 1"#));
        let why = mapper.map(&content, ORIGIN).err().unwrap();
        assert!(why.contains(r#""payload""#) && !why.contains("paylod"), "{why}");
        assert_eq!(mapper.id(&content), Some(b"7".into()));
    }
}
