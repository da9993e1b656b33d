//! Writes each member as it comes, and puts a record's fields in the schema's order at its end.

use super::{Field, Record, Type};
use crate::{
    Misfit, Output, binary,
    json::{Json, Token},
    number::Float,
    output::Span,
    time::{DAY, Notation},
};

/// Trying the branches of nested unions could take exponential time. So an event may be read this many times over.
const READINGS: usize = 32;
const SPARE_BYTES: usize = 1 << 20;

pub(super) struct Writer<'s> {
    pub types: &'s [Type],
    pub out: &'s mut Output,
    /// How many more bytes may be read.
    budget: usize,
    /// A default is being written, in which a string stands for bytes as Avro's own JSON has it.
    pub is_default: bool,
}

impl<'s> Writer<'s> {
    pub fn new(types: &'s [Type], out: &'s mut Output, json_bytes: usize) -> Self {
        Self { types, out, budget: json_bytes * READINGS + SPARE_BYTES, is_default: false }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Misfit> {
        let spent = || Misfit::fatal("takes too many tries of the schema's unions and defaults");
        self.budget = self.budget.checked_sub(bytes + 1).ok_or_else(spent)?;
        self.out.require_room()
    }

    pub fn value(&mut self, kind: usize, json: &mut Json<'_>) -> Result<(), Misfit> {
        self.spend(0)?;
        let token = json.token()?;
        self.write(kind, &token, json)
    }

    /// `json` stands just past `token`.
    pub fn write(
        &mut self,
        kind: usize,
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<(), Misfit> {
        match (&self.types[kind], token) {
            (Type::Union(branches), _) => self.union(branches, token, json),
            (Type::Record(record), Token::Object) => self.record(record, json),
            (Type::Map(values), Token::Object) => self.map(*values, json),
            (Type::Array(items), Token::Array) => self.array(*items, json),
            (kind, _) => self.scalar(kind, token),
        }
    }

    fn record(&mut self, record: &Record, json: &mut Json<'_>) -> Result<(), Misfit> {
        let (base, start) = (self.out.spans.len(), self.out.len());
        self.out.spans.resize(base + record.fields.len(), Span::default());
        while let Some(name) = json.member()? {
            let index = record.find(&name).ok_or_else(|| Misfit::unknown_member(&name))?;
            if self.out.spans[base + index].number != 0 {
                return Err(Misfit::repeated_member(&name));
            }
            let from = self.out.len();
            self.value(record.fields[index].kind, json).map_err(|it| it.in_member(&name))?;
            self.out.spans[base + index] = Span::new(index as u32 + 1, from..self.out.len());
        }
        for (index, field) in record.fields.iter().enumerate() {
            if self.out.spans[base + index].number == 0 {
                let from = self.out.len();
                self.absent(field, json)?;
                self.out.spans[base + index] = Span::new(index as u32 + 1, from..self.out.len());
            }
        }
        self.out.arrange(base, start);
        Ok(())
    }

    /// With no default it is null, which many serializers leave out.
    fn absent(&mut self, field: &Field, json: &Json<'_>) -> Result<(), Misfit> {
        let text = field.default.as_deref().unwrap_or("null");
        let mut default = json.nested(text);
        let was_default = std::mem::replace(&mut self.is_default, true);
        let written = self.value(field.kind, &mut default);
        self.is_default = was_default;
        written.map_err(|misfit| match field.default {
            _ if misfit.is_fatal() => misfit.in_member(&field.name),
            Some(_) => Misfit::new("is missing, and its default does not fit its type")
                .in_member(&field.name),
            None => Misfit::missing_member(&field.name),
        })
    }

    fn array(&mut self, items: usize, json: &mut Json<'_>) -> Result<(), Misfit> {
        let (start, mut count) = (self.out.len(), 0);
        while json.has_item()? {
            self.value(items, json).map_err(|misfit| misfit.in_item(count))?;
            count += 1;
        }
        self.end_blocks(start, count);
        Ok(())
    }

    fn map(&mut self, values: usize, json: &mut Json<'_>) -> Result<(), Misfit> {
        let (base, start) = (self.out.spans.len(), self.out.len());
        while let Some(key) = json.member()? {
            let from = self.out.len();
            self.string(&key);
            self.out.spans.push(Span::new(0, from..self.out.len()));
            self.value(values, json).map_err(Misfit::in_entry)?;
        }
        let count = self.out.spans.len() - base;
        self.out.require_distinct(base)?;
        self.end_blocks(start, count);
        Ok(())
    }

    /// All items go in one block, and an empty one ends the list.
    fn end_blocks(&mut self, start: usize, count: usize) {
        if count > 0 {
            self.out.prefix(start, |out| out.zigzag(count as i64));
        }
        self.out.zigzag(0);
    }

    fn string(&mut self, text: &str) {
        self.out.zigzag(text.len() as i64);
        self.out.push(text.as_bytes());
    }

    fn scalar(&mut self, kind: &Type, token: &Token<'_>) -> Result<(), Misfit> {
        let (start, mismatch) = (self.out.len(), || token.is_not(kind.in_words()));
        match (kind, token) {
            (Type::Null, Token::Null) => {}
            (Type::Boolean, Token::Bool(value)) => self.out.push(&[u8::from(*value)]),
            (Type::Int, Token::Number(number)) => {
                self.out.zigzag(number.integer::<i32>("an int")?.into());
            }
            (Type::Long, _) => {
                self.out.zigzag(token.number().ok_or_else(mismatch)?.integer("a long")?)
            }
            // The schema's own number is rounded as any other writer would round it.
            (Type::Float, Token::Number(_)) if self.is_default => {
                self.out.push(&(f64::of(token)? as f32).to_le_bytes());
            }
            (Type::Float, _) => self.out.push(&f32::of(token)?.to_le_bytes()),
            (Type::Double, _) => self.out.push(&f64::of(token)?.to_le_bytes()),
            (Type::String, Token::String(text)) => self.string(text),
            (Type::Uuid(None), Token::String(text)) => {
                if !self.is_default {
                    binary::uuid(text)?;
                }
                self.string(text);
            }
            (
                Type::Bytes(size) | Type::Uuid(size) | Type::Decimal { size, .. },
                Token::String(text),
            ) if self.is_default => {
                for letter in text.chars() {
                    self.out.push(&[u8::try_from(letter).map_err(|_| mismatch())?]);
                }
                return self.end_bytes(start, *size);
            }
            (Type::Uuid(Some(_)), Token::String(text)) => self.out.push(&binary::uuid(text)?),
            (Type::Bytes(size), Token::String(text)) => {
                binary::base64(text, &mut self.out.bytes)?;
                return self.end_bytes(start, *size);
            }
            (Type::Decimal { size, precision, scale }, _) => {
                let bytes = &mut self.out.bytes;
                token.number().ok_or_else(mismatch)?.unscaled(*scale, *precision, bytes)?;
                let sign = if bytes[start] < 0x80 { 0 } else { 0xFF };
                let padding = size.unwrap_or(0).saturating_sub(bytes.len() - start);
                self.out.prefix(start, |out| out.bytes.resize(out.len() + padding, sign));
                return self.end_bytes(start, *size);
            }
            (Type::Time { notation, unit }, _) => self.out.zigzag(time(*notation, *unit, token)?),
            (Type::Enum(symbols), Token::String(symbol)) => {
                let unknown = || Misfit::new("is none of the symbols of its enum");
                self.out.zigzag(*symbols.get(&**symbol).ok_or_else(unknown)? as i64);
            }
            _ => return Err(mismatch()),
        }
        Ok(())
    }

    /// `size` is that of a `fixed`.
    fn end_bytes(&mut self, start: usize, size: Option<usize>) -> Result<(), Misfit> {
        let length = self.out.len() - start;
        match size {
            None => self.out.prefix(start, |out| out.zigzag(length as i64)),
            Some(size) if size == length => {}
            Some(size) => return Err(Misfit::new(format!("does not make exactly {size} bytes"))),
        }
        Ok(())
    }
}

/// The count of units, which a number gives as it is.
fn time(notation: Notation, unit: i128, token: &Token<'_>) -> Result<i64, Misfit> {
    let count = match token {
        Token::Number(number) => number.integer::<i64>("its type of time")?.into(),
        Token::String(text) => {
            let unreadable = || Misfit::new(format!("is no {}", notation.example()));
            let nanoseconds = notation.nanoseconds(text).ok_or_else(unreadable)?;
            if nanoseconds % unit != 0 {
                return Err(Misfit::new("has a finer fraction of a second than its type holds"));
            }
            nanoseconds / unit
        }
        _ => return Err(token.is_not("a date or time")),
    };
    let is_in_range = match notation {
        Notation::Date => i32::try_from(count).is_ok(),
        Notation::Time => (0..DAY / unit).contains(&count),
        Notation::Timestamp | Notation::LocalTimestamp => true,
    };
    let count = count.try_into().ok().filter(|_| is_in_range);
    count.ok_or_else(|| Misfit::new("is out of the range of its type of time"))
}

impl Type {
    pub(super) fn in_words(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Int | Self::Long => "an integer",
            Self::Float | Self::Double => "a number",
            Self::String => "a string",
            Self::Bytes(_) => "base64",
            Self::Uuid(_) => "a UUID",
            Self::Decimal { .. } => "a decimal",
            Self::Time { .. } => "a date or time",
            Self::Enum(_) => "the symbol of an enum",
            Self::Array(_) => "an array",
            Self::Map(_) | Self::Record(_) => "an object",
            Self::Union(_) => "a union",
        }
    }
}
