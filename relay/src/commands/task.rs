//! `outbox-relay task`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use outbox_crds::task::{Action, GapRef, LetterRefs, Phase};
use outbox_postgres::state::{Row, Task};

use crate::config::{Config, PROGRAM};

#[derive(Subcommand)]
pub enum Request {
    /// Closes a gap by sending every row of the table that may not have been delivered.
    Recover(Gap),
    /// Goes on without the events that the slot no longer holds.
    AcceptGap(Gap),
    /// Sends dead letters again. One that Kafka takes is removed.
    RetryDeadLetters {
        /// The id of an event; may be repeated. With none, every dead letter is sent.
        #[arg(long = "id", value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(Args)]
pub struct Gap {
    /// The id that the halted relay gives.
    #[arg(long, value_name = "ID")]
    gap: String,
}

pub async fn run(
    config: &Config,
    name: Option<String>,
    request: Request,
) -> anyhow::Result<ExitCode> {
    let action = match request {
        Request::Recover(Gap { gap }) => Action::Recover(GapRef { gap }),
        Request::AcceptGap(Gap { gap }) => Action::AcceptGap(GapRef { gap }),
        Request::RetryDeadLetters { ids } => Action::RetryDeadLetters(LetterRefs { ids }),
    };
    // A gap's id is never used twice, but the same letters may well be retried again.
    let name = &name.unwrap_or_else(|| match action.gap() {
        Some(_) => PROGRAM.into(),
        None => format!("{PROGRAM}-{}", jiff::Timestamp::now()),
    });
    let pipeline = &config.pipeline;
    let session = config.target(&config.secrets()?)?.connect().await?;
    let mut shown = String::new();
    loop {
        let row = Row::read(&session, pipeline).await?.with_context(|| {
            format!("this database has no pipeline with the slot {}; give the manifest that the relay runs", pipeline.slot)
        })?;
        let task = Task::submit(&session, pipeline, name, &action).await?;
        let news = match (task.phase, row.fresh_report()) {
            (Phase::Failed, _) => bail!("the task failed. {}", task.message),
            (Phase::Succeeded, _) => {
                println!("{} {} events were sent.", task.message, task.events);
                return Ok(ExitCode::SUCCESS);
            }
            (_, None) => "The task is recorded, and waits for a relay to run.".into(),
            (Phase::Pending, _) => "The task is recorded.".into(),
            (Phase::Running, _) if action.gap().is_none() => {
                format!("{} events are sent. {}", task.events, task.message)
            }
            (Phase::Running, Some(report)) => report.activity.detail.to_string(),
        };
        if news != shown {
            eprintln!("{news}");
            shown = news;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
