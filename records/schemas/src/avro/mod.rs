//! Avro's binary encoding, straight from JSON text.
//!
//! The crate `apache-avro` wants a tree of values with each union's branch already chosen, and makes that choice by
//! rounding. So the schema is read here too.

mod parser;
mod union;
mod writer;

use std::{collections::HashMap, rc::Rc};

use self::{parser::Parser, writer::Writer};
use crate::{Misfit, Output, json::Json, time::Notation};

pub struct Avro {
    /// They refer to each other by index, so a recursive type is no cycle in memory.
    types: Vec<Type>,
    root: usize,
}

#[derive(Clone)]
enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// With a size it is a `fixed`, as are the next two.
    Bytes(Option<usize>),
    Uuid(Option<usize>),
    Decimal {
        size: Option<usize>,
        precision: i64,
        scale: i64,
    },
    /// A count of units, each of so many nanoseconds.
    Time {
        notation: Notation,
        unit: i128,
    },
    Enum(Rc<HashMap<String, usize>>),
    Array(usize),
    Map(usize),
    Record(Rc<Record>),
    Union(Vec<usize>),
}

struct Record {
    full_name: String,
    fields: Vec<Field>,
    /// The indexes of the fields, in the order of [`name_order`].
    by_name: Vec<usize>,
}

struct Field {
    name: String,
    kind: usize,
    /// As JSON.
    default: Option<String>,
}

impl Avro {
    pub fn parse(text: &str, referenced: &[(String, String)]) -> Result<Self, String> {
        let mut parser = Parser::default();
        let root = parser.document(text)?;
        for (name, text) in referenced {
            parser.document(text).map_err(|why| format!("{why}, in the reference {name:?}"))?;
        }
        Ok(Self { types: parser.finish()?, root })
    }

    pub fn encode(&self, mut json: Json<'_>, out: &mut Output) -> Result<(), Misfit> {
        Writer::new(&self.types, out, json.unread_bytes()).value(self.root, &mut json)?;
        json.end()
    }
}

impl Record {
    fn find(&self, name: &str) -> Option<usize> {
        let order = |index: &usize| name_order(&self.fields[*index].name);
        self.by_name.binary_search_by_key(&name_order(name), order).ok().map(|at| self.by_name[at])
    }
}

/// Most comparisons end at the length.
fn name_order(name: &str) -> (usize, &str) {
    (name.len(), name)
}
