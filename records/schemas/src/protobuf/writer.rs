//! Writes each member as it comes, and puts a message's fields in the order of their numbers at its end.

use protox::prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::well_known;
use crate::{
    Misfit, Output, binary,
    json::{Json, Token},
    number::Float,
    output::Span,
};

/// Protobuf's own parsers go no deeper.
const MAX_DEPTH: usize = 100;

const LENGTH: u32 = 2;
const START_GROUP: u32 = 3;
const END_GROUP: u32 = 4;

pub(super) struct Writer<'o> {
    pub out: &'o mut Output,
    /// How many messages are open.
    depth: usize,
}

impl<'o> Writer<'o> {
    pub fn new(out: &'o mut Output) -> Self {
        Self { out, depth: 0 }
    }

    /// Writes its fields, with no tag or length. `json` stands just past `token`.
    pub fn message(
        &mut self,
        message: &MessageDescriptor,
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<(), Misfit> {
        self.descend()?;
        match (self.well_known(message, token, json), token) {
            (Some(written), _) => written?,
            (None, Token::Object) => self.members(message, json)?,
            (None, _) => return Err(token.is_not("an object")),
        }
        self.depth -= 1;
        Ok(())
    }

    fn descend(&mut self) -> Result<(), Misfit> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Misfit::fatal("is nested too deeply")) } else { Ok(()) }
    }

    fn members(&mut self, message: &MessageDescriptor, json: &mut Json<'_>) -> Result<(), Misfit> {
        let (base, start) = (self.out.spans.len(), self.out.len());
        while let Some(name) = json.member()? {
            let field =
                message.get_field_by_json_name(&name).or_else(|| message.get_field_by_name(&name));
            let field = field.ok_or_else(|| Misfit::unknown_member(&name))?;
            if self.out.spans[base..].iter().any(|span| span.number == field.number()) {
                return Err(Misfit::repeated_member(&name));
            }
            let from = self.out.len();
            self.member(&field, json).map_err(|misfit| misfit.in_member(&name))?;
            let span = Span::new(field.number(), from..self.out.len());
            if let Some(oneof) = field.containing_oneof().filter(|_| !span.is_empty())
                && oneof.fields().any(|other| self.is_set(base, &other))
            {
                let why = format!("is a second member of the oneof {}", oneof.name());
                return Err(Misfit::new(why).in_member(&name));
            }
            self.out.spans.push(span);
        }
        if let Some(field) = message.fields().find(|it| it.is_required() && !self.is_set(base, it))
        {
            return Err(Misfit::missing_member(field.name()));
        }
        self.out.spans[base..].sort_unstable_by_key(|span| span.number);
        self.out.arrange(base, start);
        Ok(())
    }

    fn is_set(&self, base: usize, field: &FieldDescriptor) -> bool {
        self.out.spans[base..].iter().any(|span| span.number == field.number() && !span.is_empty())
    }

    /// A null leaves the field unset, unless it is one that can hold null.
    fn member(&mut self, field: &FieldDescriptor, json: &mut Json<'_>) -> Result<(), Misfit> {
        match json.token()? {
            Token::Null if field.is_list() || !well_known::holds_null(&field.kind()) => Ok(()),
            token => self.field(field, &token, json),
        }
    }

    pub fn field(
        &mut self,
        field: &FieldDescriptor,
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<(), Misfit> {
        match (field.kind(), token) {
            (Kind::Message(entry), Token::Object) if field.is_map() => {
                self.map(field, &entry, json)
            }
            _ if field.is_map() => Err(token.is_not("an object")),
            (_, Token::Array) if field.is_list() => self.list(field, json),
            _ if field.is_list() => Err(token.is_not("an array")),
            _ => {
                let start = self.out.len();
                let value = self.tagged(field, token, json)?;
                // Such a field reads as zero or empty when it is left out.
                if !field.supports_presence() && self.out.bytes[value..].iter().all(|it| *it == 0) {
                    self.out.bytes.truncate(start);
                }
                Ok(())
            }
        }
    }

    fn list(&mut self, field: &FieldDescriptor, json: &mut Json<'_>) -> Result<(), Misfit> {
        let (start, kind, mut count) = (self.out.len(), field.kind(), 0);
        while json.has_item()? {
            let written = json.token().and_then(|token| match field.is_packed() {
                true => self.value(&kind, &token, json),
                false => self.tagged(field, &token, json).map(drop),
            });
            written.map_err(|misfit| misfit.in_item(count))?;
            count += 1;
        }
        if field.is_packed() && count > 0 {
            self.delimit(field.number(), start);
        }
        Ok(())
    }

    fn map(
        &mut self,
        field: &FieldDescriptor,
        entry: &MessageDescriptor,
        json: &mut Json<'_>,
    ) -> Result<(), Misfit> {
        let (keys, values) = (entry.map_entry_key_field(), entry.map_entry_value_field());
        let base = self.out.spans.len();
        self.descend()?;
        while let Some(key) = json.member()? {
            let key = match (keys.kind(), &*key) {
                (Kind::Bool, "true" | "false") => Token::Bool(key == "true"),
                _ => Token::String(key),
            };
            let start = self.out.len();
            self.tagged(&keys, &key, json)
                .map_err(|_| Misfit::new("has a key that does not fit the type of its keys"))?;
            let key_bytes = self.out.len() - start;
            let written = json.token().and_then(|token| self.tagged(&values, &token, json));
            written.map_err(Misfit::in_entry)?;
            let entry_bytes = self.out.len() - start;
            self.delimit(field.number(), start);
            let key_start = self.out.len() - entry_bytes;
            self.out.spans.push(Span::new(0, key_start..key_start + key_bytes));
        }
        self.depth -= 1;
        self.out.require_distinct(base)
    }

    /// Makes the bytes from `start` on the content of the field `number`.
    pub fn delimit(&mut self, number: u32, start: usize) {
        let length = self.out.len() - start;
        self.out.prefix(start, |out| {
            out.varint((number << 3 | LENGTH).into());
            out.varint(length as u64);
        });
    }

    /// Gives where the value begins, past its tag.
    fn tagged(
        &mut self,
        field: &FieldDescriptor,
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<usize, Misfit> {
        let (kind, tag) = (field.kind(), |wire: u32| u64::from(field.number() << 3 | wire));
        let wire = if field.is_group() { START_GROUP } else { kind.wire_type() as u32 };
        self.out.varint(tag(wire));
        let start = self.out.len();
        self.value(&kind, token, json)?;
        let length = self.out.len() - start;
        match wire {
            LENGTH => self.out.prefix(start, |out| out.varint(length as u64)),
            START_GROUP => self.out.varint(tag(END_GROUP)),
            _ => {}
        }
        Ok(start)
    }

    fn value(&mut self, kind: &Kind, token: &Token<'_>, json: &mut Json<'_>) -> Result<(), Misfit> {
        self.out.require_room()?;
        let number = || token.number().ok_or_else(|| token.is_not("an integer"));
        let int32 = || number()?.integer::<i32>("an int32");
        let int64 = || number()?.integer::<i64>("an int64");
        let uint32 = || number()?.integer::<u32>("a uint32");
        let uint64 = || number()?.integer::<u64>("a uint64");
        match (kind, token) {
            (Kind::Message(message), _) => self.message(message, token, json)?,
            (Kind::Double, _) => self.out.push(&f64::of(token)?.to_le_bytes()),
            (Kind::Float, _) => self.out.push(&f32::of(token)?.to_le_bytes()),
            (Kind::Int32, _) => self.out.varint(int32()? as u64),
            (Kind::Int64, _) => self.out.varint(int64()? as u64),
            (Kind::Uint32, _) => self.out.varint(uint32()?.into()),
            (Kind::Uint64, _) => self.out.varint(uint64()?),
            (Kind::Sint32, _) => self.out.zigzag(int32()?.into()),
            (Kind::Sint64, _) => self.out.zigzag(int64()?),
            (Kind::Fixed32, _) => self.out.push(&uint32()?.to_le_bytes()),
            (Kind::Fixed64, _) => self.out.push(&uint64()?.to_le_bytes()),
            (Kind::Sfixed32, _) => self.out.push(&int32()?.to_le_bytes()),
            (Kind::Sfixed64, _) => self.out.push(&int64()?.to_le_bytes()),
            (Kind::Bool, Token::Bool(value)) => self.out.varint((*value).into()),
            (Kind::Bool, _) => return Err(token.is_not("a boolean")),
            (Kind::String, Token::String(text)) => self.out.push(text.as_bytes()),
            (Kind::String, _) => return Err(token.is_not("a string")),
            (Kind::Bytes, Token::String(text)) => binary::base64(text, &mut self.out.bytes)?,
            (Kind::Bytes, _) => return Err(token.is_not("base64")),
            (Kind::Enum(_), Token::Null) if well_known::holds_null(kind) => self.out.varint(0),
            (Kind::Enum(values), _) => {
                let value = match token {
                    Token::String(name) => values.get_value_by_name(name),
                    Token::Number(_) => values.get_value(int32()?),
                    _ => return Err(token.is_not("the value of an enum")),
                };
                let value =
                    value.ok_or_else(|| Misfit::new("is none of the values of its enum"))?;
                self.out.varint(value.number() as u64);
            }
        }
        Ok(())
    }
}
