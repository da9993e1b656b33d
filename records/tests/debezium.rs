//! The rules beyond the recorded cases, which `tests/tests/relay/debezium.rs` runs.

use outbox_crds::spec::RecordSpec;
use outbox_model::{Row, StreamColumn, Table};
use outbox_records::{Mapper, MessageMapper, Origin};
use outbox_wire::pgoutput;

const JSON: &str = "value.converter=JsonConverter value.converter.schemas.enable=false";
const SCHEMAS: &str = "value.converter=JsonConverter";
const EXPAND: &str = "@table.expand.json.payload=true";
const HEADER: &str = "@table.fields.additional.placement=c:header";
const ENVELOPE: &str = "@table.fields.additional.placement=c:envelope";

/// One row, whose column `c` is the one under test.
#[derive(Clone, Copy)]
struct Event<'a> {
    route: &'a str,
    payload: Option<&'a str>,
    /// A type's name, and its modifier after ` /`.
    kind: &'a str,
    c: Option<&'a str>,
    default: Option<&'a str>,
    origin: Origin,
}

const EVENT: Event<'_> = Event {
    route: "Parcel",
    payload: Some("p"),
    kind: "text",
    c: None,
    default: None,
    origin: Origin::Stream { unix_millis: 1, may_repeat: false },
};

#[derive(Debug)]
struct Sent {
    topic: String,
    key: Option<String>,
    value: Option<String>,
    headers: Vec<(String, Option<String>)>,
    timestamp: Option<i64>,
    partition: Option<usize>,
}

/// Properties are parted by spaces, and `@` stands for the router's prefix.
fn spec(properties: &[&str]) -> RecordSpec {
    let base = "transforms=o @type=EventRouter topic.prefix=my-shop \
                    key.converter=StringConverter value.converter=StringConverter";
    let all = [&[base], properties].concat().join(" ").replace('@', "transforms.o.");
    let pairs = all.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let debezium = Some(pairs.map(|(key, value)| (key.into(), value.into())).collect());
    RecordSpec { debezium, ..Default::default() }
}

impl Event<'_> {
    fn send(self, properties: &[&str]) -> Result<Sent, String> {
        let mut table = Table::named(1, outbox_crds::TableName::parse("outbox")?);
        for name in ["id", "aggregatetype", "aggregateid", "payload", "c"] {
            let kind = if name == "c" { self.kind } else { "text" };
            let (kind, modifier) = kind.split_once(" /").unwrap_or((kind, "-1"));
            let mut column = outbox_model::Column::default();
            (column.name, column.type_name) = (name.into(), kind.into());
            (column.modifier, column.nullable) = (modifier.parse().unwrap(), name != "payload");
            column.declared.default = self.default.filter(|_| name == "c").map(str::to_owned);
            column.declared.labels =
                kind.ends_with("mood").then(|| vec!["ok".into(), "sad".into()]);
            table.columns.push(column);
        }
        let mut mapper = Mapper::new(&spec(properties), &StreamColumn::all(&table), Some(&table))
            .map_err(|problem| problem.message())?;
        let values = [Some("1"), Some(self.route), Some("k"), self.payload, self.c];
        let (bytes, mut cells) = (pgoutput::write::tuple(&values), Vec::new());
        pgoutput::split(pgoutput::Encoding::Tuple, &bytes, &mut cells);
        let record = mapper.map(Row { bytes: &bytes, cells: &cells }, self.origin)?;
        let text = |bytes: Option<&[u8]>| bytes.map(|it| String::from_utf8_lossy(it).into_owned());
        Ok(Sent {
            topic: record.topic.into(),
            key: text(record.key),
            value: text(record.value),
            headers: record.headers.iter().map(|(name, it)| (name.into(), text(it))).collect(),
            timestamp: record.timestamp,
            partition: record.partition,
        })
    }

    fn value(self, properties: &[&str]) -> String {
        self.send(properties).unwrap().value.unwrap()
    }

    fn refuses(self, properties: &[&str], cause: &str) {
        let why = self.send(properties).unwrap_err();
        assert!(why.contains(cause), "{properties:?}: {why}");
    }
}

fn column<'a>(kind: &'a str, text: &'a str) -> Event<'a> {
    Event { kind, c: Some(text), ..EVENT }
}

fn payload(text: &str) -> Event<'_> {
    Event { payload: Some(text), ..EVENT }
}

