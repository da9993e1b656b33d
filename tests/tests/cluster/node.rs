//! The node and the image, on which every other scenario here relies.

use anyhow::Result;
use outbox_tests::{Cluster, NEWEST_POSTGRES, Postgres};
use serde_json::json;

#[tokio::test]
async fn a_restricted_pod_runs_both_programs_and_reaches_a_server_of_the_test() -> Result<()> {
    let cluster = Cluster::with_definitions().await?;
    let namespace = cluster.namespace().await?;
    let postgres = Postgres::start(NEWEST_POSTGRES, &[]).await?;
    let script = format!(
        "outbox-operator --help && outbox-relay --help && : </dev/tcp/{}/{} && id -u",
        postgres.address().ip(),
        postgres.address().port()
    );
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "probe"},
        "spec": {"restartPolicy": "Never", "containers": [{
            "name": "probe",
            "image": cluster.image().await?,
            "imagePullPolicy": "Never",
            "command": ["bash", "-c", script],
        }]},
    });
    let refusal = namespace.apply_object(&pod).await.unwrap_err().to_string();
    assert!(refusal.contains("violates PodSecurity"), "{refusal}");

    pod["spec"]["containers"][0]["securityContext"] = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    namespace.apply_object(&pod).await?;
    namespace
        .until("pod/probe", "it succeeds", |pod| pod["status"]["phase"] == "Succeeded")
        .await?;
    assert_eq!(namespace.kubectl(&["logs", "probe"]).await?.lines().last(), Some("65532"));
    Ok(())
}
