//! The broker's process and configuration.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::lane::{Lanes, Route};
use super::{Door, topics};
use crate::process::run;
use crate::{DEADLINE, Port, Process, Scratch, cache, tools};

const CLUSTER_ID: &str = "b3V0Ym94LW9wZXJhdG9yIQ";

const DEFAULTS: &str = "\
process.roles=broker,controller
node.id=1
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
        let (port, controller_port) = (Port::reserve()?, Port::reserve()?);
        let properties = properties(port.address(), controller_port.address(), &lanes) + settings;
        scratch.write("broker.properties", properties)?;
        let storage = formatted_storage().await?;
        run(Command::new("cp").arg("-R").arg(storage).arg(scratch.join("data"))).await?;
        let mut broker =
            Self { process: None, port, _controller_port: controller_port, lanes, scratch };
        broker.launch().await?;
        Ok(broker)
    }

    pub(super) async fn launch(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "Kafka is already running");
        let mut command = tools::kafka().await?;
        command.current_dir(self.scratch.path()).args(["kafka.Kafka", "broker.properties"]);
        let process = Process::spawn("Kafka", &mut command, &self.scratch.join("log"))?;
        let address = self.address();
        // On a busy machine a JVM can take over a minute to start.
        process.until_within("it answers", 3 * DEADLINE, || topics::answers(address)).await?;
        self.process = Some(process);
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        self.process = None;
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

fn properties(direct: SocketAddr, controller: SocketAddr, lanes: &Lanes) -> String {
    let mut listeners = format!("PLAINTEXT://{direct},CONTROLLER://{controller}");
    let mut advertised = listeners.clone();
    let mut protocols = String::from("PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT");
    for Route { name, door, inner, outer, .. } in lanes.routes() {
        listeners += &format!(",{name}://{}", inner.address());
        advertised += &format!(",{name}://{}", outer.address());
        protocols += &format!(",{name}:{}", door.protocol());
    }
    format!(
        "{DEFAULTS}\
         controller.quorum.voters=1@{controller}\n\
         listeners={listeners}\n\
         advertised.listeners={advertised}\n\
         listener.security.protocol.map={protocols}\n"
    )
}

/// With a static quorum, formatted storage names no address, so one run of the JVM serves all.
async fn formatted_storage() -> Result<PathBuf> {
    let mut command = tools::kafka().await?;
    command.args([
        "kafka.tools.StorageTool",
        "format",
        "-t",
        CLUSTER_ID,
        "-c",
        "broker.properties",
    ]);
    let recipe = format!("{command:?}");
    let entry = cache::entry("kafka-storage", &recipe, |directory| async move {
        let unused = |port| SocketAddr::from(([127, 0, 0, 1], port));
        fs::write(
            directory.join("broker.properties"),
            properties(unused(1), unused(2), &Lanes::default()),
        )?;
        run(command.current_dir(directory)).await.map(drop)
    });
    Ok(entry.await?.join("data"))
}
