//! Puts PostgreSQL on another host: a network namespace behind a link with an MTU of 1,500.
//!
//! The benchmark first moves into a namespace of its own, so the machine's network stays as it is.

use std::{
    env, io,
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use outbox_tests::*;

const INSIDE: &str = "OUTBOX_BENCH_INSIDE";
/// How late a delayed packet may be, at most.
const GRAIN: Duration = Duration::from_micros(250);

/// The round trip to the database, in milliseconds. Each has an address of its own.
#[derive(Clone, Copy, PartialEq)]
pub struct Link(u8);

impl Link {
    pub const NEAR: Self = Self(0);
    pub const ZONE: Self = Self(2);
    pub const REGION: Self = Self(20);
    pub const ALL: [Self; 3] = [Self::NEAR, Self::ZONE, Self::REGION];

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, 100 + self.0)
    }
}

/// Starts this program again in a new namespace, unless it is in that. Nothing can be downloaded there.
pub async fn enter() -> Result<()> {
    if env::var_os(INSIDE).is_some() {
        return Ok(());
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the benchmark makes network namespaces, which needs root"
    );
    tools::debian(&[("iproute2", "ip"), ("iptables", "iptables")]).await?;
    tools::install().await?;
    let mut again = Command::new("unshare");
    again.arg("--net").arg(env::current_exe()?).args(env::args_os().skip(1));
    Err(again.env(INSIDE, "1").exec()).context("starting unshare")
}

/// The database's host. It lasts until dropped.
pub struct Network {
    holder: Process,
    _scratch: Scratch,
}

impl Network {
    pub async fn start() -> Result<Self> {
        let scratch = Scratch::new("network")?;
        let mut hold = Command::new("unshare");
        hold.args(["--net", "sh", "-c", "echo inside; exec sleep infinity"]);
        let holder = Process::spawn("the database's namespace", &mut hold, &scratch.join("log"))?;
        let is_inside =
            || async { holder.log().contains("inside").then_some(()).context("not yet") };
        holder.until("it is made", is_inside).await?;

        let there = format!("nsenter --net=/proc/{}/ns/net", holder.id());
        let mut commands = vec![
            format!(
                "ip link add near mtu 1500 type veth peer name far mtu 1500 netns {}",
                holder.id()
            ),
            "ip address add 10.77.0.1/24 dev near".into(),
        ];
        for (prefix, device) in [("", "near"), (&there, "far")] {
            commands.push(format!("{prefix} ip link set lo up"));
            commands.push(format!("{prefix} ip link set {device} up"));
        }
        for link in Link::ALL {
            commands.push(format!("{there} ip address add {}/24 dev far", link.address()));
            if link != Link::NEAR {
                delay(link)?;
                commands.push(format!(
                    "iptables -A OUTPUT -d {} -j NFQUEUE --queue-num {}",
                    link.address(),
                    link.0
                ));
            }
        }
        // Linux's default, whatever this machine has.
        commands.push(format!("{there} ip route change 10.77.0.0/24 dev far congctl cubic"));
        for command in commands {
            let mut words = command.split_whitespace();
            let program = words
                .next()
                .and_then(tools::find)
                .with_context(|| format!("cannot run {command}"))?;
            let output = Command::new(program).args(words).output()?;
            ensure!(
                output.status.success(),
                "{command}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
        Ok(Self { holder, _scratch: scratch })
    }

    pub fn site(&self) -> Site {
        Site {
            namespace: format!("/proc/{}/ns/net", self.holder.id()).into(),
            address: Link::NEAR.address(),
        }
    }
}

/// Holds each packet to the database for the whole round trip, since not every kernel has netem. Those are mostly
/// acknowledgements, so this takes little of the processors that the readers need.
#[cfg(target_os = "linux")]
fn delay(Link(millis): Link) -> io::Result<()> {
    let (mut queue, number) = (nfq::Queue::open()?, millis.into());
    queue.bind(number)?;
    queue.set_copy_range(number, 0)?;
    queue.set_queue_max_len(number, 1 << 16)?;
    queue.set_recv_gso(number, true)?;
    let mut held = std::collections::VecDeque::new();
    let mut turn = move || -> io::Result<()> {
        loop {
            queue.set_nonblocking(!held.is_empty());
            match queue.recv() {
                Ok(packet) => {
                    held.push_back((Instant::now() + Duration::from_millis(millis.into()), packet))
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        while let Some((_, mut packet)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            packet.set_verdict(nfq::Verdict::Accept);
            queue.verdict(packet)?;
        }
        thread::sleep(GRAIN);
        Ok(())
    };
    thread::spawn(move || {
        loop {
            if let Err(error) = turn() {
                eprintln!("the link of {millis} ms: {error}");
            }
        }
    });
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn delay(_: Link) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
