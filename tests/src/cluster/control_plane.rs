//! etcd, the API server, the controller manager and the scheduler.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::clients::kubectl;
use super::{daemon, node};
use crate::port::NODE_ADDRESS;
use crate::{Authority, Process, unique};

pub(super) async fn start(directory: &Path) -> Result<Vec<Process>> {
    write_credentials(directory)?;
    let audit_policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
    });
    fs::write(directory.join("audit-policy.json"), audit_policy.to_string())?;

    // In memory, so that a busy disk cannot stall the API server.
    let etcd = daemon::start(directory, "etcd", &["--data-dir=/run/etcd"]).await?;
    let flags = [
        "--etcd-servers=http://127.0.0.1:2379",
        &format!("--advertise-address={NODE_ADDRESS}"),
        "--tls-cert-file=server.crt",
        "--tls-private-key-file=server.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        // As on OpenShift, where an owner reference takes rights of its own.
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=server.crt",
        "--service-account-signing-key-file=server.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--audit-policy-file=audit-policy.json",
        "--audit-log-path=audit.log",
    ];
    let api_server = daemon::start(directory, "kube-apiserver", &flags).await?;
    api_server.until("it is ready", || kubectl(&["get", "--raw=/readyz"])).await?;

    let common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"];
    let scheduler = daemon::start(directory, "kube-scheduler", &common).await?;
    let own = ["--root-ca-file=ca.crt", "--flex-volume-plugin-dir=/run/volume-plugins"];
    let flags = [&common[..], &own].concat();
    let controllers = daemon::start(directory, "kube-controller-manager", &flags).await?;
    Ok(vec![controllers, scheduler, api_server, etcd])
}

fn write_credentials(directory: &Path) -> Result<()> {
    let authority = Authority::new("kubernetes")?;
    let server = authority.server(&[&NODE_ADDRESS.to_string(), "10.96.0.1"])?;
    let token = unique("admin");
    fs::write(directory.join("ca.crt"), authority.certificate()?)?;
    fs::write(directory.join("server.crt"), server.certificate)?;
    fs::write(directory.join("server.key"), server.key)?;
    fs::write(directory.join("tokens.csv"), format!("{token},admin,1,system:masters\n"))?;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "node", "cluster": {
            "server": format!("https://{NODE_ADDRESS}:6443"),
            "certificate-authority": directory.join("ca.crt"),
        }}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "admin"}}],
        "current-context": "node",
    });
    Ok(fs::write(node::kubeconfig(directory), kubeconfig.to_string())?)
}
