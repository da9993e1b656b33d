use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::SecretSource;

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RelaySpec {
    /// How many relays run. One streams, and the rest follow, ready to take over.
    #[schemars(range(min = 1, max = 9))]
    pub replicas: i32,
    /// As in a container. Unset: requests 20m of CPU and 64Mi of memory, with a limit of 256Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Verbatim>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerations: Option<Vec<Verbatim>>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Verbatim>,
    /// As in a Pod. Unset: the replicas prefer different nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology_spread_constraints: Option<Vec<Verbatim>>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub priority_class_name: Option<String>,
    /// As in a Pod. Every identity of the pipeline is this account's. The Pods get no token for the API server.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub service_account_name: Option<String>,
    /// More labels for the Pods. They cannot replace the operator's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_labels: Option<BTreeMap<String, String>>,
    /// More annotations for the Pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_annotations: Option<BTreeMap<String, String>>,
    /// Gives each event with a sampled traceparent a span from its commit to Kafka's acknowledgement.
    /// This sets the Pods' OTEL_ variables. Without Kubernetes, set those yourself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracing: Option<TracingSpec>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracingSpec {
    /// The http or https URL of a collector of OTLP over HTTP, such as http://collector.monitoring:4318.
    /// Spans go to /v1/traces below it. It may hold no user or password.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^/?#@$\s]+(/[^?#$\s]*)?$"))]
    pub endpoint: String,
    /// Headers for the collector, as name=value with commas between. A Pod reads them when it starts,
    /// and goes without if they are missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<SecretSource>,
}

impl Default for RelaySpec {
    fn default() -> Self {
        Self {
            replicas: 2,
            resources: None,
            node_selector: None,
            tolerations: None,
            affinity: None,
            topology_spread_constraints: None,
            priority_class_name: None,
            service_account_name: None,
            pod_labels: None,
            pod_annotations: None,
            tracing: None,
        }
    }
}

// The API server checks it as part of the Deployment, by the rules of its own version.
/// A part of a Pod's spec, passed on as written.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true), transform = unpruned)]
pub struct Verbatim(Map<String, Value>);

/// Beside `additionalProperties: true`, the API server empties every nested object.
fn unpruned(schema: &mut schemars::Schema) {
    schema.remove("additionalProperties");
}
