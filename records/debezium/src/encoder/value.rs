//! A column's value as Kafka Connect holds it, before a converter writes it.

use std::borrow::Cow;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE},
};

use super::{expand::Json, java::Decimal, time};
use crate::mapping::{BinaryMode, DecimalMode, Kind, Modes};

/// Each item of an array takes many times its text in memory.
const MAX_ARRAY_ITEMS: usize = 1 << 18;

pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
    Decimal(Decimal),
    /// Of a `numeric` with no scale of its own.
    VariableDecimal(Decimal),
    /// A `java.util.Date`, and the number that stands for it in JSON.
    Date {
        millis: i64,
        number: i64,
    },
    List(Vec<Value<'a>>),
    Json(Json<'a>),
}

impl<'a> Value<'a> {
    /// From PostgreSQL's text. `None` for what has no representation, such as NaN as a precise decimal.
    pub fn read(text: &'a str, kind: &Kind, modes: &Modes) -> Option<Self> {
        match kind {
            Kind::Text | Kind::Json | Kind::Uuid | Kind::Xml | Kind::Ltree | Kind::Enum => {
                Some(Self::Text(text.into()))
            }
            Kind::Array(item) => array(text, item, modes).map(Self::List),
            _ => scalar(text, kind, modes),
        }
    }

    /// Whether it makes a tombstone: NULL, or text of which Java's `trim` leaves nothing.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) => text.bytes().all(|byte| byte <= b' '),
            other => matches!(other, Self::Null),
        }
    }
}

fn scalar(text: &str, kind: &Kind, modes: &Modes) -> Option<Value<'static>> {
    Some(match kind {
        Kind::Bool => Value::Bool(matches!(text, "t" | "true")),
        Kind::Integer(_) => Value::Integer(text.parse().ok()?),
        Kind::Float(32) => Value::Float(text.parse().ok()?),
        Kind::Float(_) => Value::Double(text.parse().ok()?),
        Kind::Decimal(digits) => decimal(text, digits.map(|(_, scale)| scale), modes.decimal)?,
        Kind::Bytes => {
            let digits = text.strip_prefix("\\x")?;
            let bytes = hex::decode(digits).ok()?;
            match modes.binary {
                BinaryMode::Bytes => Value::Bytes(bytes),
                BinaryMode::Base64 => Value::Text(BASE64_STANDARD.encode(bytes).into()),
                BinaryMode::Base64UrlSafe => Value::Text(BASE64_URL_SAFE.encode(bytes).into()),
                BinaryMode::Hex => Value::Text(digits.to_owned().into()),
            }
        }
        Kind::Date
        | Kind::Time(_)
        | Kind::Timestamp(_)
        | Kind::ZonedTime
        | Kind::ZonedTimestamp(_)
        | Kind::Interval => time::read(text, kind, modes)?,
        _ => Value::Text(text.to_owned().into()),
    })
}

fn decimal(text: &str, scale: Option<u16>, mode: DecimalMode) -> Option<Value<'static>> {
    let number = || {
        let number = Decimal::parse(text)?;
        match scale {
            Some(scale) => number.rescaled(scale.into()),
            None => Some(number),
        }
    };
    Some(match (mode, text) {
        (DecimalMode::Double, _) => Value::Double(text.parse().ok()?),
        (DecimalMode::String, "NaN") => Value::Text("NAN".into()),
        (DecimalMode::String, "Infinity") => Value::Text("POSITIVE_INFINITY".into()),
        (DecimalMode::String, "-Infinity") => Value::Text("NEGATIVE_INFINITY".into()),
        (DecimalMode::String, _) => Value::Text(number()?.plain().into()),
        (DecimalMode::Precise, _) if scale.is_some() => Value::Decimal(number()?),
        (DecimalMode::Precise, _) => Value::VariableDecimal(number()?.trimmed()),
    })
}

/// From `{a,"b c",NULL}`. An array of several dimensions has no representation.
fn array(text: &str, kind: &Kind, modes: &Modes) -> Option<Vec<Value<'static>>> {
    // Bounds come first where they do not start at 1.
    let mut rest = text.split_once('{')?.1.strip_suffix('}')?.chars();
    let mut items = Vec::new();
    while !rest.as_str().is_empty() {
        let (mut item, mut is_open, is_quoted) =
            (String::new(), false, rest.as_str().starts_with('"'));
        while let Some(next) = rest.next() {
            match next {
                '"' => is_open = !is_open,
                '\\' => item.push(rest.next()?),
                '{' if !is_open => return None,
                ',' if !is_open => break,
                _ => item.push(next),
            }
        }
        let is_null = !is_quoted && item == "NULL";
        items.push(if is_null { Value::Null } else { scalar(&item, kind, modes)? });
        if items.len() > MAX_ARRAY_ITEMS {
            return None;
        }
    }
    Some(items)
}
