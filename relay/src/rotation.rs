//! Moves a replica to changed Secrets while its old connections still work, and only once the new ones do.
//!
//! Neither server ends a connection whose credential was revoked, so no failure need ever prompt the move.

use std::{convert::Infallible, future::pending, time::Duration};

use outbox_crds::{Problem, Secrets};
use outbox_postgres::state::Row;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{backoff::Backoff, config::Config, kafka::Outlet};

const POLL: Duration = Duration::from_secs(1);
/// Each try of a wrong password is a line in a server's log.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Cancels `connections` once the files hold other Secrets than `in_use`, and both servers accept those.
pub async fn watch(
    config: &Config,
    in_use: &Secrets,
    connections: &CancellationToken,
) -> Infallible {
    let (mut backoff, mut logged) = (Backoff::default(), None);
    loop {
        sleep(POLL).await;
        let tried = match config.secrets() {
            Ok(now) if now == *in_use => continue,
            Ok(now) => try_out(config, &now).await,
            Err(problem) => Err(problem),
        };
        let Err(problem) = tried else { break };
        if logged.replace(problem.reason) != Some(problem.reason) {
            let (reason, message) = (problem.reason, problem.message());
            tracing::warn!(%reason, "the Secrets changed and do not work yet, so the old connections stay: {message}");
        }
        sleep(backoff.next(LONGEST_PAUSE)).await;
    }
    tracing::info!("the Secrets changed, so the connections are made anew");
    connections.cancel();
    pending().await
}

async fn try_out(config: &Config, secrets: &Secrets) -> Result<(), Problem> {
    let target = config.target(secrets)?;
    let session = target.connect().await?;
    // A new role may still be waiting for its grants.
    Row::read(&session, &config.pipeline).await?;
    target.replicate(&session).await?.close().await;
    Outlet::new(&config.pipeline, secrets)?.prepare().await
}
