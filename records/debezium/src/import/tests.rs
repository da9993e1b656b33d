use clap::Parser;
use serde_json::{Value, json};

mod logins;

use super::{report::Disposition, *};

const STRING: &str = "org.apache.kafka.connect.storage.StringConverter";
const DECODER: &str =
    "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent";

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

struct Outcome {
    documents: Vec<Value>,
    report: Report,
}

impl Outcome {
    #[track_caller]
    fn spec(&self) -> &Value {
        &self.documents.first().unwrap_or_else(|| panic!("{}", self.report))["spec"]
    }

    #[track_caller]
    fn says(&self, disposition: Disposition, key: &str, text: &str) {
        let report = self.report.to_string();
        let has_line =
            report.lines().any(|l| l.starts_with(&format!("  {key}: ")) && l.contains(text));
        assert!(
            has_line && self.report.dispositions(key).any(|v| v == disposition),
            "{key}\n{report}"
        );
        assert!(disposition != Disposition::Refused || self.documents.is_empty());
    }
}

fn config(patch: Value) -> Value {
    let mut config = json!({
        "name": "Orders_Outbox",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "db.shop",
        "database.port": 6543,
        "database.user": "app",
        "database.password": "hunter2",
        "database.dbname": "my shop",
        "topic.prefix": "shop",
        "table.include.list": "public\\.outbox",
        "tombstones.on.delete": false,
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.topic.replacement": "events.${routedByValue}",
        "key.converter": STRING,
        "value.converter": STRING,
    });
    json_patch::merge(&mut config, &patch);
    config
}

fn read(file: &[u8], worker: Option<&str>, flags: &str) -> Result<Outcome> {
    let arguments = ["import", "-"].into_iter().chain(flags.split_whitespace());
    let worker = worker.map(|text| Contents::parse(text.as_bytes(), false)).transpose()?;
    let options = Arguments::try_parse_from(arguments)?.options;
    let Imported { manifests, report } = import(Contents::parse(file, false)?, worker, &options)?;
    assert!(!report.to_string().contains("hunter2"), "{report}");
    let documents = manifests.map_or(Ok(Vec::new()), |text| serde_saphyr::from_multiple(&text))?;
    Ok(Outcome { documents, report })
}

fn with(patch: Value, flags: &str) -> Outcome {
    let config = config(patch);
    let flags = format!("--bootstrap-servers kafka:9092 {flags}");
    let outcome = read(config.to_string().as_bytes(), None, &flags).unwrap();
    for key in config.as_object().unwrap().keys().filter(|_| !outcome.documents.is_empty()) {
        assert!(outcome.report.dispositions(key).next().is_some(), "nothing is said of {key}");
    }
    outcome
}

fn strimzi(name: &str, patch: Value) -> Value {
    let mut config = config(patch);
    let [class, _] = ["connector.class", "name"].map(|key| config[key].take());
    json!({
        "kind": "KafkaConnector",
        "metadata": {"name": name, "namespace": "shop", "labels": {"strimzi.io/cluster": "connect"}},
        "spec": {"class": class, "tasksMax": 1, "config": config},
    })
}

