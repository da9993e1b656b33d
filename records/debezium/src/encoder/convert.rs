//! The bytes that Kafka Connect's converters make of a value.

use std::io::Write;

use super::{expand, field::Field, java, time, value::Value};
use crate::mapping::{Converter, Kind, Modes};

pub struct Item<'a> {
    pub field: &'a Field,
    pub value: Value<'a>,
}

/// Replaces `out`. Gives false for a null, which has no bytes.
pub fn item(
    converter: &Converter,
    modes: &Modes,
    item: &Item<'_>,
    out: &mut Vec<u8>,
) -> Result<bool, String> {
    out.clear();
    let name = &item.field.name;
    match (converter.for_kind(&item.field.kind, modes), &item.value) {
        (converter @ Converter::Json { schemas, .. }, _) => {
            let style = Style::of(converter);
            if *schemas {
                out.extend(b"{\"schema\":");
                item.write_schema(style, out)?;
                out.extend(b"},\"payload\":");
            }
            item.write(style, out)?;
            out.extend(schemas.then_some(b'}'));
        }
        (_, Value::Null) => return Ok(false),
        (Converter::Bytes { .. }, Value::Bytes(bytes)) => out.extend(bytes),
        (Converter::Bytes { .. }, _) => {
            return Err(format!("has no bytes in {name:?}, and its converter takes nothing else"));
        }
        (Converter::String, Value::Json(_)) => {
            return Err(format!(
                "has a structure in {name:?}, of which StringConverter gives Java's debug text; \
                 write it as a string, or use JsonConverter"
            ));
        }
        (_, Value::Text(text)) => out.extend(text.as_bytes()),
        (_, Value::Bytes(bytes)) => java::base64(bytes, false, out),
        (converter, _) => item.write(Style::of(converter), out)?,
    }
    Ok(true)
}

/// Replaces `out` with a struct. `tail` is what its schema says after `optional`.
pub fn envelope(
    converter: &Converter,
    members: &[(&str, &Item<'_>)],
    tail: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), String> {
    let style = Style::of(converter);
    out.clear();
    if style.has_schema {
        out.extend(br#"{"schema":{"type":"struct","fields":["#);
        for (index, (name, item)) in members.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            item.write_schema(style, out)?;
            out.extend(b",\"field\":");
            java::json_string(name, out);
            out.push(b'}');
        }
        out.extend([br#"],"optional":false"#, tail, br#"},"payload":"#].concat());
    }
    for (index, (name, item)) in members.iter().enumerate() {
        out.push(if index == 0 { b'{' } else { b',' });
        java::json_string(name, out);
        out.push(b':');
        item.write(style, out)?;
    }
    out.extend(if style.has_schema { "}}" } else { "}" }.as_bytes());
    Ok(())
}

impl Item<'_> {
    fn write(&self, style: Style, out: &mut Vec<u8>) -> Result<(), String> {
        style.write(&self.value, out).ok_or_else(|| self.too_large())
    }

    /// Without the closing brace.
    fn write_schema(&self, style: Style, out: &mut Vec<u8>) -> Result<(), String> {
        let field = self.field;
        if let Value::Json(json) = &self.value {
            return json.write_schema(&field.name, out).ok_or_else(|| self.too_large());
        }
        if field.kind == Kind::Member {
            let kind = match self.value {
                Value::Null => "bytes",
                Value::Bool(_) => "boolean",
                Value::Integer(number) => expand::integer_type(number),
                Value::Double(_) => "double",
                _ => "string",
            };
            let _ = write!(out, r#"{{"type":"{kind}","optional":true"#);
            return Ok(());
        }
        out.extend(field.schema.as_bytes());
        // A struct cannot be a default.
        if let Some(default) = field.default().filter(|it| !matches!(it, Value::VariableDecimal(_)))
        {
            out.extend(b",\"default\":");
            style.write(&default, out).ok_or_else(|| self.too_large())?;
        }
        Ok(())
    }

    fn too_large(&self) -> String {
        let (name, limit) = (&self.field.name, outbox_model::MAX_EVENT_BYTES >> 20);
        format!(
            "has a value in {name:?} that is too large once it is converted; the limit is {limit} MiB"
        )
    }
}

/// JSON, or the text of a header, which resembles it.
#[derive(Clone, Copy)]
struct Style {
    is_json: bool,
    has_schema: bool,
    decimal_digits: bool,
}

impl Style {
    fn of(converter: &Converter) -> Self {
        match *converter {
            Converter::Json { schemas, numeric_decimals } => {
                Self { is_json: true, has_schema: schemas, decimal_digits: numeric_decimals }
            }
            _ => Self { is_json: false, has_schema: false, decimal_digits: true },
        }
    }

    fn write(self, value: &Value<'_>, out: &mut Vec<u8>) -> Option<()> {
        match value {
            Value::Null => out.extend(b"null"),
            Value::Bool(value) => write!(out, "{value}").ok()?,
            Value::Integer(number) => write!(out, "{number}").ok()?,
            Value::Float(number) => self.float(&java::float(number), number.is_finite(), out),
            Value::Double(number) => self.float(&java::float(number), number.is_finite(), out),
            Value::Text(text) if self.is_json => expand::string(text, out)?,
            Value::Text(text) => {
                write!(out, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")).ok()?;
            }
            Value::Bytes(bytes) => java::base64(bytes, true, out),
            Value::Decimal(number) if self.decimal_digits => out.extend(number.text().as_bytes()),
            Value::Decimal(number) => java::base64(&number.unscaled()?, true, out),
            Value::VariableDecimal(number) => {
                write!(out, "{{\"scale\":{},\"value\":", number.scale).ok()?;
                java::base64(&number.unscaled()?, true, out);
                out.push(b'}');
            }
            Value::Date { number, .. } if self.is_json => write!(out, "{number}").ok()?,
            Value::Date { millis, .. } => out.extend(time::connect_text(*millis)?.as_bytes()),
            Value::List(items) => {
                out.push(b'[');
                for (index, item) in items.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    self.write(item, out)?;
                }
                out.push(b']');
            }
            Value::Json(json) => json.write(self.has_schema, out)?,
        }
        Some(())
    }

    fn float(self, text: &str, is_finite: bool, out: &mut Vec<u8>) {
        if self.is_json && !is_finite {
            java::json_string(text, out);
        } else {
            out.extend(text.as_bytes());
        }
    }
}
