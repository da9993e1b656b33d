//! Without Kubernetes, the relay does the operator's work in the database.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason};
use outbox_engine::SharedStatus;
use outbox_postgres::observation;
use tokio::{sync::Notify, time::sleep};

use crate::config::Config;

const PERIOD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

/// Makes a pass every few seconds, and at once when `wanted`.
pub async fn run(config: &Config, shared: &SharedStatus, wanted: &Notify) -> Infallible {
    loop {
        let Err(problem) = passes(config, shared, wanted).await;
        // The engine tells of these itself, and knows sooner when they are over.
        let passing = matches!(
            problem.reason,
            Reason::DatabaseUnreachable
                | Reason::NoPrimary
                | Reason::DatabaseBusy
                | Reason::TokenUnavailable
        );
        shared.set_blocker((!passing).then_some(problem));
        sleep(RETRY).await;
    }
}

async fn passes(
    config: &Config,
    shared: &SharedStatus,
    wanted: &Notify,
) -> Result<Infallible, Problem> {
    let mut in_use = config.secrets()?;
    let mut session = config.connect_options(&in_use)?.connect().await?;
    loop {
        let secrets = config.secrets()?;
        let target = config.connect_options(&secrets)?;
        if secrets != in_use {
            (session, in_use) = (target.connect().await?, secrets);
        }
        let observation = observation::maintain(&session, &target, &config.pipeline).await?;
        let pause = if observation.problems.is_empty() { PERIOD } else { RETRY };
        shared.set_blocker(observation.problems.into_iter().next());
        shared.set_health(
            observation.conditions,
            observation.recovery_order,
            observation.tables,
            observation.row.as_ref(),
        );
        tokio::select! {
            () = sleep(pause) => {}
            () = wanted.notified() => {}
            error = session.closed() => return Err(error.into()),
        }
    }
}
