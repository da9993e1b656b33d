//! A connector's file, through `kubectl outbox import`. What that prints is a pipeline which the relay takes.

use std::{ffi::OsStr, fs, sync::Once};

use clap::{Args, Command, FromArgMatches};
use outbox_crds::{Pipeline, manifest};
use outbox_debezium::import;
use tempfile::NamedTempFile;

use crate::{Parser, texts, uncounted};

/// The file may hold regular expressions.
pub const PARSER: Parser =
    Parser { name: "connectors", examples, read, memory: |input| (16 << 20) + 4096 * input.len() };

const JSON: &str = r#"// As the REST API has it.
{"name": "Orders", "config": {
  "plugin.name": "pgoutput", "database.hostname": "a,[::1]", "database.port": 6543,
  "database.user": "${env:USER}", "database.password": "p\u00e9", "database.dbname": "my shop",
  "database.sslmode": "verify-ca", "topic.prefix": "shop", "table.include.list": "public\\.(outbox)",
  "transforms": "o", "transforms.o.type": "io.debezium.transforms.outbox.EventRouter",
  "transforms.o.table.fields.additional.placement": "type:header:eventType",
  "key.converter": "StringConverter", "value.converter": "JsonConverter",
  "topic.creation.default.partitions": 12, "topic.creation.default.cleanup.policy": "compact"}}"#;

const PROPERTIES: &str = r#"# A comment
database.hostname=db
database.user : app
database.dbname = sh\
  op
table.whitelist=\\Qs.t\\E
transforms=o
transforms.o.type=EventRouter
key.converter=StringConverter
value.converter=StringConverter
errors.tolerance=all
producer.override.linger.ms=5
producer.override.security.protocol=SASL_SSL
producer.override.sasl.mechanism=PLAIN
producer.override.sasl.jaas.config=Module required username="me" password='a\\'b';
"#;

const STRIMZI: &str = "kind: KafkaConnect
metadata: {name: c}
spec:
  tls: {trustedCertificates: [{secretName: ca, certificate: ca.crt}]}
  authentication: {type: plain, username: me, passwordSecret: {secretName: me, password: p}}
---
kind: KafkaConnector
metadata: {name: orders, namespace: shop, labels: {strimzi.io/cluster: c}}
spec:
  config:
    database.hostname: &shop shop
    database.dbname: *shop
    database.user: app
    database.password: ${secrets:shop/db:password}
    message.prefix.include.list: outbox
    transforms: d,o
    transforms.d.type: DecodeLogicalDecodingMessageContent
    transforms.o.type: EventRouter
";

const SCRIPT: &str = r#"#!/bin/sh
export CONNECT_KEY_CONVERTER='StringConverter' CONNECT_GROUP_ID=$(hostname)
curl -d '{"ready": "'"$NOW"'"}' "$URL" && curl -d "{\"a\": `date`}" "$URL"
curl -X PUT -d @- "$URL/connectors/orders/config" <<EOF
{"connector.class": "PostgresConnector", "database.hostname": "db", "database.dbname": "shop",
 "database.user": "app", "database.password": "${PASSWORD:-p}", "tasks.max": $TASKS,
 "table.include.list": "public.outbox", "transforms": "o", "transforms.o.type": "EventRouter",
 "transforms.o.route.topic.replacement": "\${routedByValue}", "stray": "<key>",
 "value.converter": "BinaryDataConverter", "value.converter.delegate.converter.type": "AvroConverter"}
EOF
"#;

const SERVER: &str = "kind: ConfigMap
data:
  application.properties: |
    debezium.sink.type=kafka
    debezium.source.connector.class=PostgresConnector
    debezium.source.database.hostname=db
    debezium.source.database.dbname=shop
    %prod.debezium.source.database.user=app
    debezium.source.table.include.list=public.outbox
    debezium.format.key=simplestring
    debezium.format.schemas.enable=false
    debezium.transforms=o
    debezium.transforms.o.type=EventRouter
    debezium.transforms.o.route.topic.replacement=$${routedByValue}
---
services:
  connect: {image: debezium/connect, environment: [BOOTSTRAP_SERVERS=$BROKERS]}
";

fn examples() -> Vec<Vec<u8>> {
    texts(&[JSON, PROPERTIES, STRIMZI, SCRIPT, SERVER])
}

fn read(input: &[u8]) -> bool {
    // The importer compiles its own expressions at first use.
    static WARM: Once = Once::new();
    WARM.call_once(|| uncounted(|| examples().iter().for_each(|example| _ = run(example))));
    run(input)
}

fn run(input: &[u8]) -> bool {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let arguments =
        [OsStr::new("import"), file.path().as_ref(), "--bootstrap-servers=k:1".as_ref()];
    let arguments =
        import::Options::augment_args(Command::new("import")).get_matches_from(arguments);
    let Ok((_, Ok(manifests))) =
        import::run(&import::Options::from_arg_matches(&arguments).unwrap())
    else {
        return false;
    };
    let pipeline = manifest::parse(&manifests).and_then(|read| Pipeline::new(&read));
    let secrets = pipeline.and_then(|pipeline| {
        outbox_records::check(&pipeline)?;
        manifest::secrets(&manifests, &pipeline)
    });
    assert!(secrets.is_ok(), "{:?}\n{manifests}", secrets.err());
    true
}
