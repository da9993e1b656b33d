//! JSON text as a structure: `table.expand.json.payload`, and the members of a logical message.
//!
//! Debezium infers a schema and writes the value by it, which drops some members and adds others. This
//! does the same over the text, with no tree of values, and keeps the digits of numbers.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{java, value::Value};

const MAX_DEPTH: usize = 100;
/// A schema takes many times the memory of the text that it describes.
const MAX_SHAPES: usize = 1 << 17;

/// What is kept of that which has no type.
#[derive(Clone, Copy)]
pub struct Keep {
    pub nulls: bool,
    pub empty_arrays: bool,
}

pub struct Json<'a> {
    text: &'a str,
    /// Without one, the text goes out as it is.
    json_type: Option<JsonType>,
}

enum JsonType {
    /// Nothing but nulls, or the items of an empty array.
    Unknown,
    Scalar(&'static str),
    Array(Box<JsonType>),
    Struct(Box<Fields>),
}

#[derive(Default)]
struct Fields {
    ordered: Vec<(String, JsonType)>,
    places: HashMap<String, usize>,
}

/// `None` leaves the payload a string: it is no JSON, or it needs a schema and none fits.
pub fn payload(text: &str, keep: Keep, needs_schema: bool) -> Option<Json<'_>> {
    let json = if text.starts_with('{') {
        // Jackson reads one value and ignores what follows.
        serde_json::Deserializer::from_str(text).into_iter::<&RawValue>().next()?
    } else {
        serde_json::from_str(text)
    };
    let json = json.ok()?.get();
    let needs_type = text.starts_with('{') || needs_schema && text.starts_with('[');
    let json_type = needs_type.then(|| JsonType::of(json, keep)).flatten();
    (json_type.is_some() || !needs_schema).then_some(Json { text: json, json_type })
}

pub fn member(text: &str, keep: Keep) -> Option<Value<'_>> {
    Some(match text.bytes().next()? {
        b'n' => Value::Null,
        b't' | b'f' => Value::Bool(text == "true"),
        b'"' => Value::Text(serde_json::from_str::<String>(text).ok()?.into()),
        b'{' | b'[' => Value::Json(Json { text, json_type: JsonType::of(text, keep) }),
        _ if text.contains(['.', 'e', 'E']) => Value::Double(text.parse().ok()?),
        _ => text.parse().map_or(Value::Json(Json { text, json_type: None }), Value::Integer),
    })
}

pub fn integer_type(number: i64) -> &'static str {
    if i32::try_from(number).is_ok() { "int32" } else { "int64" }
}

/// `None` as soon as it has more than `limit`.
fn members(object: &str, limit: usize) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::Deserializer::from_str(object).deserialize_map(Members { limit }).ok()
}

struct Members {
    limit: usize,
}

impl<'a> Visitor<'a> for Members {
    type Value = BTreeMap<String, &'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut all = BTreeMap::new();
        while let Some((name, value)) = object.next_entry()? {
            all.insert(name, value);
            if all.len() > self.limit {
                return Err(A::Error::custom("too many members"));
            }
        }
        Ok(all)
    }
}

/// Passes on each item with its index, keeps none, and gives their number.
fn items(array: &str, each: impl FnMut(usize, &str) -> Option<()>) -> Option<usize> {
    serde_json::Deserializer::from_str(array).deserialize_seq(Items(each)).ok()
}

struct Items<F>(F);

impl<'a, F: FnMut(usize, &str) -> Option<()>> Visitor<'a> for Items<F> {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut array: A) -> Result<usize, A::Error> {
        let mut count = 0;
        while let Some(item) = array.next_element::<&RawValue>()? {
            (self.0)(count, item.get()).ok_or_else(|| A::Error::custom("an item does not fit"))?;
            count += 1;
        }
        Ok(count)
    }
}

struct Inference {
    keep: Keep,
    shapes_left: usize,
    /// What the objects around the present one leave of the limit, since they are held meanwhile.
    members_left: usize,
}

impl Inference {
    /// Widens `json_type` to take `json` too. `None` if no schema describes both.
    fn add(&mut self, json_type: &mut JsonType, json: &str, depth: usize) -> Option<()> {
        let scalar = match json.bytes().next().filter(|_| depth < MAX_DEPTH)? {
            b'n' => return Some(()),
            b'{' => return self.add_object(json_type, json, depth),
            b'[' => return self.add_array(json_type, json, depth),
            b'"' => "string",
            b't' | b'f' => "boolean",
            _ if json.contains(['.', 'e', 'E']) => "double",
            _ => integer_type(json.parse().ok()?),
        };
        if let JsonType::Unknown = json_type {
            *json_type = JsonType::Scalar(scalar);
        }
        matches!(json_type, JsonType::Scalar(found) if *found == scalar).then_some(())
    }

    fn add_array(&mut self, json_type: &mut JsonType, json: &str, depth: usize) -> Option<()> {
        let is_first = matches!(json_type, JsonType::Unknown);
        if is_first {
            *json_type = JsonType::Array(Box::new(JsonType::Unknown));
        }
        let JsonType::Array(item) = json_type else { return None };
        let count = items(json, |_, json| self.add(item, json, depth + 1))?;
        if is_first && matches!(**item, JsonType::Unknown) {
            if count == 0 {
                **item = self.keep.empty_arrays.then_some(JsonType::Scalar("string"))?;
            } else if !self.keep.nulls {
                return None;
            }
        }
        Some(())
    }

