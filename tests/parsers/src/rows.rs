//! The values of a row, which any application can write, under each kind of mapping.
//! The input is a byte that picks the mapping, one that picks the value's type, and the value.

use std::{cell::RefCell, collections::BTreeMap, time::Instant};

use outbox_crds::spec::RecordSpec;
use outbox_debezium::Kind;
use outbox_engine::{
    kafka::{Dispatcher, Position, SendOutcome},
    stream::{Event, RelationMapper},
};
use outbox_model::StreamColumn;
use outbox_records::Origin;
use outbox_wire::pgoutput::Encoding;
use serde_json::json;

use crate::{Parser, pgoutput::Producer, uncounted};

/// A schema describes each member of a payload, and may do so in the key and a header as well.
/// Any one input may be the one that grows the cache of routes, whose table ends at 100 kB.
pub const PARSER: Parser =
    Parser { name: "rows", examples, read, memory: |input| (192 << 10) + 512 * input.len() };

/// Each with its modifier and a value.
const TYPES: [(&str, i32, &str); 17] = [
    ("jsonb", -1, r#"{"a": [{"b": 1}, {"c": "\u00e9\n", "d": null}], "e": [], "f": 1.5e3}"#),
    (Kind::MEMBER, -1, r#"[[1, 2], [3]]"#),
    ("text", -1, "2026-03-04T10:36:07.089+05:30"),
    ("bytea", -1, "\\x7b7d"),
    ("int8", -1, "1"),
    ("float4", -1, "-1.5e-05"),
    ("float8", -1, "12345.678"),
    ("numeric", -1, "-0.00000012300"),
    ("numeric", (10 << 16) + 2 + 4, "128.50"),
    ("date", -1, "0044-03-15 BC"),
    ("time", 3, "23:59:59.999"),
    ("timetz", -1, "05:06:07.089-03:30"),
    ("timestamp", -1, "2026-03-04 05:06:07.089"),
    ("timestamptz", 2, "2026-03-04 05:06:07.08+00"),
    ("interval", -1, "1 year 2 mons -3 days +04:05:06.7"),
    ("_text", -1, r#"[0:2]={a,"b \"c",NULL}"#),
    ("_timestamp", -1, r#"{"1969-12-31 23:59:59",NULL}"#),
];

const MAPPINGS: usize = 9;

/// The value under test is in the column `payload`.
fn mapping(index: usize) -> RecordSpec {
    let native =
        |more: &str| json!({"topic": "$(aggregatetype)", "key": "$(payload)", more: "payload"});
    let debezium = |more: &str| {
        let all = format!(
            "transforms=o @type=EventRouter topic.prefix=p key.converter=StringConverter \
             value.converter=JsonConverter {more}"
        );
        let all = all.replace('@', "transforms.o.");
        json!({"debezium": BTreeMap::from_iter(all.split(' ').flat_map(|it| it.split_once('=')))})
    };
    let mappings: [_; MAPPINGS] = [
        native("headersColumn"),
        native("timestampColumn"),
        native("kafkaPartitionColumn"),
        debezium("@table.expand.json.payload=true"),
        debezium(
            "@table.expand.json.payload=true @table.json.payload.null.behavior=optional_bytes \
             value.converter.schemas.enable=false time.precision.mode=isostring",
        ),
        debezium("@table.fields.additional.placement=payload:header time.precision.mode=connect"),
        debezium(
            "@table.fields.additional.placement=payload:envelope:again decimal.handling.mode=string \
             time.precision.mode=nanoseconds interval.handling.mode=string binary.handling.mode=hex",
        ),
        debezium("@table.field.event.timestamp=payload decimal.handling.mode=double"),
        debezium("@route.by.field=payload"),
    ];
    serde_json::from_value(mappings[index].clone()).unwrap()
}

/// `None` if the mapping takes no such type.
fn mapper((index, kind): (usize, usize)) -> Option<RelationMapper> {
    let columns = ["id", "aggregatetype", "aggregateid", "payload"].map(|name| {
        let (type_name, modifier, _) =
            if name == "payload" { TYPES[kind] } else { ("text", -1, "") };
        StreamColumn { name: name.into(), type_name: type_name.into(), modifier }
    });
    RelationMapper::new(&mapping(index), &columns, Encoding::DataRow, None).ok()
}

fn examples() -> Vec<Vec<u8>> {
    let example = |index, kind: usize| [&[index, kind as u8], TYPES[kind].2.as_bytes()].concat();
    let debezium = (3..7).flat_map(|index| (0..TYPES.len()).map(move |kind| (index, kind)));
    let all = [(0, 0), (1, 2), (2, 4), (7, 13), (8, 4)].into_iter().chain(debezium);
    all.map(|(index, kind)| example(index, kind)).collect()
}

thread_local! {
    /// To make one takes a thousand times as long as to use it.
    static SHAPES: RefCell<BTreeMap<(usize, usize), Option<RelationMapper>>> = RefCell::default();
}

fn read(input: &[u8]) -> bool {
    let [index, kind, value @ ..] = input else { return false };
    let choice = (usize::from(*index) % MAPPINGS, usize::from(*kind) % TYPES.len());
    let length = (value.len() as u32).to_be_bytes();
    let bytes = [&b"\0\x04"[..], &b"\0\0\0\x01a".repeat(3), &length, value].concat();
    let (origin, position) = (Origin::Table { resend: None }, Position::default());
    let event = Event { bytes: &bytes, oversize: None, origin, position };
    SHAPES.with_borrow_mut(|mappers| {
        uncounted(|| _ = mappers.entry(choice).or_insert_with(|| mapper(choice)));
        let Some(Some(mapper)) = mappers.get_mut(&choice) else { return false };
        let (mut dispatcher, mut producer) = (Dispatcher::default(), Producer(Vec::new()));
        let now = Instant::now();
        loop {
            // No value stops the pipeline in a way that a dead letter could not mend.
            match mapper.offer(event, (&mut dispatcher, &mut producer), now).unwrap() {
                SendOutcome::Later | SendOutcome::Isolated => producer.answer(&mut dispatcher, now),
                verdict => return verdict == SendOutcome::Taken,
            }
        }
    })
}
