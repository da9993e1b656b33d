"""properties.py SEED COUNT: random schemas and events of each type, and Confluent's verdict on our encoding of them.

Given null, it prints the cases. Given our value in hex for each event, or null where we refused it, it prints the
disagreements.
"""

import json
import random
import sys

import avro_cases
import json_cases
import protobuf_cases
from confluent_kafka.schema_registry import SchemaRegistryClient

rng, count = random.Random(int(sys.argv[1])), int(sys.argv[2])
registry = SchemaRegistryClient.new_client({"url": "mock://properties"})
cases = [case for kind in (avro_cases, protobuf_cases, json_cases) for case in kind.cases(rng, count, registry)]

if (encoded := json.load(sys.stdin)) is None:
    print(json.dumps([case | {"events": [text for text, _ in case["events"]]} for case in cases]))
else:
    disagreements = []
    for case, values in zip(cases, encoded, strict=True):
        for (text, agrees), value in zip(case["events"], values, strict=True):
            try:
                assert agrees(value and bytes.fromhex(value))
            except Exception as error:
                disagreements.append(f"{case['schema']}\n{text}\n{value}\n{error!r}")
    print(json.dumps(disagreements))
