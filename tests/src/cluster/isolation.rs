//! The node's own network and mounts, which keep Kubernetes from changing the machine.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::getppid;

use crate::port::NODE_ADDRESS;
use crate::process::run;
use crate::tools;

pub(super) const BRIDGE: &str = "cni0";
pub(super) const HOST_NAME: &str = "node";

/// Where the kubelet, containerd and the network plugins write, whatever they are told.
const PRIVATE_DIRECTORIES: &[&str] = &["/run", "/var/log", "/var/lib/cni", "/var/lib/kubelet"];

/// The kubelet would set these for the whole machine. It is shown copies that have its values.
const KERNEL_SETTINGS: &[(&str, &str)] = &[
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

pub(super) async fn set_up(directory: &Path) -> Result<()> {
    ensure!(getppid().as_raw() == 1, "not in namespaces of its own; use `outbox-dev node`");
    mount(directory).await?;
    connect().await
}

async fn mount(directory: &Path) -> Result<()> {
    run(Command::new("mount").args(["--make-rshared", "/"])).await?;
    for path in PRIVATE_DIRECTORIES {
        fs::create_dir_all(path)?;
        run(Command::new("mount").args(["-t", "tmpfs", "tmpfs", path])).await?;
    }
    for (name, value) in KERNEL_SETTINGS {
        let setting = Path::new("/proc/sys").join(name);
        if setting.exists() {
            let copy = directory.join(name.replace('/', "."));
            fs::write(&copy, value)?;
            run(Command::new("mount").arg("--bind").arg(copy).arg(setting)).await?;
        }
    }
    Ok(())
}

async fn connect() -> Result<()> {
    fs::write("/proc/sys/kernel/hostname", HOST_NAME)?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    let ip = tools::find("ip").context("ip is not installed")?;
    for arguments in [
        "link set lo up".to_owned(),
        // Left to itself, a bridge takes a Pod's hardware address, and loses it with that Pod.
        format!("link add {BRIDGE} address 02:00:00:00:00:01 type bridge"),
        format!("address add {NODE_ADDRESS}/24 dev {BRIDGE}"),
        format!("link set {BRIDGE} up"),
        format!("route add default dev {BRIDGE}"),
    ] {
        run(Command::new(&ip).args(arguments.split(' '))).await?;
    }
    Ok(())
}
