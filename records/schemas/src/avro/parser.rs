//! Reads Avro schemas. A name may be used before the schema that defines it is read.

use std::{collections::HashMap, rc::Rc};

use serde_json::Value;

use super::{Field, Record, Type, name_order};
use crate::{
    json::schema_tree,
    number::MAX_PRECISION,
    time::{DAY, Notation},
};

const MAX_FIXED_BYTES: u64 = 1 << 20;

/// Each logical type, the type beneath it, and its unit in nanoseconds.
const TIMES: [(&str, &str, Notation, i128); 9] = [
    ("date", "int", Notation::Date, DAY),
    ("time-millis", "int", Notation::Time, 1_000_000),
    ("time-micros", "long", Notation::Time, 1000),
    ("timestamp-millis", "long", Notation::Timestamp, 1_000_000),
    ("timestamp-micros", "long", Notation::Timestamp, 1000),
    ("timestamp-nanos", "long", Notation::Timestamp, 1),
    ("local-timestamp-millis", "long", Notation::LocalTimestamp, 1_000_000),
    ("local-timestamp-micros", "long", Notation::LocalTimestamp, 1000),
    ("local-timestamp-nanos", "long", Notation::LocalTimestamp, 1),
];

#[derive(Default)]
pub(super) struct Parser {
    types: Vec<Type>,
    defined: HashMap<String, usize>,
    /// Each use of a name: the type that stands in for it, its full name, and the name as written.
    uses: Vec<(usize, String, String)>,
}

impl Parser {
    pub fn document(&mut self, text: &str) -> Result<usize, String> {
        self.schema(&schema_tree(text)?, "")
    }

    pub fn finish(mut self) -> Result<Vec<Type>, String> {
        for (index, full_name, name) in &self.uses {
            let defined = self.defined.get(full_name).or(self.defined.get(name));
            let defined = defined
                .ok_or_else(|| format!("neither it nor a reference defines {full_name:?}"))?;
            self.types[*index] = self.types[*defined].clone();
        }
        Ok(self.types)
    }

    fn add(&mut self, kind: Type) -> usize {
        self.types.push(kind);
        self.types.len() - 1
    }

    fn schema(&mut self, schema: &Value, namespace: &str) -> Result<usize, String> {
        if let Value::Array(branches) = schema {
            return self.union(branches, namespace);
        }
        let Some(name) = schema.as_str().or(schema["type"].as_str()) else {
            let inner = schema.get("type").ok_or("a type is no name, object or union")?;
            return self.schema(inner, namespace);
        };
        let kind = match name {
            "record" | "error" | "enum" | "fixed" if schema.is_object() => {
                return self.definition(name, schema, namespace);
            }
            "array" if schema.is_object() => Type::Array(self.schema(&schema["items"], namespace)?),
            "map" if schema.is_object() => Type::Map(self.schema(&schema["values"], namespace)?),
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "int" => time(schema, name).unwrap_or(Type::Int),
            "long" => time(schema, name).unwrap_or(Type::Long),
            "float" => Type::Float,
            "double" => Type::Double,
            "string" if schema["logicalType"] == "uuid" => Type::Uuid(None),
            "string" => Type::String,
            "bytes" => bytes(schema, None)?,
            _ => {
                self.uses.push((self.types.len(), full_name(name, namespace), name.into()));
                Type::Null
            }
        };
        Ok(self.add(kind))
    }

    fn union(&mut self, branches: &[Value], namespace: &str) -> Result<usize, String> {
        let branches = branches.iter().map(|branch| self.schema(branch, namespace));
        let branches = branches.collect::<Result<Vec<_>, _>>()?;
        if branches.iter().any(|branch| matches!(self.types[*branch], Type::Union(_))) {
            return Err("a union holds a union".into());
        }
        Ok(self.add(Type::Union(branches)))
    }

    fn definition(&mut self, kind: &str, schema: &Value, namespace: &str) -> Result<usize, String> {
        let name = schema["name"].as_str().ok_or_else(|| format!("a {kind} has no name"))?;
        let name = full_name(name, schema["namespace"].as_str().unwrap_or(namespace));
        let lacks = |what: &str| format!("the {kind} {name:?} has no usable {what}");
        let kind = match kind {
            "fixed" => {
                let size = schema["size"].as_u64().filter(|size| *size <= MAX_FIXED_BYTES);
                bytes(schema, Some(size.ok_or_else(|| lacks("size"))? as usize))?
            }
            "enum" => {
                let symbols = schema["symbols"].as_array().and_then(|symbols| {
                    let numbered = symbols.iter().zip(0..);
                    numbered.map(|(symbol, index)| Some((symbol.as_str()?.into(), index))).collect()
                });
                Type::Enum(Rc::new(symbols.ok_or_else(|| lacks("symbols"))?))
            }
            _ => {
                let fields = schema["fields"].as_array().ok_or_else(|| lacks("fields"))?;
                Type::Record(Rc::new(self.record(&name, fields)?))
            }
        };
        let index = self.add(kind);
        self.defined.entry(name).or_insert(index);
        Ok(index)
    }

    fn record(&mut self, full_name: &str, fields: &[Value]) -> Result<Record, String> {
        let namespace = full_name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        let field = |field: &Value| {
            let name = field["name"].as_str();
            Ok(Field {
                name: name.ok_or_else(|| format!("a field of {full_name:?} has no name"))?.into(),
                kind: self.schema(&field["type"], namespace)?,
                default: field.get("default").map(Value::to_string),
            })
        };
        let fields = fields.iter().map(field).collect::<Result<Vec<_>, String>>()?;
        let mut by_name = Vec::from_iter(0..fields.len());
        by_name.sort_by_key(|index| name_order(&fields[*index].name));
        Ok(Record { full_name: full_name.into(), fields, by_name })
    }
}

fn full_name(name: &str, namespace: &str) -> String {
    match name.contains('.') || namespace.is_empty() {
        true => name.trim_start_matches('.').into(),
        false => format!("{namespace}.{name}"),
    }
}

fn time(schema: &Value, base: &str) -> Option<Type> {
    let found = TIMES.iter().find(|known| schema["logicalType"] == known.0 && base == known.1);
    found.map(|&(_, _, notation, unit)| Type::Time { notation, unit })
}

/// A decimal that cannot be encoded is refused. As plain bytes, its digits could pass for base64.
fn bytes(schema: &Value, size: Option<usize>) -> Result<Type, String> {
    match schema["logicalType"].as_str() {
        Some("uuid") if size == Some(16) => Ok(Type::Uuid(size)),
        Some("decimal") => {
            let scale = schema.get("scale").map_or(Some(0), Value::as_i64);
            match (schema["precision"].as_i64(), scale) {
                (Some(precision @ 1..=MAX_PRECISION), Some(scale @ 0..)) if scale <= precision => {
                    Ok(Type::Decimal { size, precision, scale })
                }
                _ => Err(format!(
                    "a decimal needs a precision from 1 to {MAX_PRECISION}, and a scale no larger"
                )),
            }
        }
        Some("big-decimal") => Err("the logical type big-decimal is not supported".into()),
        _ => Ok(Type::Bytes(size)),
    }
}
