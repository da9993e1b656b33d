//! What must be refused, and the choices that are ours. The tests of the relay hold the rest against Confluent's readers.

use std::rc::Rc;

use serde_json::{Value, json};

use super::*;

fn compile(kind: &str, schema: &str) -> Result<Encoder, String> {
    let text =
        SchemaText { schema_type: Some(kind.into()), schema: schema.into(), references: None };
    Ok(Encoder::new(Rc::new(Schema::new(7, text, &[])?), "subject"))
}

/// What follows the id in hex, or the misfit.
fn encode(kind: &str, schema: &str, json: &str) -> String {
    let mut out = Output::default();
    if let Err(misfit) = compile(kind, schema).unwrap().encode(json.as_bytes(), &mut out) {
        return misfit.to_string();
    }
    assert_eq!(schema_id(out.value()), Some(7));
    out.value()[5..].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[track_caller]
fn expect(kind: &str, schema: &str, cases: &[(&str, &str)]) {
    for (json, expected) in cases {
        let found = encode(kind, schema, json);
        let is_met =
            if found.starts_with('$') { found.contains(expected) } else { found == *expected };
        assert!(
            is_met && !found.contains("hidden"),
            "{json:.200} gives {found:.400}, not {expected}"
        );
    }
}

#[track_caller]
fn avro(schema: Value, cases: &[(&str, &str)]) {
    expect("AVRO", &schema.to_string(), cases);
}

fn logical(base: &str, name: &str) -> Value {
    json!({"type": base, "logicalType": name})
}

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields = fields.iter().map(|(name, kind)| json!({"name": name, "type": kind}));
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields)})
}

