//! A schema of any of the three types, and the frame that names it in each value.

use std::rc::Rc;

use serde::Deserialize;

use crate::{Misfit, Output, avro::Avro, json::Json, json_schema::JsonSchema, protobuf::Protobuf};

/// The first byte of a value. The schema's id follows, in four.
const MAGIC: u8 = 0;
const MAX_ERROR_CHARACTERS: usize = 400;

/// A schema as a registry gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SchemaText {
    /// `None` stands for `AVRO`.
    pub schema_type: Option<String>,
    pub schema: String,
    pub references: Option<Vec<SchemaReference>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct SchemaReference {
    /// What the schema calls it: a type, an import or a `$ref`.
    pub name: String,
    pub subject: String,
    /// -1 stands for the latest.
    pub version: i32,
}

pub struct Schema {
    id: u32,
    text: SchemaText,
    format: Format,
}

enum Format {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(JsonSchema),
}

impl Schema {
    /// `referenced` has the name and text of each schema that `text` refers to, directly or not.
    pub fn new(id: u32, text: SchemaText, referenced: &[(String, String)]) -> Result<Self, String> {
        let format = match text.schema_type.as_deref().unwrap_or("AVRO") {
            "AVRO" => Avro::parse(&text.schema, referenced).map(Format::Avro),
            "PROTOBUF" => Protobuf::parse(&text.schema, referenced).map(Format::Protobuf),
            "JSON" => JsonSchema::parse(&text.schema, referenced).map(Format::Json),
            other => Err(format!("its type is {other:?}, and not AVRO, PROTOBUF or JSON")),
        };
        let shorten = |why: String| why.chars().take(MAX_ERROR_CHARACTERS).collect::<String>();
        Ok(Self { id, format: format.map_err(shorten)?, text })
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn text(&self) -> &SchemaText {
        &self.text
    }
}

/// A schema under one subject, which picks the message of a Protobuf file.
pub struct Encoder {
    schema: Rc<Schema>,
    message: usize,
}

impl Encoder {
    pub fn new(schema: Rc<Schema>, subject: &str) -> Self {
        let message = match &schema.format {
            Format::Protobuf(file) => file.message_for(subject),
            _ => 0,
        };
        Self { schema, message }
    }

    pub fn schema(&self) -> &Rc<Schema> {
        &self.schema
    }

    /// Leaves the record's value in `out`.
    pub fn encode(&self, json: &[u8], out: &mut Output) -> Result<(), Misfit> {
        let text = str::from_utf8(json).map_err(|_| Misfit::fatal("is no JSON in UTF-8"))?;
        let json = Json::new(text);
        out.clear();
        out.bytes.push(MAGIC);
        out.bytes.extend(self.schema.id.to_be_bytes());
        match &self.schema.format {
            Format::Avro(schema) => schema.encode(json, out),
            Format::Protobuf(file) => file.encode(self.message, json, out),
            Format::Json(schema) => schema.validate(json).map(|()| out.push(text.as_bytes())),
        }
    }
}

/// The id of the schema that a record's value names, if it is framed.
pub fn schema_id(value: &[u8]) -> Option<u32> {
    value.strip_prefix(&[MAGIC])?.first_chunk().copied().map(u32::from_be_bytes)
}
