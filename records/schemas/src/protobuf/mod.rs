//! Protobuf's binary encoding, from JSON in its usual mapping.
//!
//! `protox` compiles the schema. The JSON is not left to `prost-reflect`, which rounds numbers and takes the last of two
//! members with one name.

mod imports;
mod well_known;
mod writer;

use protox::{Compiler, prost_reflect::MessageDescriptor};

use self::{imports::Files, writer::Writer};
use crate::{Misfit, Output, json::Json};

/// What the compiler may take for each level of an option's value, in a debug build.
const STACK_PER_LEVEL: usize = 16 << 10;
const MAX_STACK: usize = 256 << 20;

pub struct Protobuf {
    /// Those of the file in order, and then those within them.
    messages: Vec<MessageDescriptor>,
}

impl Protobuf {
    pub fn parse(text: &str, referenced: &[(String, String)]) -> Result<Self, String> {
        let texts = referenced.iter().map(|(_, text)| text.as_str()).chain([text]);
        let levels = texts.map(|text| text.matches(['{', '<']).count()).max().unwrap_or(0);
        let stack = (levels + 256) * STACK_PER_LEVEL;
        if stack > MAX_STACK {
            return Err("it has too many definitions in one file".into());
        }
        let mut compiler = Compiler::with_file_resolver(Files::new(text, referenced));
        stacker::maybe_grow(stack, stack, || compiler.open_file(Files::MAIN).map(drop))
            .map_err(|error| error.to_string())?;
        let file = compiler.descriptor_pool().get_file_by_name(Files::MAIN);
        let mut messages = Vec::from_iter(file.iter().flat_map(|file| file.messages()));
        let mut next = 0;
        while let Some(message) = messages.get(next).cloned() {
            messages.extend(message.child_messages().filter(|child| !child.is_map_entry()));
            next += 1;
        }
        if messages.is_empty() {
            Err("it defines no message".into())
        } else {
            Ok(Self { messages })
        }
    }

    /// The message whose name the subject ends in, or else the first, as with Confluent's converters.
    pub fn message_for(&self, subject: &str) -> usize {
        let ends_in = |name: &str| {
            subject.strip_suffix(name).is_some_and(|it| it.is_empty() || it.ends_with(['.', '-']))
        };
        let by_full_name = self.messages.iter().rposition(|message| ends_in(message.full_name()));
        by_full_name.or(self.messages.iter().position(|it| ends_in(it.name()))).unwrap_or(0)
    }

    pub fn encode(&self, index: usize, mut json: Json<'_>, out: &mut Output) -> Result<(), Misfit> {
        let message = &self.messages[index];
        // A descriptor's path has the number of a list before each index.
        match message.path() {
            [_, 0] => out.zigzag(0),
            path => {
                out.zigzag(path.len() as i64 / 2);
                path.iter().skip(1).step_by(2).for_each(|index| out.zigzag((*index).into()));
            }
        }
        let token = json.token()?;
        Writer::new(out).message(message, &token, &mut json)?;
        json.end()
    }
}