#[test]
fn no_number_is_rounded() {
    avro(
        json!("int"),
        &[
            ("3.0", "06"),
            ("1e2", "c801"),
            ("3.5", "fraction"),
            ("2147483648", "range"),
            ("\"1\"", "a string"),
        ],
    );
    avro(
        json!("long"),
        &[
            ("9223372036854775807", "feffffffffffffffff01"),
            ("\"-9223372036854775808\"", "ffffffffffffffffff01"),
            ("9223372036854775808", "range"),
            ("1e99999999999999999999", "range"),
            ("0e99999999999999999999", "00"),
        ],
    );
    avro(
        json!("float"),
        &[("0.1", "cdcccc3d"), ("16777217", "rounded"), ("1e39", "rounded"), ("1e-46", "rounded")],
    );
    avro(
        json!("double"),
        &[
            ("0.10000000000000001", "9a9999999999b93f"),
            ("-0.0", "0000000000000080"),
            ("9007199254740993", "rounded"),
            ("0.1000000000000000000001", "rounded"),
        ],
    );
    let decimal = json!({"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2});
    avro(
        decimal,
        &[
            ("1.280", "040080"),
            ("\"-1.28\"", "0280"),
            ("0", "0200"),
            ("1.281", "2 digits after"),
            ("100", "precision"),
        ],
    );
}

#[test]
fn no_part_of_a_time_is_dropped() {
    avro(
        logical("long", "timestamp-millis"),
        &[
            ("\"1970-01-01 01:00:00.001000+01\"", "02"),
            ("1", "02"),
            ("\"1970-01-01T00:00:00.0011Z\"", "finer"),
            ("\"1970-01-01T00:00:00.0010000001Z\"", "is no time"),
            ("\"1970-01-01T00:00:00\"", "with an offset"),
            ("\"2016-12-31T23:59:60Z\"", "is no time"),
        ],
    );
    avro(logical("long", "timestamp-nanos"), &[("\"9999-12-31T23:59:59Z\"", "range")]);
    avro(logical("long", "local-timestamp-millis"), &[("\"1970-01-01T00:00:00Z\"", "no offset")]);
    avro(
        logical("int", "date"),
        &[
            ("\"1969-12-31\"", "01"),
            ("\"2026-02-30\"", "no date"),
            ("\"2026-02-03T04:05:06\"", "no date"),
        ],
    );
    avro(logical("int", "time-millis"), &[("86400000", "range"), ("\"00:00\"", "00")]);
}

#[test]
fn a_misfit_names_its_path_and_no_data() {
    let item = record("Item", &[("id", logical("string", "uuid"))]);
    let items = json!({"type": "map", "values": {"type": "array", "items": ["null", item]}});
    avro(
        record("Order", &[("n", json!("int")), ("by_mail", json!(["null", items]))]),
        &[
            (r#"{"n": 1}"#, "0200"),
            (
                r#"{"by_mail": {"hidden": [null, {"id": "hidden"}]}}"#,
                "$.by_mail.*[1].id is no UUID",
            ),
            (r#"{"n": 1, "a b": "hidden"}"#, r#"$["a b"] is not in the schema"#),
            (r#"{"n": 1, "\u006e": 1}"#, "$.n is there twice"),
            (
                r#"{"n": 1, "by_mail": {"hidden": [], "a": [], "hidden": []}}"#,
                "$.by_mail has a key twice",
            ),
            (r#"{"n": null}"#, "$.n is null, and the schema takes an integer"),
            ("{}", "$.n is missing"),
        ],
    );
}

#[test]
fn what_is_no_json_is_refused() {
    let schema = json!({"type": "array", "items": ["null", "string", "double"]});
    for json in [
        "",
        "[",
        "[1,]",
        "[,1]",
        "[1 2]",
        "[01]",
        "[1.]",
        "[-]",
        "[nul]",
        "[]]",
        "[\"\n\"]",
        "[\"\\",
        r#"["\ud800"]"#,
        "[\"\\é\"]",
    ] {
        avro(schema.clone(), &[(json, "no well-formed JSON")]);
    }
}

#[test]
fn a_union_takes_the_closest_branch_and_guesses_no_record() {
    avro(
        json!(["float", "double", "long", "string"]),
        &[("1", "0402"), ("0.5", "02000000000000e03f"), ("\"1\"", "060231")],
    );
    avro(
        json!(["null", "string"]),
        &[(r#"{"string": "a"}"#, "is an object, and the schema takes null or a string")],
    );
    let (id, note) = (("id", json!("int")), ("note", json!(["null", "string"])));
    avro(
        json!([record("a.Paid", std::slice::from_ref(&id)), record("a.Refunded", &[id, note])]),
        &[
            (r#"{"note": null, "id": 1}"#, "020200"),
            (r#"{"id": 1}"#, "fits several records"),
            (r#"{"a.Paid": {"id": 1}}"#, "0002"),
            (r#"{"id": 1, "note": 2}"#, "$.note is a number"),
        ],
    );
}

#[test]
fn depth_and_recursion_end_in_a_misfit() {
    let nested = |depth: usize, inner: &str| {
        format!("{}{inner}{}", r#"{"next":"#.repeat(depth), "}".repeat(depth))
    };
    let (deep, fair) = (nested(100_000, "null"), nested(64, "null"));
    avro(
        record("Node", &[("next", json!(["null", "Node"]))]),
        &[(&deep, "too deeply"), (&fair, &("02".repeat(63) + "00"))],
    );
    let endless = json!({"type": "record", "name": "Node", "fields": [{"name": "next", "type": "Node", "default": {}}]});
    avro(endless, &[("{}", "too deeply")]);
    let twin = record("Twin", &[("next", json!(["Node", "Twin"]))]);
    avro(
        record("Node", &[("next", json!(["Node", twin]))]),
        &[(&nested(60, "1"), "too many tries")],
    );

    let proto = r#"syntax = "proto3"; import "google/protobuf/struct.proto";
        message Node { Node next = 1; google.protobuf.Value any = 2; }"#;
    expect(
        "PROTOBUF",
        proto,
        &[(&deep, "too deeply"), (&format!(r#"{{"any": {}}}"#, nested(40, "1")), "too deeply")],
    );

    expect("JSON", r##"{"properties": {"next": {"$ref": "#"}}}"##, &[(&deep, "too deeply")]);
    expect("JSON", r##"{"allOf": [{"$ref": "#"}]}"##, &[("1", "leads back to itself")]);
    let link = |n: usize| (n.to_string(), json!({"$ref": format!("#/definitions/{}", n + 1)}));
    let mut chain = serde_json::Map::from_iter((0..100).map(link));
    chain.insert("100".into(), json!({"type": "object", "properties": {"next": {"$ref": "#"}}}));
    let chain = json!({"$ref": "#/definitions/0", "definitions": chain});
    expect("JSON", &chain.to_string(), &[(&fair, ".next is of type null")]);

    for kind in ["AVRO", "JSON"] {
        assert!(compile(kind, &"[".repeat(100_000)).is_err());
    }
    assert!(compile("PROTOBUF", &"message A {".repeat(10_000)).is_err());
}

#[test]
fn a_json_schema_whose_branches_multiply_refuses_a_deep_event_at_once() {
    let nested = |depth: usize| format!("{}1{}", r#"{"next":"#.repeat(depth), "}".repeat(depth));
    let branches = |reference: &str| {
        let branch = json!({"type": "object", "properties": {"next": {"$ref": reference}}});
        json!([branch, branch, {"type": "string"}])
    };
    for schema in [
        json!({"oneOf": branches("#")}),
        json!({"$ref": "#/definitions/n", "definitions": {"n": {"id": "n", "oneOf": branches("#/definitions/n")}}}),
        json!({"$id": "https://shop.invalid/a/node.json", "anyOf": branches("node.json")}),
        json!({"$ref": "#/definitions/a%20b", "definitions": {"a b": {"allOf": branches("#/definitions/a%20b")}}}),
        json!({"$ref": "#node", "definitions": {"n": {"$id": "#node", "oneOf": branches("#node")}}}),
    ] {
        expect(
            "JSON",
            &schema.to_string(),
            &[(&nested(60), "too many tries"), (&nested(5), "is of type")],
        );
    }
}

#[test]
fn the_size_of_a_value_counts_as_work_and_a_variant_that_cannot_apply_does_not() {
    let nested = |depth, inner: &str| {
        format!("{}{inner}{}", r#"{"type":"t3","next":"#.repeat(depth), "}".repeat(depth))
    };
    let next = json!({"properties": {"next": {"$ref": "#"}}});
    let large = nested(12, &json!(vec![0; 90_000]).to_string());
    expect("JSON", &json!({"allOf": [next, next]}).to_string(), &[(&large, "too many tries")]);

    let variant =
        |n| json!({"if": {"properties": {"type": {"const": format!("t{n}")}}}, "then": next});
    let (variants, deep) =
        (json!({"allOf": Vec::from_iter((0..10).map(variant))}), nested(40, "1"));
    let hex = String::from_iter(deep.bytes().map(|byte| format!("{byte:02x}")));
    expect("JSON", &variants.to_string(), &[(&deep, &hex)]);
}

#[test]
fn a_json_schema_with_very_many_references_takes_a_shallow_event() {
    let member = |n: usize| (format!("m{n}"), json!({"$ref": "#"}));
    let schema = json!({"properties": serde_json::Map::from_iter((0..20_000).map(member))});
    let event = r#"{"m1":{"m2":{"m3":{}}}}"#;
    let hex = String::from_iter(event.bytes().map(|byte| format!("{byte:02x}")));
    expect("JSON", &schema.to_string(), &[(event, &hex)]);
}

#[test]
fn protobuf_drops_and_rounds_nothing() {
    let schema = r#"syntax = "proto2"; import "confluent/type/decimal.proto"; import "confluent/meta.proto";
        message M { required uint32 the_id = 1; oneof way { string a = 2; bool b = 3; } optional Kind kind = 4;
            map<int32, float> rates = 5; optional confluent.type.Decimal sum = 6 [(confluent.field_meta) = {doc: "a"}];
            repeated int32 list = 7; enum Kind { A = 0; } }"#;
    expect(
        "PROTOBUF",
        schema,
        &[
            (
                r#"{"sum": 1.50, "a": null, "b": false, "theId": "0"}"#,
                "000800180032080a02009610031802",
            ),
            (r#"{"theId": null}"#, "$.the_id is missing"),
            (r#"{"theId": 1, "the_id": 1}"#, "$.the_id is there twice"),
            (r#"{"theId": -1}"#, "range of a uint32"),
            (r#"{"a": "hidden", "b": true}"#, "$.b is a second member of the oneof way"),
            (r#"{"kind": "hidden"}"#, "none of the values"),
            (r#"{"kind": 1}"#, "none of the values"),
            (r#"{"rates": {"1": 16777217}}"#, "$.rates.* would be rounded"),
            (r#"{"rates": {"1": 1, "1.0": 2}}"#, "a key twice"),
            (r#"{"rates": {"hidden": 1}}"#, "has a key that does not fit"),
            (r#"{"list": [null]}"#, "$.list[0] is null"),
        ],
    );
}

#[test]
fn a_key_that_misses_a_pattern_is_not_shown() {
    let schema = json!({"additionalProperties": false, "patternProperties": {"^[0-9]+$": {}}});
    expect("JSON", &schema.to_string(), &[(r#"{"hidden": 1}"#, "$.* is not in the schema")]);
}

#[test]
fn json_is_sent_as_written_or_not_at_all() {
    let schema = json!({"additionalProperties": false, "properties": {
        "n": {"multipleOf": 0.01}, "by_mail": {"additionalProperties": {"enum": [1]}},
    }});
    expect(
        "JSON",
        &schema.to_string(),
        &[
            (r#"{"n":19.990}"#, "7b226e223a31392e3939307d"),
            (r#"{"n": 19.991}"#, "$.n breaks the schema's multipleOf"),
            (r#"{"n": 1, "n": 2}"#, "$.n is there twice"),
            (r#"{"by_mail": {"hidden": "hidden"}}"#, "$.by_mail.* breaks the schema's enum"),
            (r#"{"gift": "hidden"}"#, "$.gift is not in the schema"),
        ],
    );
}

#[test]
fn no_file_or_url_is_read_for_a_schema() {
    let file = std::env::temp_dir().join(format!("outbox-schema-{}.json", std::process::id()));
    std::fs::write(&file, "{}").unwrap();
    let urls = [format!("file://{}", file.display()), "other.json".into()];
    let refusals = urls.map(|url| compile("JSON", &json!({"$ref": url}).to_string()).err());
    std::fs::remove_file(&file).unwrap();
    assert!(
        refusals
            .iter()
            .all(|why| why.as_ref().is_some_and(|it| it.contains("nothing else is fetched"))),
        "{refusals:?}"
    );
    let refusal = compile("PROTOBUF", r#"syntax = "proto3"; import "Cargo.toml";"#).err().unwrap();
    assert!(refusal.contains("not found"), "{refusal}");
}
