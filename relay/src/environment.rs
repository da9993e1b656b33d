//! The engine's world in production: files, sockets and the system's clock.

use std::{rc::Rc, time::Instant};

use jiff::Timestamp;
use outbox_crds::{Problem, Secrets};
use outbox_engine::ports::{Clock, Environment};
use tokio::sync::Notify;

use crate::{
    config::Config, kafka::Cluster, postgres::Primary, registry::Registry, telemetry::Tracer,
};

pub struct Production {
    pub config: Rc<Config>,
    pub tracer: Option<Tracer>,
    pub maintenance_requested: Rc<Notify>,
}

impl Environment for Production {
    type Clock = SystemClock;
    type Store = Primary;
    type Broker = Cluster;
    type Registry = Registry;

    fn clock(&self) -> &SystemClock {
        &SystemClock
    }

    fn secrets(&self) -> Result<Secrets, Problem> {
        self.config.secrets()
    }

    async fn connect(&self, secrets: &Secrets) -> Result<Primary, Problem> {
        Ok(Primary::connect(&self.config.pipeline, self.config.connect_options(secrets)?).await?)
    }

    fn broker(&self, secrets: &Secrets) -> Result<Cluster, Problem> {
        Cluster::new(&self.config.pipeline, secrets, &self.config.account, self.tracer.clone())
    }

    fn registry(&self, secrets: &Secrets) -> Result<Registry, Problem> {
        Registry::new(&self.config.pipeline.spec.kafka, secrets)
    }

    fn request_maintenance(&self) {
        self.maintenance_requested.notify_one();
    }
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_time(&self) -> Timestamp {
        Timestamp::now()
    }

    fn random(&self) -> u32 {
        fastrand::u32(..)
    }

    async fn sleep_until(&self, time: Instant) {
        tokio::time::sleep_until(time.into()).await;
    }

    async fn yield_now(&self) {
        tokio::task::yield_now().await;
    }
}
