//! Without Kubernetes, the relay does the operator's work in the database.

use std::{convert::Infallible, future::pending, time::Duration};

use outbox_crds::{Pipeline, Problem, Reason, status::StateStatus};
use outbox_engine::SharedStatus;
use outbox_postgres::{catalog, observation};
use tokio::{sync::Notify, time::sleep};

use crate::config::Config;

const PERIOD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

const RESTORE_OR_START_OVER: &str = "Restore the database with its postgres.stateSchema. \
    To begin anew without that, start the relay again with --start-over.";

/// Makes a pass every few seconds, and at once when `wanted`, until the pipeline is detached.
pub async fn run(config: &Config, shared: &SharedStatus, wanted: &Notify) -> Infallible {
    let mut state = None;
    while shared.reason() != Reason::Detached {
        let Err(problem) = passes(config, shared, wanted, &mut state).await else { break };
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
    shared.set_blocker(None);
    shared.set_health(Vec::new(), None, None, None);
    pending().await
}

/// `state` is where this process last saw the pipeline's row.
async fn passes(
    config: &Config,
    shared: &SharedStatus,
    wanted: &Notify,
    state: &mut Option<StateStatus>,
) -> Result<(), Problem> {
    let mut in_use = config.secrets()?;
    let mut session = config.connect_options(&in_use)?.connect().await?;
    while shared.reason() != Reason::Detached {
        let secrets = config.secrets()?;
        let target = config.connect_options(&secrets)?;
        if secrets != in_use {
            (session, in_use) = (target.connect().await?, secrets);
        }
        let database = catalog::identify(&session, target.servers()).await?;
        let past = state.as_ref().map_or(config.pipeline.past, |state| state.past(&database));
        let pipeline = Pipeline { past, ..config.pipeline.clone() };
        let observation = observation::maintain(&session, &target, &pipeline).await?;
        if let Some(row) = observation.row.as_ref().filter(|row| row.owns_slot()) {
            *state = Some(StateStatus::new(&row.id, &database));
        }
        let pause = if observation.problems.is_empty() { PERIOD } else { RETRY };
        shared.set_blocker(observation.problems.into_iter().next().map(|problem| {
            match problem.reason {
                Reason::StateVanished => problem.with_remedy(RESTORE_OR_START_OVER),
                _ => problem,
            }
        }));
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
    Ok(())
}
