//! What becomes of each setting.

use super::*;

#[test]
fn a_plain_connector_becomes_a_pipeline_that_adopts_and_a_secret() {
    let pipeline = json!({
        "apiVersion": "outbox-operator.io/v1",
        "kind": "OutboxPipeline",
        "metadata": {"name": "orders-outbox", "namespace": "shop"},
        "spec": {
            "deletionPolicy": "Retain",
            "postgres": {
                "uri": {"value": "postgresql://db.shop:6543/my%20shop"},
                "username": {"value": "app"},
                "password": {"secretKeyRef": {"name": "orders-outbox-credentials", "key": "password"}},
                "slot": "debezium",
                "publication": "dbz_publication",
                "adopt": true,
            },
            "outbox": {"table": "public.outbox", "existingRows": "Publish"},
            "record": {"debezium": {
                "topic.prefix": "shop",
                "transforms": "outbox",
                "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
                "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
                "key.converter": STRING,
                "value.converter": STRING,
            }},
            "kafka": {"bootstrapServers": {"value": "kafka:9092"}},
        },
    });
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "orders-outbox-credentials", "namespace": "shop"},
        "stringData": {"password": "hunter2"},
    });
    assert_eq!(with(json!({}), "-n shop").documents, [pipeline, secret]);
}

#[test]
fn what_would_change_records_or_lose_events_is_refused_by_name() {
    for (key, value) in [
        ("connector.class", "io.debezium.connector.mysql.MySqlConnector"),
        ("slot.drop.on.stop", "TRUE"),
        ("slot.name", "${env:SLOT}"),
        ("slot.name", "Orders"),
        ("database.hostname", "db/other?x="),
        ("database.port", "none"),
        ("database.sslmode", "on"),
        ("database.socketFactory", "com.example.Factory"),
        ("snapshot.mode", "initial_only"),
        ("snapshot.select.statement.overrides", "public.outbox"),
        ("skipped.operations", "c,t"),
        ("table.include.list", "public.(?!old)outbox"),
        ("schema.include.list", "other"),
        ("column.mask.with.3.chars", "public.outbox.payload"),
        ("post.processors", "reselect"),
        ("topic.prefix", "${env:PREFIX}"),
        ("value.converter", "io.confluent.connect.avro.AvroConverter"),
        ("provide.transaction.metadata", "true"),
        ("message.prefix.include.list", "outbox"),
        ("producer.override.partitioner.class", "com.example.Partitioner"),
        ("producer.override.partitioner.ignore.keys", "true"),
        ("producer.override.interceptor.classes", "com.example.Interceptor"),
        ("topic.creation.groups", "compacted"),
        ("producer.override.never.heard.of.it", "hunter2"),
        ("sanitize.field.names", "true"),
    ] {
        with(json!({key: value}), "").says(Disposition::Refused, key, "");
    }
    let chain = json!({"transforms": "outbox,more", "transforms.more.type": "com.example.More"});
    with(chain, "").says(Disposition::Refused, "transforms.more.type", "com.example.More");

    let elsewhere = json!({
        "transforms.outbox.predicate": "p",
        "predicates": "p",
        "predicates.p.type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches",
        "predicates.p.pattern": "shop.public.other",
    });
    with(elsewhere, "").says(
        Disposition::Refused,
        "transforms.outbox.predicate",
        "shop.public.outbox",
    );

    let forgone = with(json!({"never.heard.of.it": 1}), "--unset never.heard.of.it");
    assert_eq!(forgone.documents, with(json!({}), "").documents);
}

