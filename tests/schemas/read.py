"""read.py URL: takes values in hex, and prints what Confluent's deserializers make of them."""

import json
import sys

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from google.protobuf import json_format
from readers import compile_protos, json_deserializer, read_protobuf

registry = SchemaRegistryClient({"url": sys.argv[1]})


def imports(schema: Schema) -> dict[str, str]:
    files = {}
    for reference in schema.references or []:
        imported = registry.get_version(reference.subject, reference.version).schema
        files |= {reference.name: imported.schema_str} | imports(imported)
    return files


def read(value: bytes) -> object:
    schema = registry.get_schema(int.from_bytes(value[1:5]))
    if schema.schema_type == "PROTOBUF":
        pool = compile_protos({"main.proto": schema.schema_str} | imports(schema))
        message = read_protobuf(pool.FindFileByName("main.proto"), value)
        return {message.DESCRIPTOR.full_name: json_format.MessageToDict(message, preserving_proto_field_name=True)}
    if schema.schema_type == "JSON":
        return json_deserializer(registry)(value)
    return AvroDeserializer(registry)(value)


print(json.dumps([value and read(bytes.fromhex(value)) for value in json.load(sys.stdin)], default=str))
