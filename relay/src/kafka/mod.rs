//! The way out to Kafka: a producer, and the dispatcher that it reports to.

mod producer;
mod security;
mod settings;

use std::time::{Duration, Instant};

use outbox_crds::{Pipeline, Problem, Reason, Secrets};
use producer::Producer;
use rdkafka::ClientConfig;
use tokio::{task::JoinHandle, time::sleep_until};

use crate::core::Dispatcher;

/// With nothing to send, Kafka is asked this often whether it is there, so that `Ready` stays true to fact.
const PROBE: Duration = Duration::from_secs(10);

type Lookup = JoinHandle<Result<Option<(String, usize)>, Problem>>;

pub struct Outlet {
    settings: ClientConfig,
    batch_bytes: usize,
    producer: Producer,
    pub dispatcher: Dispatcher,
    lookup: Option<Lookup>,
    /// When Kafka last answered, unless something has failed since.
    heard_at: Option<Instant>,
}

impl Outlet {
    /// Starts to connect, and does not wait for that.
    pub fn new(pipeline: &Pipeline, secrets: &Secrets) -> Result<Self, Problem> {
        let settings = settings::client(pipeline, secrets)?;
        let batch_bytes = settings::batch_bytes(&settings);
        Ok(Self {
            producer: Producer::new(&settings, batch_bytes)?,
            settings,
            batch_bytes,
            dispatcher: Dispatcher::default(),
            lookup: None,
            heard_at: None,
        })
    }

    pub fn parts(&mut self) -> (&mut Dispatcher, &mut Producer) {
        (&mut self.dispatcher, &mut self.producer)
    }

    /// Waits until Kafka has said something, and tells the dispatcher. Cancelling it loses nothing.
    pub async fn listen(&mut self) -> Result<(), Problem> {
        self.listen_until(self.dispatcher.stalls_at()).await
    }

    async fn listen_until(&mut self, stalls_at: Option<Instant>) -> Result<(), Problem> {
        self.hear(stalls_at).await.inspect_err(|_| self.heard_at = None)
    }

    async fn hear(&mut self, stalls_at: Option<Instant>) -> Result<(), Problem> {
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)?;
        let wanted = self.dispatcher.wanted_topic();
        let probe_at = self.heard_at.map_or(Instant::now(), |at| at + PROBE);
        if self.lookup.is_none() && (wanted.is_some() || probe_at <= Instant::now()) {
            self.lookup = Some(self.producer.look_up(wanted));
        }
        let probes = self.lookup.is_none();
        tokio::select! {
            biased;
            () = self.producer.reported() => {
                let now = *self.heard_at.insert(Instant::now());
                self.producer.report_to(&mut self.dispatcher, now);
            }
            Some(found) = async { Some(self.lookup.as_mut()?.await) } => {
                self.lookup = None;
                let found = found.map_err(|error| self.producer.unreachable(error))??;
                let now = *self.heard_at.insert(Instant::now());
                if let Some((topic, partitions)) = found {
                    self.dispatcher.learn(&topic, partitions, now);
                }
            }
            () = sleep_until(stalls_at.unwrap_or(probe_at).into()), if stalls_at.is_some() => {
                return Err(self.producer.unreachable("records wait to be acknowledged"));
            }
            () = sleep_until(probe_at.into()), if probes => {}
        }
        self.dispatcher.failure().cloned().map_or(Ok(()), Err)
    }

    /// Waits until nothing is outstanding.
    pub async fn drain(&mut self) -> Result<(), Problem> {
        while !self.dispatcher.is_idle() {
            self.listen().await?;
        }
        Ok(())
    }

    /// Whether sending can begin or resume: nothing is outstanding, Kafka has just answered, and it has the
    /// topic that was last wanted.
    pub fn is_prepared(&self) -> bool {
        self.dispatcher.is_idle()
            && self.dispatcher.wanted_topic().is_none()
            && self.heard_at.is_some_and(|at| at.elapsed() < PROBE)
    }

    /// Waits until [`Outlet::is_prepared`]. A producer that has failed is replaced.
    pub async fn prepare(&mut self) -> Result<(), Problem> {
        if let Some(failure) = self.dispatcher.failure() {
            // A topic's size limit applies to whole batches, so with no culprit the batch was too large.
            self.batch_bytes = match failure.reason {
                Reason::BadEvent => settings::batch_bytes(&self.settings),
                _ if self.producer.met_size_limit() => (self.batch_bytes / 4).max(1),
                _ => self.batch_bytes,
            };
            self.producer = Producer::new(&self.settings, self.batch_bytes)?;
            self.dispatcher.start_over();
            self.lookup = None;
        }
        while !self.is_prepared() {
            let stalls_at = self.dispatcher.stalls_at().map(|_| Instant::now() + Dispatcher::STALL);
            self.listen_until(stalls_at).await?;
        }
        Ok(())
    }
}
