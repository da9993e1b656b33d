//! A one-node Kubernetes around a command, in Linux namespaces that end with that command.
//!
//! ```text
//! run ── unshare ── catatonit ── serve ─┬─ etcd, control plane, containerd, kubelet, kube-proxy
//!  (downloads)      (process 1)         └─ the command, and the servers that it starts
//! ```
//!
//! The node's network has no uplink and no DNS. So all is downloaded first, and nothing in it can
//! reach or be reached by anything outside.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use tokio::signal::unix::{SignalKind, signal};

use super::{control_plane, image, isolation, worker};
use crate::port::NODE_VARIABLE;
use crate::{Scratch, process, tools};

const NAMESPACES: &[&str] = &["--net", "--mount", "--pid", "--uts", "--ipc", "--fork"];

const PACKAGES: &[(&str, &str)] = &[
    ("buildah", "buildah"),
    ("catatonit", "catatonit"),
    ("containerd", "containerd"),
    ("containernetworking-plugins", "/usr/lib/cni/bridge"),
    ("iproute2", "ip"),
    ("iptables", "iptables"),
    ("mmdebstrap", "mmdebstrap"),
    ("runc", "runc"),
];

/// Fails with the reason where Pods cannot run.
pub async fn check() -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "a node needs Linux");
    ensure!(geteuid().is_root(), "a node needs root");
    ensure!(tools::find("apt-get").is_some(), "a node needs Debian or Ubuntu");
    let mut trial = Command::new("unshare");
    trial.args(NAMESPACES).args(["--mount-proc", "true"]);
    process::run(&mut trial).await.map(drop).context("a node needs the right to make namespaces")
}

/// Gets all that a node needs from outside.
pub async fn install() -> Result<()> {
    let images = async {
        tools::debian(PACKAGES).await?;
        tokio::try_join!(image::pause(), image::runtime())
    };
    tokio::try_join!(images, tools::kubernetes(), tools::prometheus()).map(drop)
}

/// The directory of the node that this process runs in.
pub fn directory() -> Result<PathBuf> {
    let directory = env::var_os(NODE_VARIABLE).map(PathBuf::from);
    directory.context("this runs only inside a node; use `make test-cluster` or `outbox-dev node`")
}

/// Runs a command in a new node, with kubectl and helm set up for it, and removes the node.
pub async fn run(command: &[OsString]) -> Result<ExitStatus> {
    check().await?;
    tokio::try_join!(install(), tools::install())?;
    let mut path = Vec::new();
    for name in ["kubectl", "helm"] {
        path.push(tools::program(name).await?.with_file_name(""));
    }
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));

    let scratch = Scratch::new("node")?;
    // What the command leaves there goes with the node, which kills those who would sweep it.
    fs::create_dir(scratch.join("tmp"))?;
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Not a `Process`: the command keeps our terminal.
    let mut node = tokio::process::Command::new("setpriv")
        .args(["--pdeathsig=KILL", "unshare", "--kill-child", "--mount-proc"])
        .args(NAMESPACES)
        .args(["catatonit", "--"])
        .arg(tools::built("outbox-dev")?)
        .arg("serve-node")
        .args(command)
        .env(NODE_VARIABLE, scratch.path())
        .env("PATH", env::join_paths(path)?)
        .env("KUBECACHEDIR", scratch.join("kubectl"))
        .env("TMPDIR", scratch.join("tmp"))
        .env("KUBECONFIG", kubeconfig(scratch.path()))
        .spawn()
        .context("starting setpriv")?;
    tokio::select! {
        _ = node.wait() => {}
        _ = interrupt.recv() => node.start_kill()?,
        _ = terminate.recv() => node.start_kill()?,
    }
    let status = node.wait().await?;
    worker::remove_cgroups(scratch.path()).await?;
    Ok(status)
}

/// The inner half of [`run`]: starts Kubernetes, then the command.
pub async fn serve(command: &[OsString]) -> Result<ExitStatus> {
    let (program, arguments) = command.split_first().context("no command was given")?;
    let directory = directory()?;
    isolation::set_up(&directory).await?;
    let _control_plane = control_plane::start(&directory).await?;
    let _worker = worker::start(&directory).await?;
    let mut command = tokio::process::Command::new(program);
    command.args(arguments);
    command.status().await.with_context(|| format!("starting {program:?}"))
}

pub(super) fn kubeconfig(directory: &Path) -> PathBuf {
    directory.join("kubeconfig")
}
