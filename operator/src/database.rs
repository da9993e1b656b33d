//! The operator's connections. Each lasts for one reconcile, and each list of hosts has a limit of its own, so
//! many pipelines cannot flood one server, and a slow server holds up no other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_wire::{ConnectOptions, Session};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::sources::Sources;

const CONNECTIONS_PER_SERVER: usize = 4;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Databases(Mutex<HashMap<String, Weak<Semaphore>>>);

pub struct Database {
    pub target: ConnectOptions,
    pub session: Session,
    _turn: OwnedSemaphorePermit,
}

impl Databases {
    pub async fn connect(
        &self,
        pipeline: &Pipeline,
        sources: &Sources,
    ) -> Result<Database, Problem> {
        let target = sources.connect_options(&pipeline.spec)?;
        let servers = target.servers();
        let turn = self.queue(&servers).await.acquire_owned();
        let Ok(Ok(turn)) = tokio::time::timeout(QUEUE_TIMEOUT, turn).await else {
            let cause =
                format!("{servers} has not yet answered for the pipelines ahead of this one");
            return Err(Problem::new(Reason::DatabaseBusy, cause));
        };
        Ok(Database { session: target.connect().await?, target, _turn: turn })
    }

    async fn queue(&self, servers: &str) -> Arc<Semaphore> {
        let mut queues = self.0.lock().await;
        queues.retain(|_, queue| queue.strong_count() > 0);
        queues.get(servers).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(CONNECTIONS_PER_SERVER));
            queues.insert(servers.into(), Arc::downgrade(&queue));
            queue
        })
    }
}
