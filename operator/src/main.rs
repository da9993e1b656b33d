use std::{
    io::{IsTerminal, stderr},
    process::ExitCode,
};

use clap::{Parser, Subcommand, ValueEnum};
use outbox_operator::Settings;
use tokio::runtime::Builder;
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

/// Looks after the OutboxPipelines of a Kubernetes cluster.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How to write logs. RUST_LOG sets the level.
    #[arg(long, global = true, env = "LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the controller, in a Pod or with the current kubeconfig.
    Run(Settings),
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// An unoptimised reconcile needs more than the usual 2 MiB. Only what is used takes memory.
const STACK_BYTES: usize = 16 << 20;

fn main() -> ExitCode {
    let Cli { command: Command::Run(settings), log_format } = Cli::parse();
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new("warn,outbox_operator=info,outbox_postgres=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
    let discreet = filter_fn(|line| outbox_wire::may_log(line.target()));
    match log_format {
        LogFormat::Text => logs.with_ansi(stderr().is_terminal()).finish().with(discreet).init(),
        LogFormat::Json => logs.json().flatten_event(true).finish().with(discreet).init(),
    }
    let runtime = Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build();
    let outcome =
        runtime.map_err(Into::into).and_then(|it| it.block_on(outbox_operator::run(settings)));
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
