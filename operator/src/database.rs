//! The operator's connections. Each lasts for one reconcile, and each list of hosts has a limit of its own, so
//! many pipelines cannot flood one server, and a slow server holds up no other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_wire::{ConnectOptions, Session};
use tokio::sync::{AcquireError, Mutex, OwnedSemaphorePermit, Semaphore};

use crate::sources::Sources;

const CONNECTIONS_PER_SERVER: usize = 4;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);

/// Whether a person may be waiting for the outcome.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Visit {
    Awaited,
    /// These leave a connection free, so an awaited visit never queues behind them.
    Routine,
}

#[derive(Default)]
pub struct Databases(Mutex<HashMap<(String, Visit), Weak<Semaphore>>>);

pub struct Database {
    pub target: ConnectOptions,
    pub session: Session,
    _turn: Vec<OwnedSemaphorePermit>,
}

impl Databases {
    pub async fn connect(
        &self,
        pipeline: &Pipeline,
        sources: &Sources,
        visit: Visit,
    ) -> Result<Database, Problem> {
        let target = sources.connect_options(&pipeline.spec)?;
        let servers = target.servers();
        let Ok(Ok(turn)) = tokio::time::timeout(QUEUE_TIMEOUT, self.turn(&servers, visit)).await
        else {
            let cause =
                format!("{servers} has not yet answered for the pipelines ahead of this one");
            return Err(Problem::new(Reason::DatabaseBusy, cause));
        };
        Ok(Database { session: target.connect().await?, target, _turn: turn })
    }

    async fn turn(
        &self,
        servers: &str,
        visit: Visit,
    ) -> Result<Vec<OwnedSemaphorePermit>, AcquireError> {
        let mut turn = Vec::new();
        if visit == Visit::Routine {
            turn.push(
                self.queue(servers, visit, CONNECTIONS_PER_SERVER - 1)
                    .await
                    .acquire_owned()
                    .await?,
            );
        }
        turn.push(
            self.queue(servers, Visit::Awaited, CONNECTIONS_PER_SERVER)
                .await
                .acquire_owned()
                .await?,
        );
        Ok(turn)
    }

    async fn queue(&self, servers: &str, visit: Visit, places: usize) -> Arc<Semaphore> {
        let (mut queues, key) = (self.0.lock().await, (servers.to_owned(), visit));
        queues.retain(|_, queue| queue.strong_count() > 0);
        queues.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(places));
            queues.insert(key, Arc::downgrade(&queue));
            queue
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn routine_visits_leave_one_of_the_four_connections_to_an_awaited_one() {
        let databases = Databases::default();
        let ask = |visit| databases.turn("a", visit).now_or_never();
        let routine = [(); 4].map(|()| ask(Visit::Routine));
        let awaited = [(); 2].map(|()| ask(Visit::Awaited));
        assert_eq!(routine.each_ref().map(Option::is_some), [true, true, true, false]);
        assert_eq!(awaited.each_ref().map(Option::is_some), [true, false]);
    }
}
