//! containerd, the kubelet and kube-proxy: what runs Pods.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::clients::kubectl;
use super::isolation::{BRIDGE, HOST_NAME};
use super::{daemon, image};
use crate::port::NODE_ADDRESS;
use crate::process::run;
use crate::{DEADLINE, Process, eventually};

pub(super) async fn start(directory: &Path) -> Result<Vec<Process>> {
    fs::create_dir(directory.join("cni"))?;
    fs::write(directory.join("cni/pods.conflist"), network().to_string())?;
    fs::write(directory.join("containerd.toml"), containerd(directory))?;
    fs::write(directory.join("kubelet.json"), kubelet().to_string())?;

    let containerd = daemon::start(directory, "containerd", &["--config=containerd.toml"]).await?;
    let version = || async { run(Command::new("ctr").arg("version")).await };
    containerd.until("it answers", version).await?;
    image::load(&image::pause().await?).await?;

    let flags =
        ["--config=kubelet.json", "--kubeconfig=kubeconfig", &format!("--node-ip={NODE_ADDRESS}")];
    let kubelet = daemon::start(directory, "kubelet", &flags).await?;
    // The zeros leave the machine's own settings alone.
    let flags = [
        "--kubeconfig=kubeconfig",
        "--oom-score-adj=0",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    ];
    let proxy = daemon::start(directory, "kube-proxy", &flags).await?;
    let ready = ["wait", "node", HOST_NAME, "--for=condition=Ready", "--timeout=10s"];
    kubelet.until("the node is ready", || kubectl(&ready)).await?;
    Ok(vec![proxy, kubelet, containerd])
}

fn network() -> Value {
    json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": BRIDGE,
            "isGateway": true,
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": "10.244.0.0/24", "gateway": NODE_ADDRESS}]],
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }],
    })
}

fn containerd(directory: &Path) -> String {
    format!(
        r#"version = 2
root = {root:?}
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {cni:?} }}
"#,
        root = directory.join("containerd"),
        pause = image::PAUSE,
        cni = directory.join("cni"),
    )
}

fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": "/run/volume-plugins",
        "resolvConf": "",
        // How soon a changed Secret reaches its volume.
        "syncFrequency": "3s",
        // The machine is not the kubelet's to manage or to judge.
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        // Only the node's own network reaches it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    })
}

/// Processes, mounts and interfaces end with the namespaces, but the containers' cgroups do not.
/// Another node may be running, so only those that this one's containerd knows are removed.
pub(super) async fn remove_cgroups(directory: &Path) -> Result<()> {
    let containers = children(&directory.join("containerd/io.containerd.runtime.v2.task/k8s.io"));
    // Version 2 has one hierarchy, and version 1 has one for each controller.
    let root = PathBuf::from("/sys/fs/cgroup");
    for hierarchy in children(&root).into_iter().chain([root]) {
        let parent = hierarchy.join("k8s.io");
        for id in containers.iter().filter_map(|container| container.file_name()) {
            let cgroup = parent.join(id);
            let remove = || async {
                match fs::remove_dir(&cgroup) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => Err(error.into()),
                    _ => Ok(()),
                }
            };
            let removed = eventually("its processes are gone", DEADLINE, remove).await;
            removed.with_context(|| format!("removing {}", cgroup.display()))?;
        }
        let _ = fs::remove_dir(parent);
    }
    Ok(())
}

fn children(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
