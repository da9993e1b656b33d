//! The brokers, the producer's tuning, topics, and what a bad record does.

use outbox_crds::spec::ProducerSpec;
use serde_json::{Value, json};

use super::draft::Draft;

/// Java's names, each with librdkafka's.
const TUNING: [(&str, &str); 8] = [
    ("compression.type", "compression.type"),
    ("client.id", "client.id"),
    ("linger.ms", "linger.ms"),
    ("batch.size", "batch.size"),
    ("request.timeout.ms", "request.timeout.ms"),
    ("connections.max.idle.ms", "connections.max.idle.ms"),
    ("metadata.max.age.ms", "metadata.max.age.ms"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
];

pub fn translate(draft: &mut Draft, bootstrap_servers: Option<&str>) {
    brokers(draft, bootstrap_servers);
    tuning(draft);
    partitioner(draft);
    topics(draft);
    delivery(draft);
}

fn brokers(draft: &mut Draft, flag: Option<&str>) {
    let keys = ["producer.override.bootstrap.servers", "bootstrap.servers"];
    let flag = flag.map(str::trim).filter(|list| !list.is_empty());
    let own = |key: &'static str| Some((key, draft.get(key)?));
    let given = flag.map(|list| ("--bootstrap-servers", list.to_owned()));
    let Some((key, list)) = own(keys[0]).or(given).or_else(|| own(keys[1])) else {
        let why = "the connector names no brokers; give --bootstrap-servers LIST or --worker FILE";
        return draft.report.refuse("bootstrap.servers", why);
    };
    // Java takes PLAINTEXT://host:port too, and ignores the scheme.
    let servers = list.split(',').filter_map(|server| server.trim().rsplit("://").next());
    let source = draft.value(key, &Vec::from_iter(servers).join(","), "bootstrap-servers");
    draft.translate(key, "kafka.bootstrapServers", source);
    if flag.is_some_and(|flag| flag != list) {
        draft.report.check(key, "it names other brokers than --bootstrap-servers, and wins");
    }
    for other in keys {
        draft.needless(other, format!("{key} takes its place"));
    }
}

fn tuning(draft: &mut Draft) {
    for (java, name) in TUNING {
        let key = format!("producer.override.{java}");
        let Some(text) = draft.literal(&key) else { continue };
        let value = match text.parse::<i64>() {
            Ok(number) if name != "client.id" => json!(number),
            _ => json!(text),
        };
        match serde_json::from_value::<ProducerSpec>(json!({name: value})) {
            Ok(producer) if producer.check().is_ok() => {
                draft.spec["kafka"]["producer"][name] = value;
                draft.translated(&key, "kafka.producer");
            }
            _ => draft
                .report
                .check(&key, "kafka.producer does not take this value, so its default applies"),
        }
    }
}

fn partitioner(draft: &mut Draft) {
    let why = "the relay places keys as Java's default partitioner does, so they would move";
    let key = "producer.override.partitioner.class";
    if draft.get(key).is_some_and(|class| {
        class != "org.apache.kafka.clients.producer.internals.DefaultPartitioner"
    }) {
        draft.report.refuse(key, why);
    }
    draft.needless(key, "the relay places keys in the same way");
    let key = "producer.override.partitioner.ignore.keys";
    if draft.is_true(key) {
        draft.report.refuse(key, why);
    }
    draft.needless(key, "the relay places keys in the same way");
}

fn topics(draft: &mut Draft) {
    let groups = "topic.creation.groups";
    if draft.list(groups).iter().any(|group| group != "default") {
        let why = "kafka.createTopics has one rule for all topics; create those of the groups \
                   yourself, and give --unset topic.creation.groups";
        draft.report.refuse(groups, why);
    }
    let prefix = "topic.creation.default.";
    for key in draft.open(prefix) {
        let Some(text) = draft.literal(&key) else { continue };
        let field = match &key[prefix.len()..] {
            "include" | "exclude" => continue,
            "partitions" => "partitions",
            "replication.factor" => "replicationFactor",
            name => {
                draft.spec["kafka"]["createTopics"]["config"][name] = text.into();
                draft.translated(&key, "kafka.createTopics.config");
                continue;
            }
        };
        match text.parse::<i32>() {
            Ok(count @ 1..) => draft.translate(&key, &format!("kafka.createTopics.{field}"), count),
            Ok(-1) => {
                if let unset @ Value::Null = &mut draft.spec["kafka"]["createTopics"] {
                    *unset = json!({});
                }
                draft.translated(&key, "kafka.createTopics, with the brokers' default");
            }
            _ => draft.report.refuse(&key, "it must be a positive number, or -1"),
        }
    }
    for key in draft.open("topic.creation.") {
        draft.needless(&key, "only the settings of the group default make topics");
    }
}

fn delivery(draft: &mut Draft) {
    for (key, halts, skips) in [
        ("errors.tolerance", "none", &["all"][..]),
        ("event.processing.failure.handling.mode", "fail", &["warn", "skip", "ignore"]),
    ] {
        match draft.word(key) {
            Some(word) if skips.contains(&word.as_str()) => {
                draft.put("delivery.onBadEvent", "DeadLetter");
                draft.translated(
                    key,
                    "delivery.onBadEvent: DeadLetter, which parks a bad event and goes on",
                );
            }
            Some(word) if word != halts => {
                draft.report.refuse(key, format!("it must be {halts} or {}", skips.join(" or ")));
            }
            _ => draft.needless(key, "a bad event halts a pipeline by default"),
        }
    }
    for (key, exact) in
        [("exactly.once.support", "required"), ("exactly.once.source.support", "enabled")]
    {
        if draft.word(key).as_deref() == Some(exact) {
            draft.put("delivery.guarantee", "ExactlyOnce");
            let text = "became delivery.guarantee: ExactlyOnce. The takeover itself repeats what \
                        Debezium sent after it last confirmed the slot";
            draft.report.check(key, text);
        }
        draft.needless(key, "delivery.guarantee takes its place");
    }
}
