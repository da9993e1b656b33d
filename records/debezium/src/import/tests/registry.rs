//! Converters that use a schema registry.

use super::*;

const AVRO: &str = "io.confluent.connect.avro.AvroConverter";
const VALUE: &str = "value.converter";

#[test]
fn avro_is_told_what_replaces_it_and_how_the_bytes_differ() {
    let mut patch = json!({
        VALUE: AVRO,
        "value.converter.schema.registry.url": "https://registry:8081",
        "value.converter.basic.auth.user.info": "me:hunter2",
        "transforms.outbox.table.fields.additional.placement": "type:header:eventType",
    });
    let outcome = with(patch.clone(), "");
    for text in [
        r#""subject":"events.$(aggregatetype)-value""#,
        r#""eventType":"$(type)""#,
        r#""url":{"value":"https://registry:8081"}"#,
        r#""password":{"secretKeyRef""#,
        "as one string",
    ] {
        outcome.says(Disposition::Refused, VALUE, text);
    }

    patch["transforms.outbox.table.expand.json.payload"] = true.into();
    patch["value.converter.schema.registry.url"] = "https://me:hunter2@registry".into();
    with(patch.clone(), "").says(Disposition::Refused, VALUE, "guessed a schema");
    let as_told = with(patch, "--set value.converter=JsonConverter");
    assert!(!as_told.spec().to_string().contains("hunter2"));

    let apicurio = json!({VALUE: "io.apicurio.registry.utils.converter.AvroConverter"});
    with(apicurio, "").says(Disposition::Refused, VALUE, "Confluent's framing");
    let key = "key.converter";
    with(json!({key: AVRO}), "").says(Disposition::Refused, key, "other partitions");
}

#[test]
fn avro_as_a_mere_delegate_is_left_out() {
    let delegate = "value.converter.delegate.converter.type";
    let bytes = json!({VALUE: "io.debezium.converters.BinaryDataConverter"});
    let mut patch = bytes.clone();
    patch[delegate] = AVRO.into();
    patch[format!("{delegate}.basic.auth.user.info")] = "${file:/a:user}:hunter2".into();
    let outcome = with(patch.clone(), "");
    assert_eq!(outcome.spec(), with(bytes, "").spec());
    outcome.says(Disposition::Check, delegate, "bytea");

    patch["binary.handling.mode"] = "base64".into();
    with(patch, "").says(Disposition::Refused, VALUE, "record.schema");
}
