//! The kubectl plugin. kubectl runs it for `kubectl outbox` once it is on `PATH`.

mod import;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Works with OutboxPipelines.
#[derive(Parser)]
#[command(version, bin_name = "kubectl outbox")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Turns a Debezium connector's configuration into a pipeline that takes over its slot.
    ///
    /// Prints the pipeline and its Secret, and on standard error what became of each setting.
    /// If a setting is refused, it prints no pipeline and exits with 1. It contacts no server.
    Import(import::Options),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Import(options) => import::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
