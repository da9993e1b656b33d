//! Tells a pooler from a proxy that gives each client a session of its own, as Neon's does.
//!
//! Both claim a process id that is not the session's. But only such a proxy starts a new session with our own
//! startup message. A pooler starts sessions with its own message, sets our parameters afterwards, and reuses them.

use std::time::{Duration, Instant};

use outbox_crds::Reason;

use super::RawConnection;
use crate::{Error, Result};

/// For two clocks that run at different rates, or one that is being corrected.
const SLACK: Duration = Duration::from_millis(500);

/// `dialled_at` is from before the connection was made.
pub(super) async fn refuse(
    connection: &mut RawConnection,
    application_name: &str,
    dialled_at: Instant,
) -> Result<()> {
    let [source, name, age] = connection
        .row(
            "SELECT source, setting, extract(epoch FROM pg_catalog.clock_timestamp() - backend_start)
             FROM pg_catalog.pg_settings, pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())
             WHERE name = 'application_name'",
        )
        .await?;
    // The server shortens a long name, and escapes what is not ASCII.
    let is_our_name =
        !application_name.is_ascii() || (!name.is_empty() && application_name.starts_with(&name));
    let age = age.parse::<f64>().map_err(Error::protocol)?;
    if source == "client" && is_our_name && age <= (dialled_at.elapsed() + SLACK).as_secs_f64() {
        return Ok(());
    }
    let cause = "a pooler answers here, and the pipeline needs sessions of its own";
    Err(Error::new(Reason::ConnectionPooler, cause))
}
