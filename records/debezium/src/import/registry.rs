//! Converters that encode with a schema registry. `record.debezium` has none, so the report says what replaces them.

use serde_json::{Value, json};

use super::{
    draft::{Draft, Settings},
    placeholders,
};
use crate::mapping::{Mapping, Place};

/// How the name of each class ends, with its format.
const FORMATS: [(&str, &str); 4] = [
    ("AvroConverter", "Avro"),
    ("ProtobufConverter", "Protobuf"),
    ("JsonSchemaConverter", "JSON Schema"),
    ("ExtJsonConverter", "JSON Schema"),
];

/// A converter that encodes the key or the value of every record.
pub struct Encoding {
    /// `key.converter` or `value.converter`.
    setting: &'static str,
    format: &'static str,
    is_apicurio: bool,
    options: Settings,
}

/// Takes such converters out of `given`, so that the rest of the mapping can be judged.
pub fn set_aside(draft: &mut Draft, given: &mut Settings) -> Vec<Encoding> {
    let mut encodings = Vec::new();
    for setting in ["key.converter", "value.converter"] {
        let delegate = format!("{setting}.delegate.converter.type");
        let has_delegate = given.get(setting).is_some_and(|class| {
            class.starts_with("io.debezium.converters.B") || class == "BinaryDataConverter"
        });
        let key = if has_delegate { &delegate } else { setting };
        let Some(class) = given.get(key).cloned() else { continue };
        let Some((_, format)) = FORMATS.into_iter().find(|(end, _)| class.ends_with(end)) else {
            continue;
        };
        let prefix = format!("{key}.");
        let mut options = Settings::new();
        for (option, value) in given.extract_if(.., |option, _| option.starts_with(&prefix)) {
            draft.needless(&option, format!("it goes with {key}"));
            options.insert(option[prefix.len()..].into(), value);
        }
        if has_delegate && can_be_bytes(given, setting) {
            given.remove(key);
            let text = "left out. With a bytea column it encoded only heartbeats and the like, and \
                        the column's bytes pass through as before. A pipeline takes no other type of column here";
            draft.report.check(key, text);
            continue;
        }
        given.insert(setting.into(), "JsonConverter".into());
        let is_apicurio = class.contains("apicurio");
        encodings.push(Encoding { setting, format, is_apicurio, options });
    }
    encodings
}

/// If not, the delegate encodes every event.
fn can_be_bytes(given: &Settings, setting: &str) -> bool {
    let is_envelope = |(key, value): (&String, &String)| {
        key.ends_with(".additional.placement") && value.to_lowercase().contains(":envelope")
    };
    given.get("binary.handling.mode").is_none_or(|mode| mode.eq_ignore_ascii_case("bytes"))
        && !(setting == "value.converter" && given.iter().any(is_envelope))
}

impl Encoding {
    pub fn refuse(&self, draft: &mut Draft, mapping: Option<&Mapping>) {
        let Self { setting, format, .. } = *self;
        if setting == "key.converter" {
            let text = format!(
                "it encodes keys with {format}, and a pipeline encodes only values. Keys would be plain \
                 text, and so move to other partitions. To accept that, give --set {setting}=StringConverter"
            );
            return draft.report.refuse(setting, text);
        }
        let replacement = json!({
            "record": record(draft, mapping),
            "kafka": {"schemaRegistry": self.registry()},
        });
        let mut lines = vec![
            format!(
                "it encodes with {format}, for which a pipeline has record.schema; see \
                 `kubectl outbox docs schemas`. Import again with --set {setting}=JsonConverter. Then, before you apply, remove \
                 record.debezium and add to spec: {replacement}"
            ),
            "the bytes will differ. The relay encodes the payload's JSON with a schema that is already \
             registered, and registers none. A member that the schema lacks makes a bad event"
                .into(),
        ];
        let expands = draft.settings.iter().any(|(key, value)| {
            key.ends_with(".table.expand.json.payload") && value.trim().eq_ignore_ascii_case("true")
        });
        lines.push(match expands {
            true => "Debezium guessed a schema from each payload, so the latest version may fit only \
                     some events. Register one that fits all; every record then has its id and its types",
            false => "Debezium wrote the payload as one string, and the subject's schema is a string. \
                      Register a schema of the payload's fields, under another subject if the registry \
                      checks compatibility; consumers then get fields in place of JSON text",
        }.into());
        if self.is_apicurio {
            let text = "records get Confluent's framing, a zero byte and a 4-byte id, where Apicurio's \
                        converter may have put the id in a header or in 8 bytes. The url must be that \
                        of Apicurio's Confluent API, below /apis/ccompat";
            lines.push(text.into());
        }
        if self.options.keys().any(|option| option.ends_with("subject.name.strategy")) {
            lines
                .push("it has a strategy for subjects; write that as record.schema.subject".into());
        }
        if mapping.is_some_and(|mapping| mapping.router.has_envelope()) {
            lines.push("the value is the payload alone, with no envelope around it".into());
        }
        lines.into_iter().for_each(|line| draft.report.refuse(setting, line));
    }

    fn registry(&self) -> Value {
        let has = |part: &str| self.options.keys().any(|option| option.contains(part));
        let urls = self.options.get("schema.registry.url");
        // Any other may hold a login.
        let plain = urls.filter(|it| !it.contains(['@', '?']) && !placeholders::is_in("url", it));
        let url = plain.and_then(|urls| urls.split(',').next()).unwrap_or("URL");
        let mut registry = json!({"url": {"value": url.trim()}});
        if has("user.info") || has("auth.username") || urls.is_some_and(|it| it.contains('@')) {
            registry["username"] = json!({"value": "USER"});
            registry["password"] = json!({"secretKeyRef": {"name": "SECRET", "key": "password"}});
        }
        if has("ssl.truststore") {
            registry["tls"] = json!({"ca": [{"secretName": "SECRET", "key": "ca.crt"}]});
        }
        registry
    }
}

/// The router's settings as fields of `record`, with capitals for what is not known.
fn record(draft: &Draft, mapping: Option<&Mapping>) -> Value {
    let schema = |topic: &str| json!({"subject": format!("{topic}-value"), "version": "latest"});
    let Some(Mapping { router, .. }) = mapping else {
        return json!({"topic": "TOPIC", "schema": schema("TOPIC")});
    };
    let template = |column: &str| format!("$({column})");
    let takes_whole_route = router.rewrites.len() == 1
        && draft
            .get(&router.key("route.topic.regex"))
            .is_none_or(|it| it == "(?<routedByValue>.*)");
    let topic = match takes_whole_route {
        true => draft
            .get(&router.key("route.topic.replacement"))
            .unwrap_or_else(|| "outbox.event.${routedByValue}".into())
            .replace("$(routedByValue)", "${routedByValue}")
            .replace("$1", "${routedByValue}")
            .replace("${routedByValue}", &template(&router.route)),
        false => "TOPIC".into(),
    };
    let mut record = json!({
        "schema": schema(&topic),
        "topic": topic,
        "id": template(&router.id),
        "key": template(&router.key),
        "valueColumn": router.payload,
        "headers": {},
        "headersColumn": "",
    });
    if let Some(column) = &router.timestamp {
        record["timestampColumn"] = column.as_str().into();
    }
    for placed in &router.placements {
        match placed.place {
            Place::Header => record["headers"][&placed.alias] = template(&placed.column).into(),
            Place::Partition => record["kafkaPartitionColumn"] = placed.column.as_str().into(),
            Place::Envelope => {}
        }
    }
    record
}
