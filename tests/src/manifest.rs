//! An `OutboxPipeline` and the Secrets that it refers to.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::process::run_with_input;
use crate::tools;

/// A pipeline as plain JSON, so that a test can also say what the types would not allow.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub pipeline: Value,
    /// Each Secret's name, keys and values.
    pub secrets: BTreeMap<String, BTreeMap<String, String>>,
    /// More variables for a relay that runs without Kubernetes.
    pub environment: BTreeMap<String, String>,
}

impl Manifest {
    /// The smallest pipeline: `orders` in the namespace `shop`, which creates `outbox_events`.
    /// `uri` goes under the key `uri` of the Secret `shop-app`.
    pub fn new(uri: &str, bootstrap_servers: &str) -> Self {
        let pipeline = json!({
            "apiVersion": "outbox-operator.io/v1",
            "kind": "OutboxPipeline",
            "metadata": {"name": "orders", "namespace": "shop"},
            "spec": {
                "postgres": {"uri": {"secretKeyRef": {"name": "shop-app", "key": "uri"}}},
                "outbox": {"table": "outbox_events", "create": true},
                "kafka": {"bootstrapServers": {"value": bootstrap_servers}},
            },
        });
        Self { pipeline, secrets: BTreeMap::new(), environment: BTreeMap::new() }
            .secret("shop-app", "uri", uri)
    }

    /// What the built `kubectl-outbox import` prints for a connector's configuration.
    pub async fn imported_text(connector: &Value, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(tools::built("kubectl-outbox")?);
        run_with_input(command.args(["import", "-"]).args(arguments), &connector.to_string()).await
    }

    /// Like [`imported_text`](Self::imported_text), taken apart. A refusal is an error that holds the report.
    pub async fn import(connector: &Value, arguments: &[&str]) -> Result<Self> {
        let text = Self::imported_text(connector, arguments).await?;
        let mut documents = serde_saphyr::from_multiple::<Value>(&text)?.into_iter();
        let pipeline = documents.next().context("import printed nothing")?;
        let secret = |secret: Value| {
            serde_json::from_value(json!([secret["metadata"]["name"], secret["stringData"]]))
        };
        Ok(Self {
            environment: BTreeMap::new(),
            pipeline,
            secrets: documents.map(secret).collect::<Result<_, _>>()?,
        })
    }

    /// Applies a JSON merge patch to the whole resource: objects merge, and `null` removes.
    #[must_use]
    pub fn patch(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.pipeline, &patch);
        self
    }

    /// Applies a JSON merge patch to `spec`.
    #[must_use]
    pub fn spec(self, patch: Value) -> Self {
        self.patch(json!({"spec": patch}))
    }

    /// Sets one key of a Secret.
    #[must_use]
    pub fn secret(mut self, name: &str, key: &str, value: &str) -> Self {
        self.secrets.entry(name.into()).or_default().insert(key.into(), value.into());
        self
    }

    /// The pipeline without its Secrets.
    pub fn yaml(&self) -> Result<String> {
        Ok(serde_saphyr::to_string(&self.pipeline)?)
    }
}