/// The cells of each line.
fn table<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    let cells = |line| str::split(line, " | ").map(str::trim).collect::<Vec<_>>().try_into();
    text.trim().lines().map(move |line| cells(line).unwrap())
}

#[test]
fn each_type_in_a_header_and_in_an_envelope() {
    // 655366 is numeric(10,2), and 1310734 is numeric(20,10). `=` is the header, quoted or not.
    let cases = r#"
        numeric /655366 | -1.28 |  | -1.28 | "gA=="
        numeric /655366 | 1.28 |  | 1.28 | "AIA="
        numeric /655366 | 0.00 |  | 0.00 | "AA=="
        numeric /655366 | -0.01 |  | -0.01 | "/w=="
        numeric /655366 | 12.50 | value.converter.decimal.format=numeric | 12.50 | =
        numeric /655366 | 12.50 | decimal.handling.mode=double | 12.5 | =
        numeric /1310734 | 0.0000000100 |  | 1.00E-8 | "ZA=="
        numeric /1310734 | 0.0000000000 |  | 0E-10 | "AA=="
        numeric /1310734 | 0.0000000100 | decimal.handling.mode=string | 0.0000000100 | "="
        numeric | 12.50 |  | {"scale":1,"value":"fQ=="} | =
        numeric | 100 |  | {"scale":0,"value":"ZA=="} | =
        numeric | NaN | decimal.handling.mode=string | NAN | "="
        float8 | 1e+23 |  | 1.0E23 | =
        float8 | 0.001 |  | 0.001 | =
        float8 | -0 |  | -0.0 | =
        float8 | 9999999 |  | 9999999.0 | =
        float8 | 100 |  | 100.0 | =
        float8 | 5e-324 |  | 4.9E-324 | =
        float8 | -Infinity |  | -Infinity | "="
        float4 | 0.1 |  | 0.1 | =
        float4 | NaN |  | NaN | "="
        bytea | \xfbff | binary.handling.mode=hex | fbff | "="
        bytea | \xfbff | binary.handling.mode=base64-url-safe | -_8= | "="
        timestamp /0 | 1969-12-31 23:59:59 |  | -1000 | =
        timestamp | infinity |  | 9223372036825200000 | =
        timestamp | 9999-12-31 23:59:59 |  | 253402300799000000 | =
        timestamp /3 | 1970-01-01 00:00:01 | time.precision.mode=nanoseconds | 1000000000 | =
        timestamp | 2025-03-04 05:06:07.8912 | time.precision.mode=isostring | 2025-03-04T05:06:07.8912Z | "="
        timestamp | 2025-03-04 05:06:07.8912 | time.precision.mode=connect | 2025-03-04T05:06:07.891Z | 1741064767891
        timestamptz | 2025-03-04 05:06:07+00 |  | 2025-03-04T05:06:07.000000Z | "="
        timestamptz /3 | 2025-03-04 00:06:07.5+05:30 |  | 2025-03-03T18:36:07.500Z | "="
        timestamptz /0 | 0002-01-01 00:00:00+00 BC |  | -0001-01-01T00:00:00Z | "="
        timestamptz | infinity |  | infinity | "="
        date | 2025-03-04 | time.precision.mode=connect | 2025-03-04 | 20151
        date | 2025-03-04 | time.precision.mode=isostring | 2025-03-04Z | "="
        time | 01:00:00.5 |  | 3600500000 | =
        time /3 | 01:00:00.5 |  | 3600500 | =
        time /3 | 01:00:00.5 | time.precision.mode=adaptive_time_microseconds | 3600500000 | =
        timetz | 01:00:00.5+02 |  | 23:00:00.5Z | "="
        interval | 1 mon -1 days +00:00:01.5 |  | 2543401500000 | =
        interval | 1 year 2 mons 3 days -04:05:06.78 | interval.handling.mode=string | P1Y2M3DT-4H-5M-6.78S | "="
        mood | sad |  | sad | "="
        _int4 | [0:1]={1,NULL} |  | [1,null] | =
        _text | {"NULL","","a,\\{"} |  | ["NULL","","a,\\{"] | =
        _text | {😀} |  | ["😀"] | ["\uD83D\uDE00"]
        _bytea | {"\\x00"} |  | ["AA=="] | =
        _uuid | {} |  | [] | ="#;
    for [kind, text, mode, header, json] in table(cases) {
        let event = column(kind, text);
        let sent = event.send(&[JSON, HEADER, mode]).unwrap();
        assert_eq!(sent.headers[1].1.as_deref(), Some(header), "{kind} {text}");
        let json =
            if matches!(json, "=" | "\"=\"") { json.replace('=', header) } else { json.into() };
        assert_eq!(
            event.value(&[JSON, ENVELOPE, mode]),
            format!(r#"{{"payload":"p","c":{json}}}"#)
        );
    }
}

#[test]
fn a_schema_has_the_default_that_debezium_reads_and_null_stays_null() {
    let cases = r#"
        text | 'it''s'::text | "type":"string","optional":true,"default":"it's"
        varchar | NULL::character varying | "type":"string","optional":true
        text | md5('x'::text) | "type":"string","optional":true,"default":""
        int4 | (1 + 2) | "type":"int32","optional":true
        int2 | '-3'::integer | "type":"int16","optional":true,"default":-3
        int8 | nextval('s'::regclass) | "type":"int64","optional":true,"default":0
        bool | true | "type":"boolean","optional":true,"default":true
        bytea | '\x00'::bytea | "type":"bytes","optional":true
        uuid | gen_random_uuid() | "type":"string","optional":true,"name":"io.debezium.data.Uuid","version":1,"default":"00000000-0000-0000-0000-000000000000"
        timestamp | CURRENT_TIMESTAMP | "type":"int64","optional":true,"name":"io.debezium.time.MicroTimestamp","version":1,"default":0
        timestamptz | now() | "type":"string","optional":true,"name":"io.debezium.time.ZonedTimestamp","version":1,"default":"1970-01-01T00:00:00.000000Z"
        numeric /655366 | 12.5 | "type":"bytes","optional":true,"name":"org.apache.kafka.connect.data.Decimal","version":1,"parameters":{"scale":"2","connect.decimal.precision":"10"},"default":"BOI="
        mood | 'ok'::public.mood | "type":"string","optional":true,"name":"io.debezium.data.Enum","version":1,"parameters":{"allowed":"ok,sad"},"default":"ok"
        _text | '{}'::text[] | "type":"array","items":{"type":"string","optional":true},"optional":true"#;
    for [kind, default, schema] in table(cases) {
        let event = Event { kind, default: Some(default), ..EVENT };
        let sent = event.send(&["key.converter=JsonConverter @table.field.event.key=c"]).unwrap();
        assert_eq!(sent.key.unwrap(), format!(r#"{{"schema":{{{schema}}},"payload":null}}"#));
    }
}

#[test]
fn an_envelopes_schema_is_named_after_table_and_route() {
    let more = "@table.field.event.schema.version=c schema.name.adjustment.mode=avro";
    assert_eq!(
        column("int4", "7").value(&[SCHEMAS, ENVELOPE, more]),
        concat!(
            r#"{"schema":{"type":"struct","fields":[{"type":"string","optional":false,"field":"payload"},"#,
            r#"{"type":"int32","optional":true,"field":"c"}],"optional":false,"#,
            r#""name":"my_shop.public.outbox.Parcel.Value","version":7},"payload":{"payload":"p","c":7}}"#
        )
    );
}

#[test]
fn expansion_drops_and_adds_what_debezium_does() {
    let cases = r#"
        {"b": null, "a": [ ], "c": 2.50} |  | {"c":2.50}
        {"b": null, "a": [], "n": [null]} | @table.json.payload.null.behavior=optional_bytes | {"b":null,"n":[null]}
        {"b": null, "a": []} | @table.json.payload.empty.array.behavior=optional_string | {"a":[]}
        {"l": [{"a": [1], "z": null}, null, {"b": 2, "a": []}]} |  | {"l":[{"a":[1],"b":null},null,{"a":[],"b":2}]}
        {"a": 1, "a": "\u00e9\/\ud800"} and more |  | {"a":"\u00e9\/\ud800"}
        {"l": [{"a": 1}, {"a": 1.5}], "n": null} |  | {"l": [{"a": 1}, {"a": 1.5}], "n": null}
        {"big": 123456789012345678901} |  | {"big": 123456789012345678901}
        {"broken |  | "{\"broken"
        words |  | "words""#;
    for [text, option, expected] in table(cases) {
        assert_eq!(payload(text).value(&[JSON, EXPAND, option]), expected);
    }
    assert_eq!(
        payload(r#"{"a":[1,"x"]}"#).value(&[SCHEMAS, EXPAND]),
        r#"{"schema":{"type":"string","optional":false},"payload":"{\"a\":[1,\"x\"]}"}"#
    );
}

#[test]
fn expansion_is_bounded_in_depth_and_in_size() {
    let deep = format!("{}1{}", r#"{"a":"#.repeat(2000), "}".repeat(2000));
    assert_eq!(payload(&deep).value(&[JSON, EXPAND]), deep);
    let items: Vec<_> = (0..2000).map(|n| format!(r#"{{"{n:0200}":1}}"#)).collect();
    payload(&format!(r#"{{"l":[{}]}}"#, items.join(","))).refuses(&[JSON, EXPAND], "too large");
}

#[test]
fn a_route_is_matched_and_replaced_as_in_java() {
    let cases = r"
        (?<routedByValue>.*) | e.$(routedByValue) | a | e.a
        (?!x)(\w+?)(?:Event)?$ | $1\.$10 | PaidEvent | Paid.Paid0
        (.+?) | $1- | abc | a-bc
        (a)|(b) | x$1$2 | b | xb
        (?i)ORDER(\p{Digit}++) | o$1 | order12 | o12
        \Qa.b\E[[:x]&&[^y]] | hit | a.b: | hit
        (?s)a.b|\d | hit | a_b | hit
        (?<n>.)\k<n>\b | ${n} | aa | a
        \W | other | é | other";
    for [regex, replacement, route, topic] in table(cases) {
        let options = format!("@route.topic.regex={regex} @route.topic.replacement={replacement}");
        assert_eq!(Event { route, ..EVENT }.send(&[&options]).unwrap().topic, topic, "{regex}");
    }
    Event { route: "a\rb", ..EVENT }.refuses(&[], r#"would go to "a\rb""#);
    let after = "transforms=o,r transforms.r.type=RegexRouter transforms.r.regex=outbox\\.(.*) \
                 transforms.r.replacement=$1";
    assert_eq!(EVENT.send(&[after]).unwrap().topic, "event.Parcel");
}

#[test]
fn headers_keep_their_order_and_their_repeats() {
    let placed = "@table.fields.additional.placement=c:header:id,gone:header,payload:HEADER:id";
    let ignore = "@table.field.additional.missing=ignore";
    let json = "header.converter=JsonConverter header.converter.schemas.enable=false";
    let event = Event { origin: Origin::Table { resend: Some("replay") }, ..EVENT };
    let sent = event.send(&[placed, ignore, json]).unwrap();
    let expected = [("id", "\"1\""), ("id", "null"), ("id", "\"p\""), ("outbox-resend", "replay")];
    assert_eq!(sent.headers, expected.map(|(name, value)| (name.into(), Some(value.into()))));
    assert_eq!(sent.timestamp, None);
    EVENT.refuses(&[placed], r#"needs the column "gone""#);
}

#[test]
fn a_tombstone_has_no_bytes_under_any_converter() {
    let tombstones = "@route.tombstone.on.empty.payload=true";
    assert_eq!(
        payload(" \x01").send(&[SCHEMAS, ENVELOPE, EXPAND, tombstones]).unwrap().value,
        None
    );
    assert_eq!(payload("null").value(&[JSON, EXPAND, tombstones]), "null");
}

#[test]
fn a_binary_converter_hands_the_rest_to_its_delegate() {
    let binary = "value.converter=io.debezium.converters.BinaryDataConverter \
                  value.converter.delegate.converter.type=JsonConverter \
                  value.converter.delegate.converter.type.schemas.enable=false";
    assert_eq!(EVENT.value(&[binary]), "\"p\"");
    assert_eq!(column("bytea", "\\x6869").value(&[binary, "@table.field.event.payload=c"]), "hi");
}

#[test]
fn partition_and_timestamp_come_from_their_columns() {
    let (partition, time) =
        ("@table.fields.additional.placement=c:partition", "@table.field.event.timestamp=c");
    assert_eq!(column("int2", "3").send(&[partition]).unwrap().partition, Some(3));
    column("int4", "-1").refuses(&[partition], "has no number from 0");
    assert_eq!(Event { kind: "int8", ..EVENT }.send(&[time]).unwrap().timestamp, Some(1));
    column("int8", "1772600767").refuses(&[time], "has seconds");
    column("timestamp", "1969-12-31 23:59:59").refuses(&[time], "has no time since 1970");
}

#[test]
fn what_cannot_be_reproduced_is_refused_by_name() {
    let cases = r#"
        bytea | @table.field.event.payload=c | "c" is of type "bytea", of which StringConverter gives Java's debug text
        _text | @table.field.event.key=c | Set key.converter to JsonConverter
        text | value.converter=ByteArrayConverter | value.converter takes only bytes
        hstore | @table.fields.additional.placement=c:header | "c" is of type "hstore"
        text | @table.field.event.timestamp=c | Name a timestamp
        text | @table.fields.additional.placement=c:envelope | placement: it makes the value a structure
        text | @table.fields.additional.placement=c | "c" is not a placement
        text | value.converter=io.confluent.connect.avro.AvroConverter | value.converter: "io.confluent
        text | transforms=o,x transforms.x.type=Flatten | transforms.x.type: "Flatten" is not supported
        text | transforms= | it lists no outbox router
        text | @route.topic.regex=(?x)a | route.topic.regex: "(?x)a" cannot be used
        text | @route.topic.regex=(.*) | route.topic.replacement: "outbox.event.${routedByValue}" has a $
        text | time.precision.mode=structured | time.precision.mode: "structured" is not supported
        text | column.truncate.to.3.chars=a | column.truncate.to.3.chars: it may change the records
        text | slot.name=a | slot.name: it is not a property of the mapping"#;
    for [kind, options, cause] in table(cases) {
        Event { kind, ..EVENT }.refuses(&[options], cause);
    }
    for (kind, text) in [("numeric", "NaN"), ("_int4", "{{1},{2}}"), ("date", "infinity")] {
        column(kind, text).refuses(&[HEADER], "that Debezium cannot represent");
    }
}

#[test]
fn the_members_of_a_message_have_the_types_of_their_values() {
    let message = |rest: &str| {
        format!(r#"{{"id": "m", "aggregatetype": "Parcel", "aggregateid": 7, {rest}}}"#)
            .into_bytes()
    };
    let options = "key.converter=JsonConverter @table.field.additional.missing=ignore";
    let mut mapper = MessageMapper::new(&spec(&[SCHEMAS, HEADER, options]));
    let content = message(r#""payload": {"a": true, "b": null}, "c": null"#);
    let record = mapper.map(&content, EVENT.origin).unwrap();
    assert_eq!(Vec::from_iter(record.headers.iter()), [("id", Some(&b"m"[..]))]);
    assert_eq!(record.key.unwrap(), br#"{"schema":{"type":"int32","optional":true},"payload":7}"#);
    assert_eq!(
        str::from_utf8(record.value.unwrap()).unwrap(),
        concat!(
            r#"{"schema":{"type":"struct","fields":[{"type":"boolean","optional":true,"field":"a"}],"#,
            r#""optional":true,"name":"payload"},"payload":{"a":true}}"#
        )
    );

    let mut mapper = MessageMapper::new(&spec(&[]));
    for (rest, cause) in [(r#""payload": {}"#, "debug text"), (r#""c": 1"#, r#""payload""#)] {
        assert!(mapper.map(&message(rest), EVENT.origin).err().unwrap().contains(cause));
        assert_eq!(mapper.id(&message(rest)), Some(b"m".into()));
    }
}

#[test]
fn a_long_name_and_many_members_are_bounded() {
    let name = "n".repeat(1 << 20);
    let lists = Vec::from_iter((0..20_000).map(|n| format!(r#""{n}":[1]"#))).join(",");
    let sent = payload(&format!(r#"{{"{name}":{{{lists}}}}}"#)).value(&[SCHEMAS, EXPAND]);
    assert!(sent.contains(&format!(r#""name":"payload.{name}""#)));

    // Each object is within the limit, and the two together are not.
    let nulls = Vec::from_iter((0..70_000).map(|n| format!(r#""{n}":null"#))).join(",");
    let wide = format!(r#"{{"a":{{{nulls}}},{nulls}}}"#);
    assert!(payload(&wide).value(&[JSON, EXPAND]) == wide);
}

#[test]
fn escapes_count_toward_the_limit_before_they_are_written() {
    payload(&"\u{1}".repeat(2 << 20)).refuses(&[JSON], "the limit is 8 MiB");
}
