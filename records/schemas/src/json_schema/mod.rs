//! Validates JSON against a JSON Schema. The text itself is sent as it is.

mod workload;

use std::{collections::HashSet, error::Error};

use boon::{
    Compiler, Draft, ErrorKind, InstanceToken, SchemaIndex, Schemas, UrlLoader, ValidationError,
};
use serde_json::Value;

use self::workload::Workload;
use crate::{
    Misfit,
    json::{Json, schema_tree},
    number::Number,
};

/// What a relative `$ref` is resolved against, unless there is an `$id`. Nothing is fetched from it.
const BASE: &str = "https://schema.invalid/the-schema";

/// The validator takes up to 15 KiB for each subschema that it enters, in a debug build.
const STACK_PER_SUBSCHEMA: usize = 20 << 10;
/// Of address space. Only what is used takes memory.
const MAX_STACK: usize = 1 << 30;
const COMPILER_STACK: usize = 32 << 20;

pub struct JsonSchema {
    schemas: Schemas,
    root: SchemaIndex,
    /// The members that the schema names. Any other name is data.
    properties: HashSet<String>,
    /// It has `patternProperties`, so a member that it refuses may be the key of a map.
    has_patterns: bool,
    workload: Workload,
}

/// The only schemas that a `$ref` can lead to, beside the drafts' own.
struct References(Vec<(String, Value)>);

impl UrlLoader for References {
    fn load(&self, url: &str) -> Result<Value, Box<dyn Error>> {
        let is_meant = |(name, schema): &&(String, Value)| {
            let start = url.strip_suffix(name.trim_start_matches(['.', '/']));
            schema["$id"] == url || start.is_some_and(|it| it.is_empty() || it.ends_with('/'))
        };
        let found = self.0.iter().filter(is_meant).max_by_key(|(name, _)| name.len());
        Ok(found
            .ok_or("it is none of the schema's references, and nothing else is fetched")?
            .1
            .clone())
    }
}

impl JsonSchema {
    pub fn parse(text: &str, referenced: &[(String, String)]) -> Result<Self, String> {
        let tree = schema_tree(text)?;
        let referenced =
            referenced.iter().map(|(name, text)| Ok((name.clone(), schema_tree(text)?)));
        let referenced = referenced.collect::<Result<Vec<_>, String>>()?;
        let (mut properties, mut has_patterns) = (HashSet::new(), false);
        let mut unvisited = Vec::from_iter(referenced.iter().map(|(_, it)| it).chain([&tree]));
        while let Some(value) = unvisited.pop() {
            unvisited.extend(value.as_array().into_iter().flatten());
            for (keyword, inner) in value.as_object().into_iter().flatten() {
                has_patterns |= keyword == "patternProperties";
                let named = inner.as_object().filter(|_| keyword == "properties");
                properties.extend(named.into_iter().flat_map(|it| it.keys().cloned()));
                unvisited.push(inner);
            }
        }
        let workload = Workload::of(&tree, &referenced);
        let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
        // As in Confluent's registry.
        compiler.set_default_draft(Draft::V7);
        compiler.use_loader(Box::new(References(referenced)));
        let explain = |error| format!("{error:#}").replace('\n', " ");
        compiler.add_resource(BASE, tree).map_err(explain)?;
        let compile = || compiler.compile(BASE, &mut schemas).map_err(explain);
        let root = stacker::maybe_grow(COMPILER_STACK, COMPILER_STACK, compile)?;
        Ok(Self { schemas, root, properties, has_patterns, workload })
    }

    pub fn validate(&self, json: Json<'_>) -> Result<(), Misfit> {
        let tree = json.tree(&|name| self.properties.contains(name))?;
        let nesting = self.workload.nesting(&tree).ok_or_else(|| {
            Misfit::fatal("takes too many tries, since several branches of the schema lead into the same members")
        })?;
        // Some for the validator's own calls.
        let stack = (nesting + 8) * STACK_PER_SUBSCHEMA;
        if stack > MAX_STACK {
            return Err(Misfit::fatal("is nested too deeply for a schema of this size"));
        }
        stacker::maybe_grow(stack, stack, || {
            let error = self.schemas.validate(&tree, self.root).err();
            error.as_ref().and_then(culprit).map_or(Ok(()), |error| Err(self.misfit(error)))
        })
    }

    /// The validator's own messages quote the value.
    fn misfit(&self, error: &ValidationError<'_, '_>) -> Misfit {
        let misfit = match &error.kind {
            ErrorKind::AdditionalProperties { .. } if self.has_patterns => {
                Misfit::new("is not in the schema").in_entry()
            }
            ErrorKind::AdditionalProperties { got } => {
                Misfit::unknown_member(got.first().map_or("", |name| name))
            }
            ErrorKind::Required { want } => Misfit::missing_member(want.first().unwrap_or(&"")),
            ErrorKind::Type { got, want } => {
                let wanted = Vec::from_iter(want.iter().map(|kind| kind.to_string())).join(" or ");
                Misfit::new(format!("is of type {got}, and the schema takes {wanted}"))
            }
            ErrorKind::FalseSchema => Misfit::new("is not allowed by the schema"),
            ErrorKind::RefCycle { .. } => Misfit::new("meets a $ref that leads back to itself"),
            kind => {
                let keyword = kind.keyword_path().map_or("rules", |path| path.keyword);
                Misfit::new(format!("breaks the schema's {keyword}"))
            }
        };
        error.instance_location.tokens.iter().rev().fold(misfit, |misfit, step| match step {
            InstanceToken::Prop(name) if self.properties.contains(&**name) => {
                misfit.in_member(name)
            }
            InstanceToken::Prop(_) => misfit.in_entry(),
            InstanceToken::Item(index) => misfit.in_item(*index),
        })
    }
}

/// The deepest cause of `error`. `None` if it is only the validator's floats for which 19.99 is no multiple of 0.01.
fn culprit<'e, 's, 'v>(error: &'e ValidationError<'s, 'v>) -> Option<&'e ValidationError<'s, 'v>> {
    let causes = error.causes.iter().map(culprit);
    let depth = |error: &&ValidationError<'_, '_>| error.instance_location.tokens.len();
    match &error.kind {
        ErrorKind::MultipleOf { got, want } => {
            let (value, unit) = (got.to_string(), want.to_string());
            let both = Number::parse(&value).zip(Number::parse(&unit));
            (!both.is_some_and(|(value, unit)| value.is_multiple_of(unit))).then_some(error)
        }
        _ if error.causes.is_empty() => Some(error),
        ErrorKind::AnyOf | ErrorKind::OneOf(None) => {
            causes.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(depth)
        }
        ErrorKind::Group
        | ErrorKind::Schema { .. }
        | ErrorKind::Reference { .. }
        | ErrorKind::AllOf => causes.flatten().next(),
        _ => Some(error),
    }
}
