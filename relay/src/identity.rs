//! Tells in the relay's status how the renewal of its tokens goes.

use std::{convert::Infallible, future::pending, time::Duration};

use outbox_crds::Problem;
use outbox_engine::SharedStatus;

use crate::config::Config;

const PERIOD: Duration = Duration::from_secs(1);

pub async fn report(config: &Config, shared: &SharedStatus) -> Infallible {
    if config.pipeline.spec.issuers().unwrap_or_default().is_empty() {
        return pending().await;
    }
    loop {
        tokio::time::sleep(PERIOD).await;
        shared.set_identity(config.account.failure().unwrap_or_else(Problem::tokens_fresh));
    }
}
