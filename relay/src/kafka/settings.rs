//! The producer's settings, each spelled out with its reason.

use outbox_crds::{Pipeline, Problem, Secrets};
use outbox_wire::Frame;
use rdkafka::ClientConfig;
use serde_json::json;

use super::security;
use crate::config::PROGRAM;

/// Well under Kafka's usual limit of 1 MB, which applies to a whole batch.
const BATCH_BYTES: usize = 256 << 10;

/// Of these, `kafka.producer` can replace only the compression and the linger.
const DEFAULTS: [(&str, &str); 10] = [
    ("acks", "all"),
    ("enable.idempotence", "true"),
    // A refused batch stops the producer, where otherwise those behind it would be written.
    ("enable.gapless.guarantee", "true"),
    // A record that timed out would leave a hole with no error.
    ("message.timeout.ms", "0"),
    // Every consumer can read it.
    ("compression.type", "none"),
    ("linger.ms", "0"),
    ("topic.metadata.propagation.max.ms", "3000"),
    // A transaction that closely follows another is told to try again. The wait doubles from here.
    ("retry.backoff.ms", "5"),
    ("reconnect.backoff.max.ms", "1000"),
    ("socket.keepalive.enable", "true"),
];

pub(super) fn client(pipeline: &Pipeline, secrets: &Secrets) -> Result<ClientConfig, Problem> {
    let mut settings = ClientConfig::new();
    for (key, value) in DEFAULTS {
        settings.set(key, value);
    }
    settings
        .set(
            "bootstrap.servers",
            secrets.value(&pipeline.spec.kafka.bootstrap_servers)?.expose().trim(),
        )
        .set("client.id", format!("{PROGRAM}.{}", pipeline.slot.as_str()))
        // Only `topics` asks for that, once it knows that a topic is missing.
        .set("allow.auto.create.topics", "false")
        // The topic's limit decides what is too large, and `InFlight` bounds the queue.
        .set("message.max.bytes", (2 * Frame::MAX_BYTES).to_string());
    for (key, value) in json!(pipeline.spec.kafka.producer).as_object().into_iter().flatten() {
        settings.set(key, value.as_str().map_or_else(|| value.to_string(), String::from));
    }
    security::apply(&mut settings, &pipeline.spec.kafka, secrets)?;
    Ok(settings)
}

/// The size of a batch, until a topic refuses one as too large.
pub(super) fn batch_bytes(settings: &ClientConfig) -> usize {
    settings.get("batch.size").and_then(|size| size.parse().ok()).unwrap_or(BATCH_BYTES)
}

#[cfg(test)]
mod tests {
    use outbox_crds::manifest;

    use super::*;

    #[test]
    fn librdkafka_takes_each_setting_of_the_pipeline() {
        let tuning = json!({
            "client.id": "shop", "linger.ms": 500, "batch.size": 999_999, "batch.num.messages": 20_000,
            "compression.type": "zstd", "request.timeout.ms": 300_000, "connections.max.idle.ms": 180_000,
            "metadata.max.age.ms": 10_000, "socket.send.buffer.bytes": 4_194_304,
        });
        let resource = json!({
            "apiVersion": "outbox-operator.io/v1", "kind": "OutboxPipeline", "metadata": {"name": "p"},
            "spec": {"postgres": {"uri": {"value": "x"}}, "outbox": {"table": "t"},
                "kafka": {"bootstrapServers": {"value": "k"}, "producer": tuning}},
        });
        let pipeline = Pipeline::new(&manifest::parse(&resource.to_string()).unwrap()).unwrap();
        let settings = client(&pipeline, &Secrets::default()).unwrap();
        let native = settings.create_native_config().unwrap();
        for (key, value) in tuning.as_object().unwrap() {
            assert_eq!(native.get(key).unwrap(), value.to_string().trim_matches('"'), "{key}");
        }
        assert_eq!(batch_bytes(&settings), 999_999);
    }
}
