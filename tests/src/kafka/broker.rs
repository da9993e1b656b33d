//! The broker's process and configuration.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::lane::{Lanes, Route};
use super::{Door, topics};
use crate::process::run;
use crate::{DEADLINE, Port, Process, Scratch, cache, tools};

const CLUSTER_ID: &str = "b3V0Ym94LW9wZXJhdG9yIQ";

const DEFAULTS: &str = "\
process.roles=broker,controller
controller.listener.names=CONTROLLER
log.dirs=data
log.retention.ms=-1
log.cleaner.dedupe.buffer.size=4194304
num.network.threads=1
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
";

/// With less patience, starved controllers keep deposing one another, and no broker starts.
const REPLICATED: &str = "\
default.replication.factor=3
min.insync.replicas=2
offsets.topic.replication.factor=3
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
controller.quorum.fetch.timeout.ms=6000
controller.quorum.request.timeout.ms=6000
initial.broker.registration.timeout.ms=600000
leader.imbalance.check.interval.seconds=10
";

#[derive(Debug)]
pub(super) struct Broker {
    process: Option<Process>,
    port: Port,
    _controller_port: Port,
    lanes: Lanes,
    scratch: Scratch,
}

impl Broker {
    pub(super) async fn start(settings: &[(&str, &str)]) -> Result<Self> {
        let settings: String =
            settings.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        Self::start_with(Lanes::reserve(&[Door::Open; 12])?, Scratch::new("kafka")?, &settings)
            .await
    }

    /// `settings` are lines of properties, and may name files in `scratch`.
    pub(super) async fn start_with(lanes: Lanes, scratch: Scratch, settings: &str) -> Result<Self> {
        let controller = Port::reserve()?;
        let voters = [controller.address()];
        Self::start_node((0, &voters, controller), lanes, scratch, settings).await
    }

    /// Three brokers, any one of which may be down.
    pub(super) async fn start_three() -> Result<[Self; 3]> {
        let [a, b, c] = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
        let voters = [a.address(), b.address(), c.address()];
        let start = async |index, controller| {
            let (lanes, scratch) = (Lanes::reserve(&[Door::Open; 2])?, Scratch::new("kafka")?);
            Self::start_node((index, &voters, controller), lanes, scratch, REPLICATED).await
        };
        Ok(tokio::try_join!(start(0, a), start(1, b), start(2, c))?.into())
    }

    async fn start_node(
        (index, voters, controller_port): (usize, &[SocketAddr], Port),
        lanes: Lanes,
        scratch: Scratch,
        settings: &str,
    ) -> Result<Self> {
        let port = Port::reserve()?;
        let properties = properties(port.address(), index, voters, &lanes) + settings;
        scratch.write("broker.properties", properties)?;
        let storage = formatted_storage(index).await?;
        run(Command::new("cp").arg("-R").arg(storage).arg(scratch.join("data"))).await?;
        let mut broker =
            Self { process: None, port, _controller_port: controller_port, lanes, scratch };
        broker.launch().await?;
        Ok(broker)
    }

    pub(super) async fn launch(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "Kafka is already running");
        let mut command = tools::kafka().await?;
        // SASL looks up this machine's name at each login, and the node has no DNS to wait for.
        command.env("RES_OPTIONS", "attempts:0");
        command.current_dir(self.scratch.path()).args(["kafka.Kafka", "broker.properties"]);
        let process = Process::spawn("Kafka", &mut command, &self.scratch.join("log"))?;
        let address = self.address();
        // On a busy machine a JVM can take minutes to start.
        process.until_within("it answers", 10 * DEADLINE, || topics::answers(address)).await?;
        self.process = Some(process);
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        self.process = None;
    }

    /// Has it hand its partitions over and exit.
    pub(super) async fn shut_down(&mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        let process = self.process.take().context("Kafka is stopped")?;
        process.exited(2 * DEADLINE).await.map(drop)
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        self.process.as_ref().context("Kafka is stopped")?.signal(signal)
    }

    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.scratch.join("log")).unwrap_or_default()
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub(super) fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub(super) fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    pub(super) fn show_log(&self) {
        self.process.iter().for_each(Process::show_log);
    }
}

fn properties(direct: SocketAddr, index: usize, voters: &[SocketAddr], lanes: &Lanes) -> String {
    let controller = voters[index];
    let voter = |(index, address)| format!("{index}@{address}");
    let voters = Vec::from_iter(voters.iter().enumerate().map(voter)).join(",");
    let mut listeners = format!("PLAINTEXT://{direct},CONTROLLER://{controller}");
    let mut advertised = listeners.clone();
    let mut protocols = String::from("PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT");
    for Route { name, door, inner, outer, .. } in lanes.routes() {
        listeners += &format!(",{name}://{}", inner.address());
        advertised += &format!(",{name}://{}", outer.as_ref().unwrap_or(inner).address());
        protocols += &format!(",{name}:{}", door.protocol());
    }
    format!(
        "{DEFAULTS}\
         node.id={index}\n\
         controller.quorum.voters={voters}\n\
         listeners={listeners}\n\
         advertised.listeners={advertised}\n\
         listener.security.protocol.map={protocols}\n"
    )
}

/// With a static quorum, formatted storage names no address, so one run of the JVM serves all.
async fn formatted_storage(index: usize) -> Result<PathBuf> {
    let mut command = tools::kafka().await?;
    command.args([
        "kafka.tools.StorageTool",
        "format",
        "-t",
        CLUSTER_ID,
        "-c",
        "broker.properties",
    ]);
    let recipe = format!("{command:?} {index}");
    let entry = cache::entry("kafka-storage", &recipe, |directory| async move {
        let unused = |port| SocketAddr::from(([127, 0, 0, 1], port));
        fs::write(
            directory.join("broker.properties"),
            properties(unused(1), index, &[2, 3, 4].map(unused), &Lanes::default()),
        )?;
        run(command.current_dir(directory)).await.map(drop)
    });
    Ok(entry.await?.join("data"))
}
