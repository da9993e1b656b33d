//! Leaves a server that is in a smart shutdown, which waits for every session to end.
//!
//! Only a new connection can tell that it is. So of the sessions with one role and database, one tries now and then
//! while the application has no connection, and ends all the others.

use std::time::{Duration, Instant};

use outbox_crds::Reason;
use serde::Deserialize;

use super::{ConnectOptions, Session};
use crate::{Error, Result, SqlState};

/// Each session of ours runs this. Relays of different versions must agree on the numbers.
pub(super) const MARK: &str = "SELECT pg_catalog.pg_try_advisory_lock_shared(1869967460, 1)";
const MARKED: &str = "SELECT pid FROM pg_locks
    WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (1869967460, 1, 2) AND granted";
const ELECTION: &str = "SELECT pg_try_advisory_lock(1869967461, hashtext(current_user))";

const LOOK: Duration = Duration::from_secs(2);
/// The time between tries while there are backends that may or may not be the application's.
const LOOK_IN_DOUBT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Others {
    has_clients: bool,
    /// Without `pg_read_all_stats`, a client of another role looks like a background worker.
    has_unknown: bool,
}

impl ConnectOptions {
    /// Waits until `session` is gone, or is all that keeps its server from shutting down.
    pub async fn ended(&self, session: &Session) -> Error {
        tokio::select! {
            error = session.closed() => error,
            () = self.await_shutdown(session) => {
                Error::new(Reason::DatabaseUnreachable, "the server is shutting down")
            }
        }
    }

    async fn await_shutdown(&self, session: &Session) {
        let (mut tried_at, mut was_refused) = (Instant::now(), false);
        loop {
            tokio::time::sleep(LOOK).await;
            // Whoever else uses the session meets any error that lasts.
            let Ok(Some(Others { has_clients: false, has_unknown })) = others(session).await else {
                continue;
            };
            if has_unknown && tried_at.elapsed() < LOOK_IN_DOUBT {
                continue;
            }
            let is_refused = self.is_shutting_down(session).await;
            if is_refused && (was_refused || !has_unknown) {
                let end_ours = format!(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid IN ({MARKED})
                        AND pid <> pg_backend_pid() AND (datname, usename) = (current_database(), session_user)"
                );
                // Any that is left ends by its idle timeout, or finds out for itself.
                let _ = session.batch(&end_ours).await;
                return;
            }
            (tried_at, was_refused) = (Instant::now(), is_refused);
        }
    }

    async fn is_shutting_down(&self, beside: &Session) -> bool {
        match self.open(&beside.peer.endpoint, false).await {
            Ok((connection, _)) => {
                connection.close().await;
                false
            }
            Err(error) => error.is(SqlState::CANNOT_CONNECT_NOW),
        }
    }
}

/// `None` if another session looks out for this one.
async fn others(session: &Session) -> Result<Option<Others>> {
    let elected = session.prepared(ELECTION).await?;
    if !elected.iter().any(|row| row.try_get(0).unwrap_or(false)) {
        return Ok(None);
    }
    let statement = format!(
        "SELECT bool_or(backend_type = 'client backend') IS TRUE AS has_clients,
            bool_or(backend_type IS NULL) IS TRUE AS has_unknown
         FROM pg_stat_get_activity(NULL) WHERE datid IS NOT NULL AND usesysid IS NOT NULL
            AND pid NOT IN ({MARKED} UNION ALL SELECT pid FROM pg_stat_get_wal_senders())"
    );
    session.optional(&statement, &[]).await
}
