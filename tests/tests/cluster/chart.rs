//! What the chart and the plain manifests do to a cluster. None of this needs the operator to run.

use anyhow::{Result, ensure};
use outbox_tests::{Cluster, DEADLINE, Manifest, eventually, tools};
use serde_json::json;

const OPERATOR: &str = Cluster::OPERATOR;

/// Waits until RBAC gives `expected` for a request such as `get secrets --namespace=shop`.
async fn may(cluster: &Cluster, user: &str, request: &str, expected: bool) -> Result<()> {
    let question = format!("auth can-i --as={user} {request}");
    let question: Vec<_> = question.split(' ').collect();
    eventually(&format!("whether {user} may {request} is {expected}"), DEADLINE, || async {
        match cluster.kubectl(&question).await {
            Ok(answer) => ensure!(expected, "{answer}"),
            Err(error) => ensure!(!expected && error.to_string().contains("\nno"), "{error}"),
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn roles_reach_only_as_far_as_asked_and_an_uninstall_keeps_pipelines() -> Result<()> {
    let cluster = Cluster::exclusive().await?;
    let (watched, other) = (cluster.namespace().await?, cluster.namespace().await?);
    let (here, there) = (watched.name(), other.name());

    cluster.install(json!({"replicas": 0})).await?;
    for (request, expected) in [
        ("watch secrets --all-namespaces", true),
        ("create deployments --all-namespaces", true),
        ("update leases/outbox-operator --namespace=outbox-system", true),
        ("update leases/another --namespace=outbox-system", false),
        ("create leases --namespace=kube-system", false),
        ("patch secrets --namespace=outbox-system", false),
        ("delete outboxpipelines --namespace=default", false),
        ("patch outboxtasks --namespace=default", false),
        ("update deployments --namespace=default", false),
        ("create pods --subresource=exec --namespace=default", false),
    ] {
        may(&cluster, OPERATOR, request, expected).await?;
    }

    for (role, request, expected) in [
        ("view", "list outboxpipelines", true),
        ("view", "create outboxtasks", false),
        ("edit", "create outboxtasks", true),
        ("edit", "patch outboxpipelines --subresource=status", false),
        ("admin", "delete outboxpipelines", true),
    ] {
        let binding = outbox_tests::unique("team");
        watched
            .kubectl(&["create", "rolebinding", &binding, "--clusterrole", role, "--user", role])
            .await?;
        may(&cluster, role, &format!("{request} --namespace={here}"), expected).await?;
    }

    cluster.install(json!({"replicas": 0, "watchNamespaces": [here]})).await?;
    may(&cluster, OPERATOR, &format!("watch secrets --namespace={here}"), true).await?;
    may(&cluster, OPERATOR, &format!("get secrets --namespace={there}"), false).await?;

    let applied = watched.apply_object(&Manifest::new("", "kafka:9092").pipeline).await?;
    cluster.uninstall().await?;
    may(&cluster, OPERATOR, &format!("get secrets --namespace={here}"), false).await?;
    assert_eq!(watched.get("outboxpipeline/orders").await?["metadata"], applied["metadata"]);
    Ok(())
}

#[tokio::test]
async fn the_server_accepts_the_plain_manifests_and_the_examples() -> Result<()> {
    let cluster = Cluster::with_definitions().await?;
    let namespace = cluster.namespace().await?;
    let deploy = tools::repository().join("deploy");
    let apply = ["apply", "--server-side", "--force-conflicts", "--dry-run=server"];

    // A dry run makes no namespace, so the objects move to this test's.
    let manifests = cluster.kubectl(&["kustomize", &deploy.to_string_lossy()]).await?;
    let manifests = manifests.replace(Cluster::SYSTEM, namespace.name());
    let arguments = [&apply[..], &["--warnings-as-errors", "--filename=-"]].concat();
    let applied = namespace.kubectl_with_input(&arguments, &manifests).await?;
    assert!(applied.contains("deployment.apps/outbox-operator "), "{applied}");

    let examples = format!("--filename={}", deploy.join("examples").display());
    let applied = namespace.kubectl(&[&apply[..], &[&examples]].concat()).await?;
    assert!(applied.contains("outboxpipeline.outbox-operator.io/orders "), "{applied}");
    Ok(())
}
