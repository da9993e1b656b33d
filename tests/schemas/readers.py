"""What the programs here share: protoc, and the deserializers that take some setting up."""

import io
import tempfile
from pathlib import Path

import grpc_tools
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import Message
from grpc_tools import protoc


def compile_protos(files: dict[str, str]) -> descriptor_pool.DescriptorPool:
    with tempfile.TemporaryDirectory() as directory:
        for name, text in files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_text(text)
        output, well_known = Path(directory, "set"), Path(grpc_tools.__file__).with_name("_proto")
        options = [f"-I{directory}", f"-I{well_known}", "--include_imports", f"-o{output}"]
        assert protoc.main(["protoc", *options, *files]) == 0, files
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file:
            pool.Add(file)
        return pool


def read_protobuf(file: FileDescriptor, value: bytes) -> Message:
    """Reads the message that the frame names. The deserializer cannot parse what this Apicurio serves by itself."""
    frame = SchemaId("PROTOBUF")
    frame.from_bytes(io.BytesIO(value))
    first, *inner = frame.message_indexes
    descriptor = list(file.message_types_by_name.values())[first]
    for index in inner:
        descriptor = descriptor.nested_types[index]
    return ProtobufDeserializer(message_factory.GetMessageClass(descriptor))(value)


def json_deserializer(registry: SchemaRegistryClient) -> JSONDeserializer:
    """It validates a value against the schema that the frame names, whatever its subject."""
    return JSONDeserializer(None, schema_registry_client=registry, conf={"subject.name.strategy": lambda *_: None})
