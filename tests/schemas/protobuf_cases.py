"""Random Protobuf files. Google's library writes the JSON of random messages, which must read back as they were."""

import json
import struct
from collections.abc import Iterator
from random import Random

from avro_cases import double, integer, text
from confluent_kafka.schema_registry import SchemaRegistryClient
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message
from readers import compile_protos, read_protobuf

KEYS = "string bool int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64".split()
WELL_KNOWN = "Timestamp Duration Struct Value FieldMask Int64Value StringValue BytesValue DoubleValue".split()
TYPES = [*KEYS, "float", "double", "bytes", "Kind", "A", "B", "B.C"] * 2 + [f"google.protobuf.{n}" for n in WELL_KNOWN]


def file(rng: Random, package: str) -> str:
    syntax = rng.choice(["proto2", "proto3"])

    def fields() -> str:
        first, second, *numbers = rng.sample([*range(1, 20), 2047, 2048, 536870911], rng.randrange(3, 12))
        lines = [f"oneof choice {{ {rng.choice(TYPES)} one = {first}; {rng.choice(TYPES)} other = {second}; }}"]
        for number in numbers:
            forms = ["optional {}", "repeated {}", f"map<{rng.choice(KEYS)}, {{}}>"] + ["{}"] * 2 * (syntax == "proto3")
            lines.append(f"{rng.choice(forms).format(rng.choice(TYPES))} my_field{number} = {number};")
        return " ".join(lines)

    imports = "timestamp duration struct field_mask wrappers".split()
    return f"""syntax = "{syntax}"; package {package};
        {" ".join(f'import "google/protobuf/{name}.proto";' for name in imports)}
        enum Kind {{ NONE = 0; SOME = 300; LESS = -1; }}
        message A {{ {fields()} }}
        message B {{ {fields()} message C {{ {fields()} }} }}"""


def scalar(rng: Random, field: Field) -> object:
    return {
        Field.CPPTYPE_INT32: lambda: integer(rng, 32),
        Field.CPPTYPE_INT64: lambda: integer(rng, 64),
        Field.CPPTYPE_UINT32: lambda: integer(rng, 32) % 2**32,
        Field.CPPTYPE_UINT64: lambda: integer(rng, 64) % 2**64,
        Field.CPPTYPE_DOUBLE: lambda: rng.choice([double(rng), double(rng), float("-inf"), -0.0]),
        Field.CPPTYPE_FLOAT: lambda: struct.unpack("f", struct.pack("f", rng.uniform(-1e9, 1e9)))[0],
        Field.CPPTYPE_BOOL: lambda: rng.random() < 0.5,
        Field.CPPTYPE_ENUM: lambda: rng.choice([0, 300, -1]),
        Field.CPPTYPE_STRING: lambda: text(rng) if field.type == Field.TYPE_STRING else bytes(rng.choice([0, 1, 200])),
    }[field.cpp_type]()


def fill(rng: Random, message: Message, depth: int) -> None:
    message.SetInParent()
    match message.DESCRIPTOR.name:
        case "Timestamp":
            return message.FromNanoseconds(rng.randrange(-62135596800 * 10**9, 253402300800 * 10**9))
        case "Duration":
            return message.FromNanoseconds(integer(rng, 64))
        case "FieldMask":
            return message.paths.extend(rng.sample(["a", "a_b.c_d"], rng.randrange(3)))
        case "Struct":
            return message.update({text(rng): [None, double(rng), {"a": True, "b": {}}, []]})
        case "Value":
            return json_format.ParseDict(rng.choice([None, 0, 0.5, "", False, [1], {"a": None}]), message)
    for field in message.DESCRIPTOR.fields:
        if rng.random() < 0.3 or (field.message_type and depth == 0):
            continue
        held = getattr(message, field.name)
        for _ in range(rng.randrange(4) if field.is_repeated else 1):
            if field.message_type and field.message_type.GetOptions().map_entry:
                key, value = field.message_type.fields
                if value.message_type:
                    fill(rng, held[scalar(rng, key)], depth - 1)
                else:
                    held[scalar(rng, key)] = scalar(rng, value)
            elif field.message_type:
                fill(rng, held.add() if field.is_repeated else held, depth - 1)
            elif field.is_repeated:
                held.append(scalar(rng, field))
            else:
                setattr(message, field.name, scalar(rng, field))
    return None


def cases(rng: Random, count: int, _: SchemaRegistryClient) -> Iterator[dict]:
    files = {f"p{number}.proto": file(rng, f"p{number}") for number in range(count)}
    pool = compile_protos(files)
    for name, schema in files.items():
        subject = name.replace("proto", rng.choice(["A", "B", "B.C"]))
        events = [('{"unknown": 1}', lambda value: value is None)]
        for _ in range(8):
            message = message_factory.GetMessageClass(pool.FindMessageTypeByName(subject))()
            fill(rng, message, 2)
            options = ["preserving_proto_field_name", "use_integers_for_enums", "always_print_fields_with_no_presence"]
            written = json_format.MessageToDict(message, **{option: rng.random() < 0.5 for option in options})
            # The order of a map's entries differs from one run to the next.
            written = json.dumps(written, sort_keys=True)
            events.append((written, lambda value, it=message: read_protobuf(it.DESCRIPTOR.file, value) == it))
        yield {"id": 1, "schemaType": "PROTOBUF", "schema": schema, "subject": subject, "events": events}
