//! Gets a schema with all that it refers to, and compiles it.

use std::{collections::VecDeque, rc::Rc};

use outbox_crds::{Problem, Reason};
use outbox_schemas::{Encoder, Output, Schema, SchemaText};

use crate::ports::{RegisteredSchema, SchemaRegistry};

const MAX_REFERENCES: usize = 200;
const MAX_REFERENCED_BYTES: usize = 8 << 20;

/// The version of a subject that events are encoded with.
pub struct Version {
    pub number: u32,
    pub encoder: Encoder,
}

impl Version {
    /// The error completes a sentence about the event.
    pub fn encode(&self, subject: &str, json: &[u8], out: &mut Output) -> Result<(), String> {
        self.encoder.encode(json, out).map_err(|misfit| {
            format!("does not fit version {} of the subject {subject:?}: {misfit}", self.number)
        })
    }
}

/// With no `number`, the latest. `known` gives the schema if it is compiled already.
pub async fn version(
    registry: &impl SchemaRegistry,
    (subject, number): (&str, Option<u32>),
    known: impl FnOnce(&RegisteredSchema) -> Option<Rc<Schema>>,
) -> Result<Version, Problem> {
    let Some(found) = registry.version(subject, number).await? else {
        let cause = format!("the registry has no {}", name_version(subject, number));
        return Err(Problem::new(Reason::SubjectMissing, cause));
    };
    let schema = match known(&found) {
        Some(schema) => schema,
        None => {
            let name = name_version(subject, Some(found.version));
            compile(registry, (context_of(subject), found.id), found.text, &name).await?
        }
    };
    Ok(Version { number: found.version, encoder: Encoder::new(schema, subject) })
}

/// The start of a subject that names one of Confluent's contexts, such as `:.shop:`. Each has ids of its own.
pub fn context_of(subject: &str) -> &str {
    let end = subject.strip_prefix(":.").and_then(|rest| rest.find(':'));
    end.map_or("", |end| &subject[..end + 3])
}

/// `None` if the registry has no schema with this id that anything could be encoded with.
pub async fn by_id(
    registry: &impl SchemaRegistry,
    context: &str,
    id: u32,
) -> Result<Option<Rc<Schema>>, Problem> {
    let Some(text) = registry.schema(context, id).await? else { return Ok(None) };
    match compile(registry, (context, id), text, &format!("the schema {id}")).await {
        Err(problem) if problem.reason == Reason::SchemaUnusable => Ok(None),
        compiled => compiled.map(Some),
    }
}

/// `name` is what a message calls the schema.
async fn compile(
    registry: &impl SchemaRegistry,
    (context, id): (&str, u32),
    text: SchemaText,
    name: &str,
) -> Result<Rc<Schema>, Problem> {
    let unusable =
        |why: String| Problem::new(Reason::SchemaUnusable, format!("{name} cannot be used: {why}"));
    let mut unread = VecDeque::from_iter(text.references.iter().flatten().cloned());
    let (mut referenced, mut bytes) = (Vec::<(String, String)>::new(), 0);
    while let Some(reference) = unread.pop_front() {
        if referenced.iter().any(|(name, _)| *name == reference.name) {
            continue;
        }
        let inherited = if context_of(&reference.subject).is_empty() { context } else { "" };
        let subject = &format!("{inherited}{}", reference.subject);
        let number = reference.version.try_into().ok();
        let Some(RegisteredSchema { text, .. }) = registry.version(subject, number).await? else {
            return Err(unusable(format!("the registry has no {}", name_version(subject, number))));
        };
        bytes += text.schema.len();
        if referenced.len() == MAX_REFERENCES || bytes > MAX_REFERENCED_BYTES {
            let most = MAX_REFERENCED_BYTES >> 20;
            return Err(unusable(format!(
                "it refers to more than {MAX_REFERENCES} schemas, or {most} MiB"
            )));
        }
        unread.extend(text.references.into_iter().flatten());
        referenced.push((reference.name, text.schema));
    }
    Schema::new(id, text, &referenced).map(Rc::new).map_err(unusable)
}

fn name_version(subject: &str, number: Option<u32>) -> String {
    match number {
        Some(number) => format!("version {number} of the subject {subject:?}"),
        None => format!("subject {subject:?}"),
    }
}
