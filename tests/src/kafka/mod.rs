//! Apache Kafka, as one broker or three.

mod broker;
mod groups;
mod lane;
mod secured;
mod tokens;
mod topics;
pub(crate) mod validating;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures::future::try_join_all;
use nix::sys::signal::Signal;
use tokio::sync::OnceCell;

use self::broker::Broker;
pub use self::lane::Lane;
pub use self::secured::{Door, SecuredKafka, TlsListener};
pub use self::tokens::TokenEndpoint;
pub use self::topics::Record;
pub use self::validating::ValidatingKafka;
use crate::{process::run, tools};

/// A broker with Kafka's defaults, among them that a producer's first use creates a topic.
#[derive(Debug)]
pub struct Kafka {
    broker: Arc<Broker>,
    others: Vec<Broker>,
}

impl Kafka {
    /// The broker that this process's tests share. Name topics with [`unique`](crate::unique),
    /// and cause trouble on a [`lane`](Self::lane).
    pub async fn shared() -> Result<Self> {
        static SHARED: OnceCell<Result<Arc<Broker>>> = OnceCell::const_new();
        let start = || async { Broker::start(&[]).await.map(Arc::new) };
        match SHARED.get_or_init(start).await {
            Ok(broker) => Ok(Self { broker: broker.clone(), others: Vec::new() }),
            Err(error) => Err(anyhow!("the shared broker did not start: {error:#}")),
        }
    }

    /// A broker of the caller's own, to kill or to configure. It costs seconds of processor time.
    pub async fn private(settings: &[(&str, &str)]) -> Result<Self> {
        Ok(Self { broker: Arc::new(Broker::start(settings).await?), others: Vec::new() })
    }

    /// Three private brokers, with three replicas of everything. Reading needs the first to be up.
    pub async fn replicated() -> Result<Self> {
        let [first, others @ ..] = Broker::start_three().await?;
        Ok(Self { broker: Arc::new(first), others: others.into() })
    }

    /// The `host:port` of each direct listener.
    pub fn bootstrap(&self) -> String {
        Vec::from_iter(self.brokers().map(|broker| broker.address().to_string())).join(",")
    }

    /// Another handle on the same first broker, which then cannot be stopped.
    pub fn share(&self) -> Self {
        Self { broker: self.broker.clone(), others: Vec::new() }
    }

    /// All that each broker has logged, through every restart.
    pub fn logs(&self) -> Vec<String> {
        self.brokers().map(Broker::log).collect()
    }

    /// Leases a path to the broker that no other test uses.
    pub async fn lane(&self) -> Result<Lane> {
        self.broker.lanes().lease(Door::Open).await
    }

    /// Leases one of the two paths to a [`replicated`](Self::replicated) Kafka: a lane to each broker.
    pub async fn lanes(&self) -> Result<Vec<Lane>> {
        try_join_all(self.brokers().map(|broker| broker.lanes().lease(Door::Open))).await
    }

    /// Kills a private broker with SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        self.own_broker()?.kill();
        Ok(())
    }

    /// Starts a killed broker with the same data and addresses.
    pub async fn start_again(&mut self) -> Result<()> {
        self.own_broker()?.launch().await
    }

    /// Kills one of the brokers, which are taken in turn, and starts it again.
    pub async fn crash(&mut self, turn: usize) -> Result<()> {
        let broker = match (turn % (self.others.len() + 1)).checked_sub(1) {
            None => self.own_broker()?,
            Some(index) => &mut self.others[index],
        };
        broker.kill();
        broker.launch().await
    }

    /// Shuts down the last broker of a [`replicated`](Self::replicated) Kafka, which leaves two replicas in sync.
    pub async fn shut_down_last(&mut self) -> Result<()> {
        self.others.last_mut().context("there is only one broker")?.shut_down().await
    }

    /// Strikes a lone private broker off its own list, until it is started again. It then answers as one
    /// may that has only just started: with its topics, and no brokers.
    pub async fn unregister(&mut self) -> Result<()> {
        self.own_broker()?;
        let mut tool = tools::kafka().await?;
        tool.args(["org.apache.kafka.tools.ClusterTool", "unregister", "--id", "0"]);
        run(tool.args(["--bootstrap-server", &self.bootstrap()])).await.map(drop)
    }

    /// Lets the clients with this id produce so many bytes a second to each broker, or any number.
    pub async fn set_quota(&self, client_id: &str, bytes_per_second: Option<u32>) -> Result<()> {
        let change = bytes_per_second.map_or("--delete-config=producer_byte_rate".into(), |rate| {
            format!("--add-config=producer_byte_rate={rate}")
        });
        let mut tool = tools::kafka().await?;
        tool.args([
            "org.apache.kafka.tools.ConfigCommand",
            "--alter",
            "--client",
            client_id,
            &change,
        ]);
        run(tool.args(["--bootstrap-server", &self.bootstrap()])).await.map(drop)
    }

    /// Signals one of the private brokers, such as to freeze and thaw it.
    pub fn signal(&mut self, index: usize, signal: Signal) -> Result<()> {
        self.own_broker()?;
        self.brokers().nth(index).context("there is no such broker")?.signal(signal)
    }

    fn brokers(&self) -> impl Iterator<Item = &Broker> {
        [&*self.broker].into_iter().chain(&self.others)
    }

    fn own_broker(&mut self) -> Result<&mut Broker> {
        Arc::get_mut(&mut self.broker).context("other tests use this broker; start a private one")
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        // The shared broker is never dropped, so it would never show its log.
        if Arc::strong_count(&self.broker) > 1 {
            self.broker.show_log();
        }
    }
}
