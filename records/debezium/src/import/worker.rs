//! What a connector inherits from the Kafka Connect worker that runs it.

use serde_json::{Value, json};

use super::{
    draft::{Draft, Settings},
    report::Disposition,
};

#[derive(Clone, PartialEq)]
pub struct Worker {
    settings: Settings,
    /// The spec of a Strimzi `KafkaConnect`, or null.
    strimzi: Value,
    /// Where the running worker may differ from `settings`.
    doubts: Vec<String>,
}

impl Worker {
    pub fn new(settings: Settings) -> Self {
        Self { settings, strimzi: Value::Null, doubts: Vec::new() }
    }

    pub fn with_doubts(self, doubts: Vec<String>) -> Self {
        Self { doubts, ..self }
    }

    pub fn strimzi(mut settings: Settings, spec: &Value) -> Self {
        for key in ["key.converter", "value.converter"] {
            let default = "org.apache.kafka.connect.json.JsonConverter";
            settings.entry(key.into()).or_insert(default.into());
        }
        if let Some(servers) = spec["bootstrapServers"].as_str() {
            settings.insert("bootstrap.servers".into(), servers.into());
        }
        Self { strimzi: spec.clone(), ..Self::new(settings) }
    }

    /// Adds what decides the records, and the way to Kafka. The rest is about the worker itself.
    pub fn supply(worker: Option<&Self>, draft: &mut Draft) {
        let Some(Self { settings, strimzi, doubts }) = worker else {
            let text = "not given. If it sets header.converter, producer.*, TLS or a login to \
                        Kafka, import again with --worker FILE";
            return draft.report.check("the worker", text);
        };
        for doubt in doubts {
            draft.report.check("the worker", doubt);
        }
        // A converter's options come from whichever of the two names its class.
        for converter in ["key.converter", "value.converter", "header.converter"] {
            if draft.get(converter).is_some() {
                continue;
            }
            for key in draft.open(&format!("{converter}.")) {
                let why = format!("it had no effect, with {converter} left to the worker");
                // Under another name, since the worker may have a setting of this one.
                draft.report.add(Disposition::Needless, &format!("the connector's {key}"), why);
                draft.settings.remove(&key);
            }
            let inherited = settings.iter().filter(|(key, _)| key.starts_with(converter));
            draft.settings.extend(inherited.map(|(key, value)| (key.clone(), value.clone())));
        }
        let mut inherit = |key: String, value: &String| {
            draft.settings.entry(key).or_insert_with(|| value.clone());
        };
        for (key, value) in settings {
            if let Some(name) = key.strip_prefix("producer.") {
                inherit(format!("producer.override.{name}"), value);
            } else if key == "bootstrap.servers" || key == "exactly.once.source.support" {
                inherit(key.clone(), value);
            }
        }
        if settings
            .get("topic.creation.enable")
            .is_some_and(|v| v.trim().eq_ignore_ascii_case("false"))
        {
            for key in draft.open("topic.creation.") {
                draft.needless(
                    &key,
                    "it had no effect, with topic.creation.enable=false on the worker",
                );
                draft.settings.remove(&key);
            }
        }
        trust(draft, &strimzi["tls"]);
        log_in(draft, &strimzi["authentication"]);
    }
}

fn trust(draft: &mut Draft, tls: &Value) {
    if tls.is_null() {
        return;
    }
    // With a pattern in place of a key, every ca*.crt is trusted.
    let source = |trusted: &Value| match trusted["certificate"].as_str() {
        Some(key) => json!({"secretName": trusted["secretName"], "key": key}),
        None => json!({"secretName": trusted["secretName"]}),
    };
    let trusted = tls["trustedCertificates"].as_array().into_iter().flatten();
    draft.put("kafka.tls.verify", "Full");
    draft.put("kafka.tls.ca", Vec::from_iter(trusted.map(source)));
    draft.report.check(
        "KafkaConnect tls",
        "became kafka.tls; its Secrets must be in the pipeline's namespace",
    );
}

fn log_in(draft: &mut Draft, login: &Value) {
    let subject = "KafkaConnect authentication";
    let (certificate, password) = (&login["certificateAndKey"], &login["passwordSecret"]);
    let (path, value) = match login["type"].as_str() {
        None => return,
        Some("tls") => (
            "kafka.tls.clientCertificate",
            json!({
                "secretName": certificate["secretName"],
                "certKey": certificate["certificate"],
                "keyKey": certificate["key"],
            }),
        ),
        Some(mechanism @ ("plain" | "scram-sha-256" | "scram-sha-512")) => (
            "kafka.sasl",
            json!({
                "mechanism": mechanism.to_uppercase(),
                "username": {"value": login["username"]},
                "password": {"secretKeyRef": {"name": password["secretName"], "key": password["password"]}},
            }),
        ),
        // As Strimzi takes AWS IAM, among others.
        Some("custom") if login["config"].is_object() => {
            for (key, value) in login["config"].as_object().into_iter().flatten() {
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                draft.settings.entry(format!("producer.override.{key}")).or_insert(text);
            }
            return;
        }
        Some(other) => {
            let text = format!("the type {other} is not translated; write kafka.sasl yourself");
            return draft.report.check(subject, text);
        }
    };
    draft.put(path, value);
    draft
        .report
        .check(subject, format!("became {path}; its Secret must be in the pipeline's namespace"));
}
