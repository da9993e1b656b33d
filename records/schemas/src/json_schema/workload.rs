//! Counts the subschemas that validating a value would enter. The validator cannot be interrupted, and where several
//! branches recurse into one member, each level of the value multiplies its work.

use std::{collections::HashMap, ptr};

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// So many steps are always allowed. They take some milliseconds.
const FEW_STEPS: usize = 100_000;
/// No value gets more, however large it and the schema are.
const MOST_STEPS: usize = 10_000_000;

/// One subschema, with the indexes of those that it may apply.
#[derive(Default)]
struct Subschema {
    on_the_value: Vec<usize>,
    then: Option<(Condition, usize)>,
    on_member: HashMap<String, usize>,
    on_unnamed_members: Vec<usize>,
    on_each_member: Vec<usize>,
    on_first_items: Vec<usize>,
    on_later_items: Vec<usize>,
    on_each_item: Vec<usize>,
}

/// As much of an `if` as tells the usual variants apart.
struct Condition {
    required: Vec<String>,
    /// Members, each with the values that it may have.
    choices: Vec<(String, Vec<Value>)>,
}

impl Condition {
    fn of(schema: &Value) -> Self {
        // Up to draft 7, all beside a `$ref` is ignored.
        let plain = |schema: &Value| schema.get("$ref").is_none();
        let schema = if plain(schema) { schema } else { &Value::Null };
        let choice = |(name, member): (&String, &Value)| {
            let constant = member.get("const").map(std::slice::from_ref);
            let values = constant.or(member["enum"].as_array().map(Vec::as_slice))?;
            plain(member).then(|| (name.clone(), values.to_vec()))
        };
        let required = schema["required"].as_array().into_iter().flatten();
        Self {
            required: required.filter_map(Value::as_str).map(String::from).collect(),
            choices: schema["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(choice)
                .collect(),
        }
    }

    fn may_hold(&self, value: &Value) -> bool {
        let Some(members) = value.as_object() else { return true };
        // Only text, since equal numbers can be written in several ways.
        let text = |name: &String| members.get(name).filter(|member| member.is_string());
        self.required.iter().all(|name| members.contains_key(name))
            && self
                .choices
                .iter()
                .all(|(name, values)| text(name).is_none_or(|it| values.contains(it)))
    }
}

pub struct Workload {
    /// The root is first.
    subschemas: Vec<Subschema>,
    /// If it is not certain where some reference leads: how many subschemas there can be.
    most_subschemas: Option<usize>,
}

struct Walk {
    /// The subschemas that lead to the present one.
    path: Vec<usize>,
    deepest: usize,
    steps_left: usize,
}

impl Workload {
    /// `referenced` has the schemas that `root` refers to, by name.
    pub fn of(root: &Value, referenced: &[(String, Value)]) -> Self {
        let mut reader = Reader::default();
        reader.survey("", root);
        referenced.iter().for_each(|(name, schema)| reader.survey(name, schema));
        reader.index(root);
        let mut subschemas = Vec::new();
        while let Some(schema) = reader.found.get(subschemas.len()) {
            subschemas.push(reader.read(schema));
        }
        // A reference may lead to a draft's own schema, which has a few more.
        let most_subschemas = reader.is_uncertain.then_some(reader.resource_of.len() + 8);
        Self { subschemas, most_subschemas }
    }

    /// How many subschemas the validator is in at once, at most. `None` if it would enter too many in all.
    pub fn nesting(&self, value: &Value) -> Option<usize> {
        let (steps, depth) = steps_and_depth(value);
        // Unless branches meet again, a subschema sees a value once.
        let steps_left = steps.saturating_mul(self.subschemas.len()).clamp(FEW_STEPS, MOST_STEPS);
        let mut walk = Walk { path: Vec::new(), deepest: 0, steps_left };
        self.enter(&mut walk, 0, value, 0)?;
        Some(self.most_subschemas.map_or(walk.deepest, |most| most * (depth + 1)))
    }

