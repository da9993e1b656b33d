//! Moves a relay to changed Secrets while its old connections still work, and only once the new ones do.
//!
//! Neither server ends a connection whose credential was revoked, so no failure may ever prompt the move.

use std::{convert::Infallible, future::pending, time::Duration};

use outbox_crds::{Pipeline, Problem, Secrets};
use tokio_util::sync::CancellationToken;

use crate::{
    backoff::Backoff,
    kafka,
    ports::{Clock, Environment, LeaseStore, ReplicationConnection, SchemaRegistry, Store},
};

const POLL: Duration = Duration::from_secs(1);
/// Each try of a wrong password is a line in a server's log.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Cancels `connections` once there are other Secrets than `in_use`, and the servers accept those.
pub async fn watch(
    environment: &impl Environment,
    pipeline: &Pipeline,
    in_use: &Secrets,
    connections: &CancellationToken,
) -> Infallible {
    let (clock, mut backoff, mut logged) = (environment.clock(), Backoff::default(), None);
    loop {
        clock.sleep(POLL).await;
        let tried = match environment.secrets() {
            Ok(now) if now == *in_use => continue,
            Ok(now) => try_out(environment, pipeline, in_use, &now).await,
            Err(problem) => Err(problem),
        };
        let Err(problem) = tried else { break };
        if logged.replace(problem.reason) != Some(problem.reason) {
            let (reason, message) = (problem.reason, problem.message());
            tracing::warn!(%reason, "the Secrets changed and do not work yet, so the old connections stay: {message}");
        }
        backoff.wait(clock, LONGEST_PAUSE).await;
    }
    tracing::info!("the Secrets changed, so the connections are made anew");
    connections.cancel();
    pending().await
}

async fn try_out(
    environment: &impl Environment,
    pipeline: &Pipeline,
    in_use: &Secrets,
    secrets: &Secrets,
) -> Result<(), Problem> {
    // A registry that is down must not hold up the move, since events flow without it.
    if pipeline.spec.record.schema.is_some()
        && let Err(problem) = environment.registry(secrets)?.ping().await
        && environment.registry(in_use)?.ping().await.is_ok()
    {
        return Err(problem);
    }
    let store = environment.connect(secrets).await?;
    // A new role may still be waiting for its grants.
    store.read_state().await?;
    store.replicate().await?.close().await;
    kafka::probe(environment, secrets).await
}
