//! Bounds every call in time.

use std::time::Duration;

use outbox_crds::Reason;

use crate::{Error, Result};

/// No call that should be quick takes longer.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Fails as an unreachable database does if `call` takes longer than `limit`.
pub async fn within<T, E: Into<Error>>(
    limit: Duration,
    call: impl Future<Output = std::result::Result<T, E>>,
) -> Result<T> {
    let silent = |_| {
        let cause = format!("PostgreSQL did not answer within {} s", limit.as_secs());
        Error::new(Reason::DatabaseUnreachable, cause)
    };
    tokio::time::timeout(limit, call).await.map_err(silent)?.map_err(Into::into)
}
