//! Argo CD's health check, run by Lua 5.1, the version that Argo CD implements.

use std::fs;

use anyhow::Result;
use outbox_crds::{Problem, Reason, status::Activity};
use outbox_tests::{Scratch, tools};
use serde_json::{Value, json};

use crate::output;

const COMPONENT: &str = "deploy/gitops/argocd";

fn literal(value: &Value) -> String {
    let members: Vec<String> = match value {
        Value::Null => return "nil".into(),
        Value::Array(items) => items.iter().map(literal).collect(),
        Value::Object(map) => map.iter().map(|(k, v)| format!("{k} = {}", literal(v))).collect(),
        scalar => return scalar.to_string(),
    };
    format!("{{{}}}", members.join(", "))
}

/// The health of a resource of generation 2, with none of Lua's libraries open.
async fn health(status: Value) -> Result<String> {
    let object = literal(&json!({"metadata": {"generation": 2}, "status": status}));
    let file = tools::repository().join(COMPONENT).join("health.lua");
    let program = format!(
        "local health = setfenv(assert(loadfile({file:?})), {{obj = {object}, ipairs = ipairs}})()
         io.write(health.status, ' ', health.message)"
    );
    output("lua", &["-e", &program]).await
}

#[tokio::test]
async fn the_health_check_follows_the_conditions() -> Result<()> {
    let status = |generation: i64, reason: Reason| {
        let activity = Activity { flowing: reason.is_good(), detail: Problem::new(reason, "why") };
        json!({"observedGeneration": generation, "conditions": activity.conditions(None)})
    };
    for (status, expected) in [
        (json!(null), "Progressing Waiting"),
        (json!({"observedGeneration": -1}), "Progressing Waiting"),
        (status(1, Reason::Streaming), "Progressing Waiting"),
        (status(2, Reason::Streaming), "Healthy Streaming: why"),
        (status(2, Reason::TableMissing), "Progressing TableMissing: why"),
        (status(2, Reason::GapHalted), "Degraded GapHalted: why"),
        (status(2, Reason::Suspended), "Suspended Suspended: why"),
        (status(2, Reason::Detached), "Suspended Detached: why"),
        (status(2, Reason::TaskSucceeded), "Healthy"),
        (status(2, Reason::TaskFailed), "Degraded"),
    ] {
        let health = health(status.clone()).await?;
        assert!(health.starts_with(expected), "{health:?} for {status}");
    }
    Ok(())
}

#[tokio::test]
async fn the_component_adds_the_check_to_argo_cds_settings() -> Result<()> {
    let (scratch, component) = (Scratch::new("argocd")?, tools::repository().join(COMPONENT));
    std::os::unix::fs::symlink(&component, scratch.join("component"))?;
    let settings =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}});
    scratch.write("settings.json", settings.to_string())?;
    let overlay = json!({"resources": ["settings.json"], "components": ["component"]});
    scratch.write("kustomization.yaml", overlay.to_string())?;
    let built = output("kubectl", &["kustomize", &scratch.path().to_string_lossy()]).await?;
    let built: Value = serde_saphyr::from_str(&built)?;
    assert_eq!(built["metadata"]["name"], "argocd-cm");
    for kind in ["OutboxPipeline", "OutboxTask"] {
        let key = format!("resource.customizations.health.outbox-operator.io_{kind}");
        assert_eq!(built["data"][key], fs::read_to_string(component.join("health.lua"))?);
    }
    Ok(())
}
