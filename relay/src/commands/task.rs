//! `outbox-relay task`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use outbox_crds::task::{Action, GapRef, Phase};
use outbox_postgres::state::{Row, Task};

use crate::config::Config;

#[derive(Subcommand)]
pub enum Request {
    /// Closes a gap by sending every row of the table that may not have been delivered.
    Recover(Gap),
    /// Goes on without the events that the slot no longer holds.
    AcceptGap(Gap),
}

#[derive(Args)]
pub struct Gap {
    /// The id that the halted relay gives.
    #[arg(long, value_name = "ID")]
    gap: String,
}

pub async fn run(config: &Config, name: &str, request: Request) -> anyhow::Result<ExitCode> {
    let action = match request {
        Request::Recover(Gap { gap }) => Action::Recover(GapRef { gap }),
        Request::AcceptGap(Gap { gap }) => Action::AcceptGap(GapRef { gap }),
    };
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
            (Phase::Running, Some(report)) => report.activity.detail.to_string(),
        };
        if news != shown {
            eprintln!("{news}");
            shown = news;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
