//! What a user's values and overlays change.

use std::fs;

use anyhow::{Context, Result};
use outbox_tests::{Scratch, tools};
use serde_json::{Value, json};

use crate::{of_kind, output, render};

fn pod(manifests: &str) -> Result<Value> {
    let mut deployment = of_kind(manifests, "Deployment")?.pop().context("no Deployment")?;
    Ok(deployment["spec"]["template"].take())
}

fn assert_image_of_operator_and_relays(pod: &Value, image: &str) {
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["image"], image);
    assert_eq!(container["env"][0], json!({"name": "RELAY_IMAGE", "value": image}));
}

#[tokio::test]
async fn the_default_image_has_the_version_of_the_programs() -> Result<()> {
    let image = concat!("outbox-operator:", env!("CARGO_PKG_VERSION"));
    assert_image_of_operator_and_relays(&pod(&render(json!({})).await?)?, image);
    Ok(())
}

#[tokio::test]
async fn values_reach_the_pod_and_the_operators_arguments() -> Result<()> {
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"repository": "mine/outbox", "tag": "1", "digest": digest, "pullPolicy": "Always"},
        "imagePullSecrets": [{"name": "registry"}],
        "watchNamespaces": ["shop", "2024"],
        "env": [{"name": "RUST_LOG", "value": "debug"}],
        "podLabels": {"team": "data", "app.kubernetes.io/name": "breaks-the-selector"},
        "priorityClassName": "high",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
    });
    let manifests = render(values.clone()).await?;
    let pod = pod(&manifests)?;
    assert_image_of_operator_and_relays(&pod, &format!("mine/outbox@{digest}"));
    for field in ["imagePullSecrets", "priorityClassName", "nodeSelector", "tolerations"] {
        assert_eq!(pod["spec"][field], values[field]);
    }
    assert_eq!(pod["metadata"]["labels"]["team"], "data");
    assert_eq!(pod["metadata"]["labels"]["app.kubernetes.io/name"], "outbox-operator");
    let container = &pod["spec"]["containers"][0];
    assert!(container["env"].as_array().unwrap().contains(&values["env"][0]));
    for argument in [
        "--relay-image-pull-policy=Always",
        "--relay-image-pull-secret=registry",
        "--namespace=shop",
        "--namespace=2024",
    ] {
        assert!(container["args"].as_array().unwrap().contains(&json!(argument)), "{argument}");
    }
    assert!(of_kind(&manifests, "ClusterRoleBinding")?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_release_can_do_without_anything_cluster_wide() -> Result<()> {
    let values = json!({
        "watchNamespaces": ["shop"], "crds": {"enabled": false}, "rbac": {"aggregate": false},
    });
    let objects: Vec<Value> = serde_saphyr::from_multiple(&render(values).await?)?;
    assert!(!objects.is_empty());
    for object in objects {
        assert!(object["metadata"]["namespace"].is_string(), "{object}");
    }
    Ok(())
}

#[tokio::test]
async fn a_mistaken_value_is_refused_by_name() {
    for (values, name) in [
        (json!({"watchNamespace": ["shop"]}), "watchNamespace"),
        (json!({"watchNamespaces": [""]}), "/watchNamespaces/0"),
        (json!({"image": {"digest": "0123"}}), "/image/digest"),
        (json!({"imagePullSecrets": ["registry"]}), "/imagePullSecrets/0"),
    ] {
        let complaint = render(values).await.unwrap_err().to_string();
        assert!(complaint.contains("schema") && complaint.contains(name), "{complaint}");
    }
}

#[tokio::test]
async fn an_overlay_changes_the_image_of_operator_and_relays_alike() -> Result<()> {
    let scratch = Scratch::new("overlay")?;
    for name in ["kustomization.yaml", "outbox-operator.yaml", "relay-image.yaml"] {
        let contents = fs::read(tools::repository().join("deploy").join(name))?;
        scratch.write(format!("base/{name}"), contents)?;
    }
    let image = json!({"name": "outbox-operator", "newName": "mine/outbox", "newTag": "2"});
    let overlay = json!({"resources": ["base"], "images": [image]});
    scratch.write("kustomization.yaml", overlay.to_string())?;
    let manifests = output("kubectl", &["kustomize", &scratch.path().to_string_lossy()]).await?;
    assert_image_of_operator_and_relays(&pod(&manifests)?, "mine/outbox:2");
    Ok(())
}
