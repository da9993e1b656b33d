//! The kubectl plugin. kubectl runs it for `kubectl outbox` once it is on `PATH`.
//!
//! It talks to the Kubernetes API alone, and reads no Secret. All that it knows of PostgreSQL and Kafka
//! is in a pipeline's status.

mod cluster;
mod dead_letters;
mod detach;
mod manual;
mod operator;
mod output;
mod pipeline;
mod shell;
mod status;
mod suspend;
mod task;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use outbox_debezium::import;

use crate::{cluster::Cluster, task::Request};

/// Shows what an OutboxPipeline is doing, and mends it.
#[derive(Parser)]
#[command(version, bin_name = "kubectl outbox", after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: cluster::Options,
}

const EXIT_CODES: &str = "Exit codes:
  0  All is well, though there may be warnings
  1  The command could not be carried out
  2  The command line is wrong
  3  The pipeline is not healthy, or the task failed
  4  The pipeline's state or the task's outcome is not known";

#[derive(Subcommand)]
enum Command {
    /// Shows a pipeline from its table to Kafka, what is wrong, and what to do next.
    Status(status::Options),
    /// Lists the newest dead letters, without their payloads.
    DeadLetters(dead_letters::Options),
    /// Stops a pipeline's relay. WAL piles up behind the slot until it is resumed.
    Suspend(suspend::Options),
    /// Starts the relay of a suspended pipeline.
    Resume(suspend::Options),
    /// Has a pipeline deliver what there is and give up its slot, for a major upgrade, a restore or a move.
    Detach(detach::Options),
    /// Has a detached pipeline make its slot, check what was delivered, and stream again.
    Attach {
        #[command(flatten)]
        options: detach::Options,
        /// Confirms without asking that every event written while it was detached left a row.
        #[arg(long)]
        yes: bool,
    },
    /// Prints what the runbook says of a reason or an alert. It contacts no server.
    Runbook {
        /// Such as GapHalted or OutboxSlotLost. Default: the whole runbook.
        reason: Option<String>,
    },
    /// Prints a page of the manual, or one section of it. It contacts no server.
    Docs {
        /// Such as failover, or a link such as docs/guarantees.md#gaps. Default: lists the pages.
        page: Option<String>,
    },
    #[command(flatten)]
    Task(Request),
    /// Turns a Debezium connector's configuration into a pipeline that takes over its slot.
    ///
    /// Prints the pipeline and its Secret, and on standard error what became of each setting.
    /// If a setting is refused, it prints no pipeline and exits with 1. It contacts no server.
    Import(import::Options),
}

/// How a command that could be carried out ends. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Good,
    Unknown,
    Bad,
}

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    ExitCode::from(match run(Cli::parse()).await {
        Ok(Outcome::Good) => 0,
        Ok(Outcome::Bad) => 3,
        Ok(Outcome::Unknown) => 4,
        Err(error) => {
            terminal::say(&format!("error: {error:#}"));
            1
        }
    })
}

async fn run(cli: Cli) -> Result<Outcome> {
    let cluster = Cluster::new(&cli.cluster);
    match cli.command {
        Command::Status(options) => status::run(&cluster.await?, &options).await,
        Command::DeadLetters(options) => dead_letters::run(&cluster.await?, &options).await,
        Command::Suspend(options) => suspend::run(&cluster.await?, &options, true).await,
        Command::Resume(options) => suspend::run(&cluster.await?, &options, false).await,
        Command::Detach(options) => detach::detach(&cluster.await?, &options).await,
        Command::Attach { options, yes } => detach::attach(&cluster.await?, &options, yes).await,
        Command::Runbook { reason } => manual::runbook(reason.as_deref()),
        Command::Docs { page } => manual::docs(page.as_deref()),
        Command::Task(request) => task::run(&cluster.await?, &request).await,
        Command::Import(options) => {
            let (report, manifests) = import::run(&options)?;
            report.lines().for_each(terminal::say);
            terminal::print(&manifests?).map(|()| Outcome::Good)
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::try_parse_from(line.split_whitespace())
    }

    #[test]
    fn kubectls_flags_go_before_or_after_the_subcommand() {
        Cli::command().debug_assert();
        for line in
            ["outbox -n shop status a", "outbox status -nshop a", "outbox retry a --namespace=shop"]
        {
            assert_eq!(parse(line).unwrap().cluster.namespace.as_deref(), Some("shop"), "{line}");
        }
        for line in ["outbox -n shop import file", "outbox import file -n shop"] {
            let Command::Import(options) = parse(line).unwrap().command else { panic!("{line}") };
            assert_eq!(options.namespace.as_deref(), Some("shop"), "{line}");
        }
    }

    #[test]
    fn the_commands_in_the_docs_are_ones_that_it_takes() {
        for page in [
            "README.md",
            "docs/tutorial.md",
            "docs/kubectl.md",
            "docs/alerts.md",
            "docs/verify.md",
            "docs/replay.md",
            "docs/runbook.md",
            "docs/detaching.md",
            "docs/bad-events.md",
        ] {
            let text =
                std::fs::read_to_string(format!("{}/../../{page}", env!("CARGO_MANIFEST_DIR")));
            let text = text.unwrap().replace("NAME", "orders");
            let lines = text.lines().map(|line| line.trim_start_matches(['$', ' ']));
            let commands = Vec::from_iter(lines.filter(|line| line.starts_with("kubectl outbox ")));
            assert!(!commands.is_empty(), "{page}");
            for line in commands {
                let command = line["kubectl".len()..].split(['#', '>', '|']).next().unwrap();
                assert!(!parse(command).is_err_and(|error| error.use_stderr()), "{page}: {line}");
            }
        }
    }
}
