//! Without Kubernetes, the relay does the operator's work in the database.

use std::{convert::Infallible, time::Duration};

use outbox_crds::{Problem, Reason};
use outbox_postgres::survey;
use tokio::{sync::Notify, time::sleep};

use crate::{board::Board, config::Config};

const PERIOD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

/// Makes a pass every few seconds, and at once when `wanted`.
pub async fn run(config: &Config, board: &Board, wanted: &Notify) -> Infallible {
    loop {
        let Err(problem) = passes(config, board, wanted).await;
        // The replica tells of these itself, and knows sooner when they are over.
        let passing = matches!(
            problem.reason,
            Reason::DatabaseUnreachable | Reason::NoPrimary | Reason::DatabaseBusy
        );
        board.post_obstacle((!passing).then_some(problem));
        sleep(RETRY).await;
    }
}

async fn passes(config: &Config, board: &Board, wanted: &Notify) -> Result<Infallible, Problem> {
    let mut in_use = config.secrets()?;
    let mut session = config.target(&in_use)?.connect().await?;
    loop {
        let secrets = config.secrets()?;
        let target = config.target(&secrets)?;
        if secrets != in_use {
            (session, in_use) = (target.connect().await?, secrets);
        }
        let survey = survey::maintain(&session, &target, &config.pipeline).await?;
        let pause = if survey.problems.is_empty() { PERIOD } else { RETRY };
        board.post_survey(survey);
        tokio::select! {
            () = sleep(pause) => {}
            () = wanted.notified() => {}
            error = session.closed() => return Err(error.into()),
        }
    }
}
