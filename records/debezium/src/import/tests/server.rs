//! Debezium Server's properties.

use super::*;

const SERVER: &str = r"debezium.sink.type=kafka
debezium.sink.kafka.producer.bootstrap.servers=kafka:9092
debezium.sink.kafka.producer.key.serializer=org.apache.kafka.common.serialization.StringSerializer
debezium.source.connector.class=io.debezium.connector.postgresql.PostgresConnector
debezium.source.offset.storage.file.filename=offsets
debezium.source.plugin.name=pgoutput
debezium.source.database.hostname=db
debezium.source.database.user=app
debezium.source.database.password=hunter2
debezium.source.database.dbname=shop
debezium.source.topic.prefix=shop
debezium.source.table.include.list=public.outbox
debezium.source.value.converter=ByteArrayConverter
debezium.format.key=simplestring
debezium.format.schemas.enable=false
debezium.format.value.schemas.enable=true
debezium.transforms=o
debezium.transforms.o.type=EventRouter
debezium.transforms.o.route.topic.replacement=a.$${routedByValue}
quarkus.log.level=INFO
";

fn import_text(file: &str) -> Outcome {
    read(file.as_bytes(), None, "").expect(file)
}

#[test]
fn its_formats_become_converters_and_its_sink_the_producer() {
    let json = "org.apache.kafka.connect.json.JsonConverter";
    let outcome = import_text(SERVER);
    let mapping = json!({
        "topic.prefix": "shop",
        "transforms": "o",
        "transforms.o.type": "EventRouter",
        "transforms.o.route.topic.replacement": "a.${routedByValue}",
        "key.converter": STRING,
        "value.converter": json,
        "value.converter.schemas.enable": "true",
        "header.converter": json,
        "header.converter.schemas.enable": "false",
    });
    assert_eq!(outcome.spec()["record"]["debezium"], mapping);
    assert_eq!(outcome.spec()["kafka"], json!({"bootstrapServers": {"value": "kafka:9092"}}));
    outcome.says(Disposition::Needless, "debezium.source.value.converter", "no effect");
    outcome.says(Disposition::Needless, "quarkus.log.level", "");
    assert_eq!(outcome.report.dispositions("the worker").count(), 0);

    let pairs = SERVER.lines().filter_map(|line| line.split_once('='));
    let variables =
        Value::from_iter(pairs.map(|(key, it)| (key.to_uppercase().replace('.', "_"), it)));
    for form in [
        SERVER.replace("$$", r"\\$"),
        format!(
            "{}%prod.debezium.source.database.dbname=shop\n%dev.a=b",
            SERVER.replace("name=shop", "name=x")
        ),
        yaml(&json!({"kind": "ConfigMap", "data": {"application.properties": SERVER}})),
        yaml(&json!({"services": {"server": {"environment": variables}}})),
    ] {
        assert_eq!(import_text(&form).documents, outcome.documents, "{form}");
    }
}

#[test]
fn another_sink_or_serializer_is_refused() {
    assert!(failure(&SERVER.replace("type=kafka", "type=redis"), "").contains("the sink redis"));
    import_text(&SERVER.replace("StringSerializer", "UUIDSerializer")).says(
        Disposition::Refused,
        "producer.override.key.serializer",
        "",
    );
}