    /// The path has, from `start` on, the subschemas that were entered for this `value`.
    fn enter(&self, walk: &mut Walk, index: usize, value: &Value, start: usize) -> Option<()> {
        walk.steps_left = walk.steps_left.checked_sub(steps(value))?;
        walk.deepest = walk.deepest.max(walk.path.len() + 1);
        // The validator stops at a cycle.
        if walk.path[start..].contains(&index) {
            return Some(());
        }
        walk.path.push(index);
        let (schema, below) = (&self.subschemas[index], walk.path.len());
        let mut apply = |indexes: &[usize], value: &Value, start: usize| {
            indexes.iter().try_for_each(|index| {
                stacker::maybe_grow(64 << 10, 1 << 20, || self.enter(walk, *index, value, start))
            })
        };
        apply(&schema.on_the_value, value, start)?;
        if let Some((_, then)) =
            schema.then.as_ref().filter(|(condition, _)| condition.may_hold(value))
        {
            apply(&[*then], value, start)?;
        }
        for (name, member) in value.as_object().into_iter().flatten() {
            let named = schema.on_member.get(name).map(std::slice::from_ref);
            apply(named.unwrap_or(&schema.on_unnamed_members), member, below)?;
            apply(&schema.on_each_member, member, below)?;
        }
        for (place, item) in value.as_array().into_iter().flatten().enumerate() {
            let first = schema.on_first_items.get(place).map(std::slice::from_ref);
            apply(first.unwrap_or(&schema.on_later_items), item, below)?;
            apply(&schema.on_each_item, item, below)?;
        }
        walk.path.pop().map(drop)
    }
}

/// What it costs one subschema to look at `value`, without what lies below.
fn steps(value: &Value) -> usize {
    1 + match value {
        Value::Object(members) => members.len(),
        Value::Array(items) => items.len(),
        Value::String(text) => text.len() / 64,
        _ => 0,
    }
}

fn steps_and_depth(value: &Value) -> (usize, usize) {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let inner = members.chain(value.as_array().into_iter().flatten()).map(steps_and_depth);
    inner.fold((steps(value), 0), |(count, depth), inner| (count + inner.0, depth.max(inner.1 + 1)))
}

/// Numbers the subschemas, and follows their references. A resource is a document, or a part of one with an `$id`.
#[derive(Default)]
struct Reader<'a> {
    /// Under each of their names.
    resources: Vec<(&'a str, &'a Value)>,
    /// Of each object.
    resource_of: HashMap<*const Value, &'a Value>,
    anchors: HashMap<(*const Value, &'a str), &'a Value>,
    found: Vec<&'a Value>,
    indexes: HashMap<*const Value, usize>,
    is_uncertain: bool,
}

impl<'a> Reader<'a> {
    fn survey(&mut self, name: &'a str, document: &'a Value) {
        self.resources.push((name, document));
        let is_draft_4 =
            document["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04"));
        let mut unvisited = vec![(document, document)];
        while let Some((value, mut resource)) = unvisited.pop() {
            let id = value[if is_draft_4 { "id" } else { "$id" }].as_str().unwrap_or_default();
            let (uri, fragment) = id.split_once('#').unwrap_or((id, ""));
            if !uri.is_empty() {
                resource = value;
                self.resources.push((uri, value));
            }
            let anchors =
                [value["$anchor"].as_str(), value["$dynamicAnchor"].as_str(), Some(fragment)];
            for anchor in anchors.into_iter().flatten().filter(|anchor| !anchor.is_empty()) {
                self.anchors.insert((resource, anchor), value);
            }
            if let Some(members) = value.as_object() {
                self.resource_of.insert(value, resource);
                unvisited.extend(members.values().map(|inner| (inner, resource)));
            }
            unvisited.extend(value.as_array().into_iter().flatten().map(|inner| (inner, resource)));
        }
    }

    fn index(&mut self, schema: &'a Value) -> usize {
        *self.indexes.entry(schema).or_insert_with(|| {
            self.found.push(schema);
            self.found.len() - 1
        })
    }

    fn read(&mut self, schema: &'a Value) -> Subschema {
        let mut read = Subschema::default();
        for (keyword, inner) in schema.as_object().into_iter().flatten() {
            let one_or_list =
                || inner.as_array().map_or(std::slice::from_ref(inner), Vec::as_slice);
            let members = || inner.as_object().into_iter().flatten();
            let (list, applied) = match keyword.as_str() {
                "$ref" | "$dynamicRef" | "$recursiveRef" => {
                    let target =
                        inner.as_str().and_then(|reference| self.target(schema, reference));
                    self.is_uncertain |= target.is_none() || keyword != "$ref";
                    (&mut read.on_the_value, Vec::from_iter(target))
                }
                "allOf" | "anyOf" | "oneOf" | "not" | "if" | "else" | "propertyNames" => {
                    (&mut read.on_the_value, Vec::from_iter(one_or_list()))
                }
                "then" => {
                    read.then = Some((Condition::of(&schema["if"]), self.index(inner)));
                    continue;
                }
                "dependencies" | "dependentSchemas" => {
                    (&mut read.on_the_value, members().map(|(_, it)| it).collect())
                }
                "properties" => {
                    read.on_member =
                        members().map(|(name, it)| (name.clone(), self.index(it))).collect();
                    continue;
                }
                "patternProperties" => {
                    (&mut read.on_each_member, members().map(|(_, it)| it).collect())
                }
                "additionalProperties" | "unevaluatedProperties" => {
                    (&mut read.on_unnamed_members, vec![inner])
                }
                "items" | "prefixItems" if inner.is_array() => {
                    (&mut read.on_first_items, Vec::from_iter(one_or_list()))
                }
                "items" | "additionalItems" | "unevaluatedItems" => {
                    (&mut read.on_later_items, vec![inner])
                }
                "contains" => (&mut read.on_each_item, vec![inner]),
                _ => continue,
            };
            list.extend(applied.into_iter().map(|it| self.index(it)));
        }
        read
    }

    fn target(&mut self, schema: &'a Value, reference: &'a str) -> Option<&'a Value> {
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = if uri.is_empty() {
            *self.resource_of.get(&ptr::from_ref(schema))?
        } else {
            // Either name may be relative, so they are compared from their ends.
            let shared = |name: &str| {
                name.rsplit('/').zip(uri.rsplit('/')).take_while(|(a, b)| a == b).count()
            };
            let most = self
                .resources
                .iter()
                .map(|(name, _)| shared(name))
                .max()
                .filter(|most| *most > 0)?;
            let mut alike =
                self.resources.iter().filter(|(name, _)| shared(name) == most).map(|it| it.1);
            let first = alike.next()?;
            self.is_uncertain |= alike.any(|other| !ptr::eq(first, other) && first != other);
            first
        };
        let anchored = self.anchors.get(&(ptr::from_ref(resource), fragment)).copied();
        anchored.or_else(|| resource.pointer(&percent_decode_str(fragment).decode_utf8().ok()?))
    }
}
