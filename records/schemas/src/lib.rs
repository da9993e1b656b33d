//! Encodes an event's JSON with a schema from a registry, in Confluent's framing. No I/O.
//!
//! A reader gets the very values that were written, or the JSON is a [`Misfit`]. The same JSON and schema always give
//! the same bytes, which `verify` relies on.

mod avro;
mod binary;
mod json;
mod json_schema;
mod misfit;
mod number;
mod output;
mod protobuf;
mod schema;
mod time;

pub use misfit::Misfit;
pub use output::Output;
pub use schema::{Encoder, Schema, SchemaReference, SchemaText, schema_id};

#[cfg(test)]
mod tests;
