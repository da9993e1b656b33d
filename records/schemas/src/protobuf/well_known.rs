//! The messages that JSON does not write as an object of their fields.

use std::ops::RangeInclusive;

use protox::prost_reflect::{Kind, MessageDescriptor};

use super::writer::Writer;
use crate::{
    Misfit,
    json::{Json, Token},
    number::{MAX_PRECISION, Number},
    time::{Notation, SECOND},
};

/// The years 1 to 9999.
const TIMESTAMP_SECONDS: RangeInclusive<i128> = -62_135_596_800..=253_402_300_799;
const MAX_DURATION_SECONDS: i128 = 315_576_000_000;

pub(super) fn holds_null(kind: &Kind) -> bool {
    match kind {
        Kind::Message(message) => message.full_name() == "google.protobuf.Value",
        Kind::Enum(values) => values.full_name() == "google.protobuf.NullValue",
        _ => false,
    }
}

impl Writer<'_> {
    /// `None` for any other message.
    pub(super) fn well_known(
        &mut self,
        message: &MessageDescriptor,
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Option<Result<(), Misfit>> {
        if message.full_name() == "confluent.type.Decimal" {
            return token.number().map(|number| self.decimal(number));
        }
        let number = match (message.full_name().strip_prefix("google.protobuf.")?, token) {
            ("Timestamp", _) => return Some(self.timestamp(token)),
            ("Duration", _) => return Some(self.duration(token)),
            ("FieldMask", _) => return Some(self.field_mask(token)),
            ("Any", _) => {
                return Some(Err(Misfit::new("is a google.protobuf.Any, which is not supported")));
            }
            ("Value", Token::Null) => 1,
            ("Value", Token::Number(_)) => 2,
            ("Value", Token::String(_)) => 3,
            ("Value", Token::Bool(_)) => 4,
            ("Value", Token::Object) => 5,
            ("Value", Token::Array) => 6,
            (
                "Struct" | "ListValue" | "DoubleValue" | "FloatValue" | "Int64Value"
                | "UInt64Value" | "Int32Value" | "UInt32Value" | "BoolValue" | "StringValue"
                | "BytesValue",
                _,
            ) => 1,
            _ => return None,
        };
        Some(self.field(&message.get_field(number)?, token, json))
    }

    fn timestamp(&mut self, token: &Token<'_>) -> Result<(), Misfit> {
        let Token::String(text) = token else { return Err(token.is_not("a time as a string")) };
        let time = Notation::Timestamp.nanoseconds(text);
        let time = time.filter(|time| TIMESTAMP_SECONDS.contains(&time.div_euclid(SECOND)));
        let unreadable = || Misfit::new(format!("is no {}", Notation::Timestamp.example()));
        let time = time.ok_or_else(unreadable)?;
        self.integer(1, time.div_euclid(SECOND));
        self.integer(2, time.rem_euclid(SECOND));
        Ok(())
    }

    fn duration(&mut self, token: &Token<'_>) -> Result<(), Misfit> {
        let Token::String(text) = token else { return Err(token.is_not("a duration as a string")) };
        let time = text.strip_suffix('s').and_then(Number::parse).and_then(|it| it.scaled(9));
        let time = time.filter(|time| (time / SECOND).abs() <= MAX_DURATION_SECONDS);
        let time = time.ok_or_else(|| Misfit::new("is no duration such as 1.5s"))?;
        self.integer(1, time / SECOND);
        self.integer(2, time % SECOND);
        Ok(())
    }

    /// JSON has the paths in camel case, with commas between them.
    fn field_mask(&mut self, token: &Token<'_>) -> Result<(), Misfit> {
        let Token::String(text) = token else { return Err(token.is_not("paths as a string")) };
        for path in text.split(',').filter(|_| !text.is_empty()) {
            let start = self.out.len();
            for byte in path.bytes() {
                self.out.bytes.extend(byte.is_ascii_uppercase().then_some(b'_'));
                self.out.bytes.push(byte.to_ascii_lowercase());
            }
            self.delimit(1, start);
        }
        Ok(())
    }

    /// It keeps the scale that it was written with.
    fn decimal(&mut self, number: Number<'_>) -> Result<(), Misfit> {
        let (start, scale) = (self.out.len(), number.scale.clamp(0, MAX_PRECISION));
        number.unscaled(scale, MAX_PRECISION, &mut self.out.bytes)?;
        self.delimit(1, start);
        self.integer(2, number.precision(scale).unwrap_or(0).max(1).into());
        self.integer(3, scale.into());
        Ok(())
    }

    fn integer(&mut self, number: u64, value: i128) {
        if value != 0 {
            self.out.varint(number << 3);
            self.out.varint(value as u64);
        }
    }
}