#[test]
fn settings_become_fields() {
    let jaas = r#"org.apache.kafka.common.security.scram.ScramLoginModule required username="me" password="hunter2\";";"#;
    let outcome = with(
        json!({
            "slot.name": "orders",
            "publication.name": "Orders",
            "snapshot.mode": "NO_DATA",
            "database.sslmode": "require",
            "topic.creation.default.partitions": 12,
            "topic.creation.default.replication.factor": -1,
            "topic.creation.default.cleanup.policy": "compact",
            "producer.override.compression.type": "lz4",
            "producer.override.linger.ms": 5000,
            "producer.override.security.protocol": "SASL_SSL",
            "producer.override.ssl.endpoint.identification.algorithm": "",
            "producer.override.sasl.mechanism": "SCRAM-SHA-256",
            "producer.override.sasl.jaas.config": jaas,
        }),
        "",
    );
    let (spec, secret) = (outcome.spec(), "orders-outbox-credentials");
    assert_eq!(
        spec["postgres"]["uri"]["value"],
        "postgresql://db.shop:6543/my%20shop?sslmode=require"
    );
    assert_eq!([&spec["postgres"]["slot"], &spec["postgres"]["publication"]], ["orders", "Orders"]);
    assert_eq!(spec["outbox"]["existingRows"], "Skip");
    let kafka = json!({
        "bootstrapServers": {"value": "kafka:9092"},
        "createTopics": {"partitions": 12, "config": {"cleanup.policy": "compact"}},
        "producer": {"compression.type": "lz4"},
        "tls": {"verify": "Ca"},
        "sasl": {
            "mechanism": "SCRAM-SHA-256",
            "username": {"value": "me"},
            "password": {"secretKeyRef": {"name": secret, "key": "kafka-password"}},
        },
    });
    assert_eq!(spec["kafka"], kafka);
    assert_eq!(outcome.documents[1]["stringData"]["kafka-password"], "hunter2\";");
    outcome.says(Disposition::Check, "producer.override.linger.ms", "default applies");
}

#[test]
fn tolerance_and_exactness_become_the_delivery() {
    let outcome = with(json!({"errors.tolerance": "all", "exactly.once.support": "required"}), "");
    let delivery = json!({"onBadEvent": "DeadLetter", "guarantee": "ExactlyOnce"});
    assert_eq!(outcome.spec()["delivery"], delivery);
}

#[test]
fn what_debezium_ignores_is_reported_and_changes_nothing() {
    let expected = with(json!({}), "").documents;
    for key in [
        "never.heard.of.it",
        "table.field.event.key",
        "database.whitelist",
        "database.schema",
        "producer.acks",
        "converters.schemas.enable",
        "post.processors.reselect.type",
        "transforms.outbox.table.field.event.payload.id",
        "slot.name ",
    ] {
        for value in ["hunter2", "${UNSET}"] {
            let outcome = with(json!({key: value}), "");
            outcome.says(Disposition::Check, key, "left out");
            assert_eq!(outcome.documents, expected);
        }
    }
    let key = "transforms.outbox.table.field.event.payload.id";
    let version_1 = json!({key: "k", "topic.prefix": null, "database.server.name": "shop"});
    with(version_1, "").says(Disposition::Refused, key, "older option");
}

#[test]
fn a_setting_is_unset_by_the_name_that_the_report_prints() {
    for (key, printed) in [
        ("driver.x ", "driver.x"),
        ("driver.\"x\"", r#"driver.\"x\""#),
        ("driver.x\u{200b}", r"driver.x\u{200b}"),
        ("schema.whitelist", "schema.include.list"),
    ] {
        let refused = with(json!({key: "other"}), "");
        assert!(refused.documents.is_empty() && refused.report.to_string().contains(printed));
        with(json!({key: "other"}), &format!("--unset {printed}")).spec();
    }
}

#[test]
fn a_slot_of_another_plugin_is_kept_and_given_the_way_over() {
    for plugin in [Value::Null, json!("decoderbufs"), json!("wal2json")] {
        let outcome = with(json!({"plugin.name": plugin, "slot.name": "orders"}), "");
        assert_eq!(outcome.spec()["postgres"]["slot"], "orders");
        outcome.says(Disposition::Check, "plugin.name", "Do not drop the slot orders");
        outcome.says(Disposition::Check, "plugin.name", "#a-slot-of-another-plugin");
    }
}
