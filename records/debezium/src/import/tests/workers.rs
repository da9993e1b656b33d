//! What a worker supplies.

use super::*;

#[test]
fn a_worker_supplies_what_the_connector_leaves_to_it() {
    let bare = json!({"value.converter": null, "value.converter.schemas.enable": true});
    with(bare.clone(), "").says(Disposition::Refused, "value.converter", "--worker");

    let connector = config(bare).to_string();
    let worker = "bootstrap.servers=PLAINTEXT://a:1, b:2\ngroup.id=connect\nkey.converter=JsonConverter\n\
                  value.converter=JsonConverter\nvalue.converter.schemas.enable=false\n";
    let outcome = read(connector.as_bytes(), Some(worker), "").unwrap();
    let mapping = &outcome.spec()["record"]["debezium"];
    assert_eq!([&mapping["key.converter"], &mapping["value.converter"]], [STRING, "JsonConverter"]);
    assert_eq!(mapping["value.converter.schemas.enable"], "false");
    assert_eq!(outcome.spec()["kafka"]["bootstrapServers"]["value"], "a:1,b:2");

    let worker = format!("{worker}producer.partitioner.class=com.example.Partitioner");
    let outcome = read(connector.as_bytes(), Some(&worker), "").unwrap();
    outcome.says(Disposition::Refused, "producer.override.partitioner.class", "");
}

#[test]
fn a_kafka_connect_in_the_same_file_is_the_worker() {
    let cluster = json!({"kind": "KafkaConnect", "metadata": {"name": "connect"}, "spec": {
        "bootstrapServers": "events:9093",
        "tls": {"trustedCertificates": [{"secretName": "ca", "pattern": "*.crt"}]},
        "authentication": {
            "type": "scram-sha-512",
            "username": "me",
            "passwordSecret": {"secretName": "me", "password": "password"},
        },
    }});
    let file =
        format!("{}---\n{}", yaml(&cluster), yaml(&strimzi("a", json!({"key.converter": null}))));
    let outcome = read(file.as_bytes(), None, "").unwrap();
    let kafka = json!({
        "bootstrapServers": {"value": "events:9093"},
        "tls": {"verify": "Full", "ca": [{"secretName": "ca"}]},
        "sasl": {
            "mechanism": "SCRAM-SHA-512",
            "username": {"value": "me"},
            "password": {"secretKeyRef": {"name": "me", "key": "password"}},
        },
    });
    assert_eq!(outcome.spec()["kafka"], kafka);
    let converter = &outcome.spec()["record"]["debezium"]["key.converter"];
    assert_eq!(converter, "org.apache.kafka.connect.json.JsonConverter");
}

#[test]
fn the_connectors_own_brokers_win_over_the_flag() {
    let key = "producer.override.bootstrap.servers";
    let outcome = with(json!({key: "own:9092"}), "");
    assert_eq!(outcome.spec()["kafka"]["bootstrapServers"]["value"], "own:9092");
    outcome.says(Disposition::Check, key, "than --bootstrap-servers, and wins");
}

fn with_worker(worker: &str) -> Outcome {
    let connector = config(json!({"key.converter": null, "value.converter": null})).to_string();
    read(connector.as_bytes(), Some(worker), "").expect(worker)
}

#[test]
fn variables_read_like_the_properties_that_they_stand_for() {
    let jaas = r#"M required username="me" password="hunter2";"#;
    let variables = [
        ("CONNECT_BOOTSTRAP_SERVERS", "a:1"),
        ("CONNECT_KEY_CONVERTER", STRING),
        ("CONNECT_VALUE_CONVERTER", "JsonConverter"),
        ("CONNECT_VALUE_CONVERTER_SCHEMAS_ENABLE", "false"),
        ("CONNECT_OFFSET_STORAGE_TOPIC", "offsets"),
        ("CONNECT_PRODUCER_SECURITY_PROTOCOL", "SASL_SSL"),
        ("CONNECT_PRODUCER_SASL_MECHANISM", "PLAIN"),
        ("CONNECT_PRODUCER_SASL_JAAS_CONFIG", jaas),
    ];
    let lines = |line: fn(&str, &str) -> String| variables.map(|(n, v)| line(n, v)).concat();
    let properties =
        lines(|name, it| format!("{}={it}\n", name[8..].to_lowercase().replace('_', ".")));
    let map = Value::from_iter(variables);
    let list = variables.map(|(name, value)| format!("{name}={value}"));
    let env = variables.map(|(name, value)| json!({"name": name, "value": value}));
    let client = json!({"environment": {"CONNECT_URL": "http://connect"}, "labels": {"a.b": "c"}});
    let expected = with_worker(&properties);
    expected.spec();
    for form in [
        lines(|name, value| format!("# ours\n{name}={value}\n")),
        lines(|name, value| format!("export {name}='{value}' # ours\n")),
        format!("FROM connect\n{}", lines(|name, value| format!("ENV {name}='{value}'\n"))),
        format!("docker run \\\n{} connect", lines(|name, it| format!(" -e '{name}={it}' \\\n"))),
        yaml(&json!({"services": {"connect": {"environment": map}, "ui": client}})),
        yaml(&json!({"services": {"connect": {"environment": list}}})),
        yaml(&json!({"kind": "Pod", "spec": {"containers": [{"env": env}]}})),
        yaml(&json!({"kind": "ConfigMap", "data": map})),
        yaml(&json!({"kind": "ConfigMap", "data": {"worker.properties": properties}})),
        json!([{"Config": {"Env": list}}]).to_string(),
    ] {
        for form in [format!("\u{feff}{}", form.replace('\n', "\r\n")), form] {
            assert_eq!(with_worker(&form).documents, expected.documents, "{form}");
        }
    }
}

#[test]
fn debeziums_image_has_names_and_defaults_of_its_own() {
    let mut service = json!({"image": "quay.io/debezium/connect:3.7", "environment": {
        "BOOTSTRAP_SERVERS": "a:1",
        "KEY_CONVERTER": STRING,
        "CONNECT_VALUE_CONVERTER": STRING,
        "CONNECT_VALUE_CONVERTER_SCHEMAS_ENABLE": false,
    }});
    let outcome = with_worker(&yaml(&json!({"services": {"connect": service}})));
    let mapping = &outcome.spec()["record"]["debezium"];
    assert_eq!(mapping["key.converter"], STRING);
    assert_eq!(mapping["value.converter"], "org.apache.kafka.connect.json.JsonConverter");
    assert_eq!(mapping["value.converter.schemas.enable"], "false");
    outcome.says(Disposition::Check, "the worker", "CONNECT_VALUE_CONVERTER was passed over");

    service["env_file"] = ".env".into();
    service["environment"]["CONNECT_VALUE_CONVERTER"] = "${CLASS}".into();
    let outcome = with_worker(&yaml(&json!({"services": {"connect": service}})));
    outcome.says(Disposition::Check, "the worker", "from elsewhere");
    outcome.says(Disposition::Refused, "value.converter", "--var CLASS=VALUE");
}