    fn add_object(&mut self, json_type: &mut JsonType, json: &str, depth: usize) -> Option<()> {
        if let JsonType::Unknown = json_type {
            *json_type = JsonType::Struct(Box::default());
        }
        let JsonType::Struct(fields) = json_type else { return None };
        let mut all: Vec<_> = members(json, self.members_left)?.into_iter().collect();
        let held = all.len();
        self.members_left -= held;
        // Back into the order of the text.
        all.sort_by_key(|(_, value)| value.get().as_ptr());
        for (name, value) in all {
            let value = value.get();
            let is_empty = value.strip_prefix('[').is_some_and(|rest| rest.trim_start() == "]");
            if value == "null" && !self.keep.nulls || is_empty && !self.keep.empty_arrays {
                continue;
            }
            let next = fields.ordered.len();
            let place = *fields.places.entry(name.clone()).or_insert(next);
            if place == next {
                self.shapes_left = self.shapes_left.checked_sub(1)?;
                fields.ordered.push((name, JsonType::Unknown));
            }
            self.add(&mut fields.ordered[place].1, value, depth + 1)?;
        }
        self.members_left += held;
        Some(())
    }
}

/// Objects that gain each other's members, and nested names, grow with the square of the text.
fn has_room(out: &[u8]) -> Option<()> {
    (out.len() <= outbox_model::MAX_EVENT_BYTES).then_some(())
}

/// Writes a JSON string if there is room for it. Escapes make a text up to six times as long.
pub fn string(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let room = outbox_model::MAX_EVENT_BYTES.checked_sub(out.len())?;
    (text.len() < room / 8 || java::json_string_len(text) <= room)
        .then(|| java::json_string(text, out))
}

impl JsonType {
    fn of(json: &str, keep: Keep) -> Option<Self> {
        let mut json_type = Self::Unknown;
        Inference { keep, shapes_left: MAX_SHAPES, members_left: MAX_SHAPES }
            .add(&mut json_type, json, 0)
            .map(|()| json_type)
    }

    fn write(&self, json: &str, out: &mut Vec<u8>) -> Option<()> {
        has_room(out)?;
        match (self, json.bytes().next()?) {
            (Self::Struct(fields), b'{') => {
                let members = members(json, MAX_SHAPES)?;
                out.push(b'{');
                for (index, (name, json_type)) in fields.ordered.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    string(name, out)?;
                    out.push(b':');
                    json_type.write(members.get(name).map_or("null", |value| value.get()), out)?;
                }
                out.push(b'}');
            }
            (Self::Array(item), b'[') => {
                out.push(b'[');
                items(json, |index, json| {
                    out.extend((index > 0).then_some(b','));
                    item.write(json, out)
                })?;
                out.push(b']');
            }
            // Half a surrogate pair is no Rust string, and stays as it was written.
            (_, b'"') => match serde_json::from_str::<String>(json) {
                Ok(text) => string(&text, out)?,
                Err(_) => out.extend(json.as_bytes()),
            },
            _ => out.extend(json.as_bytes()),
        }
        Some(())
    }

    /// Without the closing brace. A struct is named by its path, which an array of arrays forgets.
    fn write_schema(&self, path: &mut String, out: &mut Vec<u8>) -> Option<()> {
        has_room(out)?;
        out.extend(b"{\"type\":\"");
        match self {
            Self::Unknown => out.extend(b"bytes\""),
            Self::Scalar(name) => out.extend(name.bytes().chain([b'"'])),
            Self::Array(item) => {
                out.extend(b"array\",\"items\":");
                match **item {
                    Self::Struct(_) => item.write_schema(path, out)?,
                    _ => item.write_schema(&mut String::new(), out)?,
                }
                out.push(b'}');
            }
            Self::Struct(fields) => {
                out.extend(b"struct\",\"fields\":[");
                for (index, (name, json_type)) in fields.ordered.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    let parent = path.len();
                    path.extend((parent > 0).then_some('.'));
                    path.push_str(name);
                    json_type.write_schema(path, out)?;
                    path.truncate(parent);
                    out.extend(b",\"field\":");
                    string(name, out)?;
                    out.push(b'}');
                }
                out.push(b']');
            }
        }
        out.extend(b",\"optional\":true");
        if matches!(self, Self::Struct(_)) && !path.is_empty() {
            out.extend(b",\"name\":");
            string(path, out)?;
        }
        Some(())
    }
}

impl Json<'_> {
    /// `None` if it grows too large.
    pub fn write(&self, has_schema: bool, out: &mut Vec<u8>) -> Option<()> {
        match &self.json_type {
            Some(json_type) => return json_type.write(self.text, out),
            None if has_schema => string(self.text, out)?,
            None => out.extend(self.text.as_bytes()),
        }
        Some(())
    }

    pub fn write_schema(&self, name: &str, out: &mut Vec<u8>) -> Option<()> {
        self.json_type
            .as_ref()
            .unwrap_or(&JsonType::Scalar("string"))
            .write_schema(&mut name.to_owned(), out)
    }
}
