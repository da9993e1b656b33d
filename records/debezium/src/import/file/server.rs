//! Debezium Server's properties, as the connector that writes the same records on Kafka Connect.

use anyhow::{Result, bail};

use super::Connector;
use crate::import::{
    draft::Settings,
    report::{Disposition, Report},
};

const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";
const SIDES: [&str; 3] = ["key", "value", "header"];

/// Each of the server's formats, with its converter.
const FORMATS: [(&str, &str); 7] = [
    ("json", JSON),
    ("jsonbytearray", JSON),
    ("simplestring", "org.apache.kafka.connect.storage.StringConverter"),
    ("binary", "io.debezium.converters.BinaryDataConverter"),
    ("avro", "io.confluent.connect.avro.AvroConverter"),
    ("protobuf", "io.confluent.connect.protobuf.ProtobufConverter"),
    ("cloudevents", "io.debezium.converters.CloudEventsConverter"),
];

/// Each start of a property's name, with what the connector has in its place.
const PREFIXES: [(&str, &str); 4] = [
    ("debezium.source.", ""),
    ("debezium.transforms", "transforms"),
    ("debezium.predicates", "predicates"),
    ("debezium.sink.kafka.producer.", "producer.override."),
];

pub fn is_configured_by(properties: &Settings) -> bool {
    !properties.contains_key(super::CLASS)
        && properties.keys().any(|key| key.starts_with("debezium.source."))
}

pub fn connector(mut properties: Settings) -> Result<Connector> {
    // Quarkus runs with this profile unless it is told otherwise.
    let of_profile = Vec::from_iter(properties.extract_if(.., |key, _| key.starts_with("%prod.")));
    properties.extend(of_profile.into_iter().map(|(key, it)| (key.replacen("%prod.", "", 1), it)));
    match properties.remove("debezium.sink.type").as_deref().map(str::trim) {
        Some("kafka") => {}
        Some(sink) if sink.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') => {
            bail!(
                "it is Debezium Server's, with the sink {sink}, and a pipeline writes only to Kafka"
            )
        }
        _ => bail!("it is Debezium Server's, and does not say debezium.sink.type=kafka"),
    }

    let (mut settings, mut report) = (Settings::new(), Report::default());
    // From the least specific to the most, so that the later wins.
    for (prefix, replacement) in PREFIXES {
        for (name, value) in properties.extract_if(.., |name, _| name.starts_with(prefix)) {
            let key = name.replacen(prefix, replacement, 1);
            match why_needless(&key, &value) {
                Some(why) => report.add(Disposition::Needless, &name, why),
                // Quarkus would expand a bare ${routedByValue}.
                None if key.ends_with("replacement") => {
                    settings.insert(key, value.replace(r"\$", "$"));
                }
                None => drop(settings.insert(key, value)),
            }
        }
    }
    converters(&mut properties, &mut settings);
    for name in properties.keys() {
        let why = match name.starts_with('%') {
            true => "it belongs to another profile than prod",
            false => "it is about Debezium Server",
        };
        report.add(Disposition::Needless, name, why);
    }
    report.check(
        "the file",
        "it is Debezium Server's, and its settings go by Kafka Connect's names here. If the router \
         sets a timestamp or a partition, compare with a record that the server sent",
    );
    Ok(Connector { is_standalone: true, settings, report, ..Connector::default() })
}

fn why_needless(key: &str, value: &str) -> Option<&'static str> {
    let passes_on = ["StringSerializer", "ByteArraySerializer"].map(|class| {
        value.trim().strip_prefix("org.apache.kafka.common.serialization.") == Some(class)
    });
    match key {
        "producer.override.key.serializer" | "producer.override.value.serializer" => {
            passes_on.contains(&true).then_some("it passes the converter's bytes on")
        }
        "key.converter" | "value.converter" | "header.converter" => {
            Some("it had no effect, since debezium.format.* chooses the converters")
        }
        _ => key.starts_with("topic.creation.").then_some("Debezium Server makes no topics"),
    }
}

/// Headers too are JSON with a schema by default, unlike on Kafka Connect.
fn converters(properties: &mut Settings, settings: &mut Settings) {
    let take = |from: &mut Settings, prefix: &str| {
        let taken = from.extract_if(.., |name, _| name.starts_with(prefix));
        Settings::from_iter(taken.map(|(name, value)| (name[prefix.len()..].to_owned(), value)))
    };
    let own = SIDES.map(|side| {
        let name = format!("debezium.format.{side}");
        (side, properties.remove(&name), take(properties, &format!("{name}.")))
    });
    let (of_source, common) = (take(settings, "converter."), take(properties, "debezium.format."));
    for (side, format, own) in own {
        let key = format!("{side}.converter");
        let layers = [of_source.clone(), take(settings, &format!("{key}.")), common.clone(), own];
        let mut options = Settings::from_iter(layers.into_iter().flatten());
        let format = format.as_deref().map_or("json", str::trim);
        let class = match (format, options.contains_key("apicurio.registry.url")) {
            ("avro", true) => "io.apicurio.registry.utils.converter.AvroConverter",
            ("json" | "jsonbytearray", true) if side != "header" => {
                "io.apicurio.registry.utils.converter.ExtJsonConverter"
            }
            _ => FORMATS.iter().find(|(name, _)| *name == format).map_or(format, |(_, it)| it),
        };
        settings.insert(key.clone(), options.remove("class").unwrap_or_else(|| class.into()));
        settings.extend(options.into_iter().map(|(name, it)| (format!("{key}.{name}"), it)));
    }
}