fn yaml(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap()
}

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
fn every_form_reads_alike_however_it_was_saved() {
    let map = config(json!({}));
    let pretty = |value: &Value| format!("{value:#}");
    let line = |(key, value): (&String, &Value)| {
        let text = value.as_str().map_or(value.to_string(), |text| text.replace('\\', r"\\"));
        format!("{key} = \\\n  {text}\n")
    };
    let ours = strimzi("orders-outbox", json!({}));
    let sink = strimzi("sink", json!({"connector.class": "FileStreamSink"}));
    let forms = [
        format!("// ours\n{}", pretty(&map).replacen('{', "{ /* all of it */", 1)),
        format!("# ours\n{}", pretty(&map)),
        pretty(
            &json!({"name": "orders-outbox", "config": config(json!({"name": null})), "tasks": []}),
        ),
        pretty(&json!({"orders-outbox": {"info": {"config": map}, "status": {"type": "source"}}})),
        format!(
            "# ours\n! too\n\n{}",
            String::from_iter(map.as_object().unwrap().iter().map(line))
        ),
        yaml(&map),
        format!("# ours\n---\nkind: Secret\n---\n{}--- # next\n{}---\n", yaml(&sink), yaml(&ours)),
        yaml(&json!({"kind": "List", "items": [sink, ours]})),
    ];
    let expected = with(json!({}), "-n shop").documents;
    for form in forms {
        let windows = format!("\u{feff}{}", form.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [form.as_bytes(), windows.as_bytes(), &utf16] {
            let outcome = read(bytes, None, "-n shop --bootstrap-servers kafka:9092").expect(&form);
            assert_eq!(outcome.documents, expected, "{form}\n{}", outcome.report);
        }
    }
}

#[test]
fn a_file_that_cannot_be_used_says_why_and_shows_no_password() {
    let two = format!("{}---\n{}", yaml(&strimzi("a", json!({}))), yaml(&strimzi("b", json!({}))));
    for (text, cause) in [
        ("", "no connector"),
        ("kind: Secret", "no connector"),
        (r#"{"database.password": "hunter2", "#, "not JSON"),
        ("database.password: hunter2\n  b: [", "not YAML"),
        (r#"{"a.b": "c", "transforms": ["hunter2"]}"#, "transforms is a list"),
        (&two, "a, b; choose one with --connector"),
    ] {
        let error = format!("{:#}", read(text.as_bytes(), None, "").err().expect(text));
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    let chosen = read(two.as_bytes(), None, "--connector b --bootstrap-servers k:1").unwrap();
    assert_eq!(chosen.documents[0]["metadata"], json!({"name": "b", "namespace": "shop"}));
}

#[test]
fn what_would_change_records_or_lose_events_is_refused_by_name() {
    for (key, value) in [
        ("connector.class", "io.debezium.connector.mysql.MySqlConnector"),
        ("plugin.name", "decoderbufs"),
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
        ("never.heard.of.it", "hunter2"),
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
fn the_outbox_is_told_from_heartbeat_and_signal_tables() {
    for (list, key, value, left_out) in [
        (r"^app\.Log$, app.tick", "heartbeat.action.query", "UPDATE tick SET n = 1", "app.tick"),
        (r"app[.](Log|asks)", "signal.data.collection", "app.asks", "app.asks"),
        (r"app.pulse,\Qapp.Log\E", "heartbeat.interval.ms", "1", "app.pulse"),
    ] {
        let outcome = with(json!({"table.include.list": list, key: value}), "");
        assert_eq!(outcome.spec()["outbox"]["table"], "app.Log");
        outcome.says(Disposition::Check, "table.include.list", &format!("{left_out} is left out"));
        outcome.says(Disposition::Check, "table.include.list", "--table app.log");
    }
    let beating = with(json!({"heartbeat.action.query": "INSERT INTO outbox VALUES (1)"}), "");
    beating.says(Disposition::Check, "heartbeat.action.query", "those events stop");
    let chosen = with(json!({"table.include.list": "public.a,public.b"}), "--table a");
    chosen.says(Disposition::Check, "table.include.list", "public.b is left out");
    with(json!({"table.include.list": null}), "").says(
        Disposition::Refused,
        "table.include.list",
        "--table",
    );
}

#[test]
fn references_become_secrets_and_are_never_followed() {
    let outcome = with(
        json!({
            "database.hostname": "${env:HOST}",
            "database.user": "${secrets:shop/db:user}",
            "database.password": "${file:/opt/db.properties:password}",
            "database.sslmode": "verify-full",
            "database.sslrootcert": "/opt/ca.crt",
        }),
        "-n other",
    );
    let postgres = &outcome.spec()["postgres"];
    let provided = |key| json!({"secretKeyRef": {"name": "orders-outbox-provided", "key": key}});
    assert_eq!(outcome.documents.len(), 1);
    assert_eq!(
        [&postgres["uri"], &postgres["password"]],
        [&provided("uri"), &provided("password")]
    );
    assert_eq!(postgres["username"], json!({"secretKeyRef": {"name": "db", "key": "user"}}));
    assert_eq!(postgres["tls"]["ca"][0]["key"], "postgres-ca.crt");
    outcome.says(Disposition::Check, "database.user", "copy the Secret db from shop to other");
    outcome.says(Disposition::Check, "postgres.uri", "postgresql://${env:HOST}:6543/");
    outcome.says(
        Disposition::Check,
        "a Secret to make",
        "-n other --from-file=postgres-ca.crt=FILE",
    );
}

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
fn several_tables_or_a_pattern_make_one_pipeline() {
    for (list, tables, is_wider) in [
        ("public.outbox_.*", json!(["public.outbox_*"]), false),
        (
            "public.(orders|invoices)_outbox",
            json!(["public.invoices_outbox", "public.orders_outbox"]),
            false,
        ),
        (r"tenant_.+\.outbox,public.debezium_heartbeat", json!(["tenant_*.outbox"]), false),
        (r"shard_[ab]\.outbox", json!(["shard_a.outbox", "shard_b.outbox"]), false),
        (".*outbox", json!(["*.*outbox"]), false),
        (r"tenant_\d+\.outbox", json!(["tenant_*.outbox"]), true),
    ] {
        let outcome = with(json!({"table.include.list": list}), "");
        assert_eq!(outcome.spec()["outbox"]["tables"], tables, "{list}");
        assert_eq!(outcome.spec()["postgres"], with(json!({}), "").spec()["postgres"]);
        if is_wider {
            outcome.says(Disposition::Check, "table.include.list", "becomes tenant_*.outbox");
        }
    }
    let filtered = |key: &str, flags| {
        with(json!({"table.include.list": r".*\.outbox", key: "tenant_.*"}), flags)
    };
    assert_eq!(
        filtered("schema.include.list", "").spec()["outbox"]["tables"],
        json!(["tenant_*.outbox"])
    );
    filtered("schema.exclude.list", "").says(
        Disposition::Refused,
        "schema.exclude.list",
        "--table",
    );
    let chosen = filtered("schema.exclude.list", "--table a.outbox --table b.outbox");
    assert_eq!(chosen.spec()["outbox"]["tables"], json!(["a.outbox", "b.outbox"]));
    chosen.says(Disposition::Check, "table.include.list", "is left out");
}

#[test]
fn logical_messages_keep_their_prefixes() {
    let decoding = |list: Value| {
        json!({
            "transforms": "decode,outbox",
            "transforms.decode.type": DECODER,
            "message.prefix.include.list": list,
        })
    };
    for (list, prefixes) in [
        (Value::Null, json!(["*"])),
        (json!("a,b"), json!(["a", "b"])),
        (json!("out.*"), json!(["out*"])),
    ] {
        assert_eq!(with(decoding(list.clone()), "").spec()["outbox"]["messagePrefixes"], prefixes);
        assert_eq!(
            with(decoding(list), "--message-prefix a").spec()["outbox"]["messagePrefix"],
            "a"
        );
    }
    let mut all_but_one = decoding(Value::Null);
    all_but_one["message.prefix.exclude.list"] = json!("audit");
    with(all_but_one, "").says(
        Disposition::Refused,
        "message.prefix.exclude.list",
        "--message-prefix",
    );
    let mut alone = decoding(json!("outbox"));
    alone["table.include.list"] = Value::Null;
    assert_eq!(with(alone, "").spec()["outbox"], json!({"messagePrefix": "outbox"}));
}

#[test]
fn an_outbox_that_the_heartbeat_writes_to_is_still_an_outbox() {
    let beating = |list: &str, table: &str| {
        let query = format!("INSERT INTO {table} VALUES (1)");
        with(json!({"table.include.list": list, "heartbeat.action.query": query}), "")
    };
    let two = beating("public.orders_outbox,public.billing_outbox", "orders_outbox");
    assert_eq!(
        two.spec()["outbox"]["tables"],
        json!(["public.billing_outbox", "public.orders_outbox"])
    );
    for (other, written) in
        [("debezium_signal", "outbox"), ("outbox_heartbeat", "outbox_heartbeat")]
    {
        let outcome = beating(&format!("public.outbox,public.{other}"), written);
        assert_eq!(outcome.spec()["outbox"]["table"], "public.outbox");
    }
    beating("public.events,public.debezium_signal", "events").says(
        Disposition::Refused,
        "table.include.list",
        "--table",
    );
}

#[test]
fn messages_and_a_heartbeat_table_make_a_pipeline_with_no_table() {
    let patch = json!({
        "transforms": "decode,outbox",
        "transforms.decode.type": DECODER,
        "table.include.list": "public.heartbeat",
    });
    assert_eq!(with(patch, "").spec()["outbox"], json!({"messagePrefixes": ["*"]}));
}

#[test]
fn the_connectors_own_brokers_win_over_the_flag() {
    let key = "producer.override.bootstrap.servers";
    let outcome = with(json!({key: "own:9092"}), "");
    assert_eq!(outcome.spec()["kafka"]["bootstrapServers"]["value"], "own:9092");
    outcome.says(Disposition::Check, key, "than --bootstrap-servers, and wins");
}

#[test]
fn a_variable_is_asked_for_and_its_default_is_not_shown() {
    for password in [
        "${DB_PASSWORD:-hunter2}",
        "${DB_PASSWORD:hunter2}",
        "${env:DB_PASSWORD:-hunter2}",
        "${secrets:db:-hunter2}",
        "${DB_PASSWORD}",
        "${secretsmanager:prod/db:password}",
        "${secretManager:db:password}",
    ] {
        let outcome =
            with(json!({"database.password": password, "database.dbname": "${DB:-hunter2}"}), "");
        let source = &outcome.spec()["postgres"]["password"]["secretKeyRef"];
        assert_eq!(source["name"], "orders-outbox-provided", "{password}");
    }
}

#[test]
fn a_comment_in_properties_has_no_escapes_and_no_continuation() {
    let text = "# from C:\\users\\me\\\r\na.b=one\\\r\n  #two\r\n ! \\u\r\nc.d=3";
    let connector = Contents::parse(text.as_bytes(), true).unwrap().connector(None).unwrap();
    assert_eq!(json!(connector.settings), json!({"a.b": "one#two", "c.d": "3"}));
}

#[test]
fn a_partitioned_outbox_is_given_the_sql_for_its_publication() {
    let key = "publish.via.partition.root";
    let sql = r#"ALTER PUBLICATION "Orders" SET (publish_via_partition_root = true);"#;
    with(json!({key: true, "publication.name": "Orders"}), "").says(Disposition::Check, key, sql);
}
