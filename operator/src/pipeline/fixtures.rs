//! Pipelines for unit tests.

use outbox_crds::{OutboxPipeline, Pipeline};
use serde_json::{Value, json};

/// The smallest pipeline, with a JSON merge patch on its spec.
pub fn resource(patch: Value) -> OutboxPipeline {
    let mut spec = json!({
        "postgres": {"uri": {"secretKeyRef": {"name": "app", "key": "uri"}}},
        "outbox": {"table": "outbox_events", "create": true},
        "kafka": {"bootstrapServers": {"value": "kafka:9092"}},
    });
    json_patch::merge(&mut spec, &patch);
    let metadata = json!({"name": "orders", "namespace": "shop", "uid": "1", "generation": 1});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

pub fn pipeline(patch: Value) -> Pipeline {
    Pipeline::new(&resource(patch)).unwrap()
}
