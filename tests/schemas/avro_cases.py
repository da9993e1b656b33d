"""Random Avro schemas. Each type has a maker of its values: as an application writes one, and as it must read."""

import base64
import itertools
import json
import struct
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from random import Random

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

Type = tuple[object, Callable[[], tuple[str, object]]]
NUMBERS = itertools.count()


def text(rng: Random) -> str:
    return "".join(rng.choices('ab "\\/\n\x01é€😀', k=rng.choice([0, 1, 5, 70])))


def integer(rng: Random, bits: int) -> int:
    half = 1 << bits - 1
    return rng.choice([0, -1, half - 1, -half, rng.randrange(-half, half), rng.randrange(-200, 200)])


def double(rng: Random) -> float:
    return rng.choice([0.0, 0.1, 5e-324, 1.7976931348623157e308, rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 30)])


def scalar(rng: Random) -> Type:
    def plain(value: object) -> tuple[str, object]:
        return json.dumps(value, ensure_ascii=rng.random() < 0.5), value

    def long() -> tuple[str, object]:
        value = integer(rng, 64)
        return rng.choice(["{}", '"{}"', "{}.00", "{}e0"]).format(value), value

    def single() -> tuple[str, object]:
        written = f"{rng.uniform(-1e4, 1e4):.6g}"
        return written, struct.unpack("f", struct.pack("f", float(written)))[0]

    def binary(size: int) -> tuple[str, object]:
        value = rng.randbytes(size)
        return f'"{rng.choice([base64.b64encode, base64.urlsafe_b64encode])(value).decode()}"', value

    precision = rng.choice([1, 4, 18, 38, 39, 60])
    scale = rng.randrange(precision + 1)
    decimal_type = {"logicalType": "decimal", "precision": precision, "scale": scale}

    def decimal() -> tuple[str, object]:
        limit = 10 ** rng.randrange(1, precision + 1)
        value = Decimal(f"{rng.choice([0, limit - 1, 1 - limit, rng.randrange(1 - limit, limit)])}e-{scale}")
        return rng.choice(["{:f}", '"{:f}"', "{:e}"]).format(value), value

    unit, timespec = rng.choice([("millis", "milliseconds"), ("micros", "microseconds")])

    def moment() -> datetime:
        ticks = timedelta(**{timespec: rng.randrange(10**6)})
        return datetime(1970, 1, 1) + timedelta(seconds=rng.randrange(-(10**10), 10**11)) + ticks

    def timestamp() -> tuple[str, object]:
        value = moment().replace(tzinfo=UTC)
        return f'"{value.astimezone(timezone(timedelta(minutes=rng.randrange(-720, 720)))).isoformat()}"', value

    def spelled(value: object) -> tuple[str, object]:
        return f'"{value}"', value

    name, symbols = f"T{next(NUMBERS)}", [f"S{n}" for n in range(rng.choice([1, 3, 100]))]
    return rng.choice(
        [
            ("boolean", lambda: plain(rng.random() < 0.5)),
            ("int", lambda: plain(integer(rng, 32))),
            ("long", long),
            ("float", single),
            ("double", lambda: plain(double(rng))),
            ("double", lambda: (f"{(value := double(rng)):.17g}", value)),
            ("string", lambda: plain(text(rng))),
            ("bytes", lambda: binary(rng.choice([0, 1, 2, 200]))),
            ({"type": "fixed", "name": name, "size": 5}, lambda: binary(5)),
            ({"type": "enum", "name": name, "symbols": symbols}, lambda: plain(rng.choice(symbols))),
            ({"type": "bytes"} | decimal_type, decimal),
            ({"type": "fixed", "name": name, "size": 26} | decimal_type, decimal),
            ({"type": "string", "logicalType": "uuid"}, lambda: spelled(uuid.UUID(bytes=rng.randbytes(16)))),
            ({"type": "int", "logicalType": "date"}, lambda: spelled(moment().date())),
            (
                {"type": "int" if unit == "millis" else "long", "logicalType": f"time-{unit}"},
                lambda: spelled(moment().time()),
            ),
            ({"type": "long", "logicalType": f"timestamp-{unit}"}, timestamp),
            ({"type": "long", "logicalType": f"local-timestamp-{unit}"}, lambda: spelled(moment())),
        ]
    )


def members(pairs: list[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{json.dumps(name)} : {written}" for name, written in pairs) + "}"


def record(rng: Random, depth: int) -> Type:
    """Its first field has a name of its own, which tells it from any other record."""
    name = f"R{next(NUMBERS)}"
    fields = [(name.lower(), *scalar(rng))] + [(f"f{n}", *any_type(rng, depth)) for n in range(rng.randrange(6))]
    defaults = [("long", 2**63 - 1, 2**63 - 1), ("bytes", "\xff\x00", b"\xff\x00"), (["string", "null"], "a", "a")]
    default_type, default, default_value = rng.choice(defaults)

    def make() -> tuple[str, object]:
        made = [(field, *make_field()) for field, _, make_field in fields]
        pairs = [(field, written) for field, written, value in made if value is not None or rng.random() < 0.5]
        rng.shuffle(pairs)
        return members(pairs), {field: value for field, _, value in made} | {"absent": default_value}

    listed = [{"name": field, "type": schema} for field, schema, _ in fields]
    listed.insert(rng.randrange(len(listed) + 1), {"name": "absent", "type": default_type, "default": default})
    return {"type": "record", "name": name, "namespace": "shop", "fields": listed}, make


def collection(rng: Random, depth: int) -> Type:
    schema, make_one = any_type(rng, depth)
    sizes = [0, 1, 3, 70] if depth == 0 else [0, 1, 3]

    def array() -> tuple[str, object]:
        made = [make_one() for _ in range(rng.choice(sizes))]
        return f"[{','.join(written for written, _ in made)}]", [value for _, value in made]

    def mapping() -> tuple[str, object]:
        made = {text(rng): make_one() for _ in range(rng.choice(sizes))}
        return members([(key, it[0]) for key, it in made.items()]), {key: it[1] for key, it in made.items()}

    return rng.choice([({"type": "array", "items": schema}, array), ({"type": "map", "values": schema}, mapping)])


def any_type(rng: Random, depth: int) -> Type:
    match rng.randrange(6) if depth > 0 else 0:
        case 1:
            return record(rng, depth - 1)
        case 2:
            return collection(rng, depth - 1)
        case 3:
            branches = [("null", lambda: ("null", None)), scalar(rng), record(rng, depth - 1), record(rng, depth - 1)]
            branches = rng.sample(branches, rng.randrange(1, 5))
            return [schema for schema, _ in branches], lambda: rng.choice(branches)[1]()
    return scalar(rng)


def cases(rng: Random, count: int, registry: SchemaRegistryClient) -> Iterator[dict]:
    read = AvroDeserializer(registry)
    for _ in range(count):
        schema, make = record(rng, 3)
        made = [make() for _ in range(8)]
        events = [(written, lambda value, wanted=wanted: read(value) == wanted) for written, wanted in made]
        events.append(('{"unknown": 1, ' + made[0][0][1:], lambda value: value is None))
        schema_id = registry.register_schema("avro", Schema(json.dumps(schema), "AVRO"))
        yield {"id": schema_id, "schemaType": "AVRO", "schema": json.dumps(schema), "subject": "", "events": events}
