"""Random JSON Schemas and values. We must send just those that Confluent's deserializer takes, and as they are."""

import json
from collections.abc import Iterator
from functools import partial
from random import Random

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.serialization import SerializationError
from readers import json_deserializer

# The validator compares numbers as doubles, so none here is too large for one.
SCALARS = [None, True, 0, 3, -7, 2.5, 2**40, "", "a", "ab😀"]


def schema(rng: Random, depth: int) -> dict:
    inner = partial(schema, rng, depth - 1)
    leaves = [
        lambda: {"type": rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3)},
        lambda: {"enum": rng.sample(SCALARS, 5)},
        lambda: {"minimum": -1, "exclusiveMaximum": 3, "maxLength": 2, "maxItems": 2},
        lambda: {"pattern": "^a", "multipleOf": 3, "uniqueItems": True},
    ]
    nested = [
        lambda: {"items": rng.choice([inner(), {"$ref": "#"}])},
        lambda: {"properties": {"a": inner(), "b": inner()}, "required": ["a"], "additionalProperties": False},
        lambda: {"properties": {"a": {"$ref": "#"}}, "additionalProperties": inner()},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {"if": inner(), "then": inner(), "else": {"not": inner()}},
    ]
    return rng.choice(nested if depth > 0 else leaves)()


def value(rng: Random, depth: int) -> object:
    match rng.randrange(3) if depth > 0 else 0:
        case 1:
            return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
        case 2:
            return {name: value(rng, depth - 1) for name in rng.sample("abc", rng.randrange(3))}
    return rng.choice(SCALARS)


def agrees(read: JSONDeserializer, framed: bytes, ours: bytes | None) -> bool:
    try:
        read(framed)
    except SerializationError:
        return ours is None
    return ours == framed


def cases(rng: Random, count: int, registry: SchemaRegistryClient) -> Iterator[dict]:
    read = json_deserializer(registry)
    for _ in range(count):
        text = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#"} | schema(rng, rng.randrange(3)))
        schema_id = registry.register_schema("json", Schema(text, "JSON"))
        written = [json.dumps(value(rng, 3)) for _ in range(8)]
        events = [(it, partial(agrees, read, b"\0" + schema_id.to_bytes(4) + it.encode())) for it in written]
        yield {"id": schema_id, "schemaType": "JSON", "schema": text, "subject": "", "events": events}
