//! The command line.

mod check;
mod run;
mod task;

use std::{
    io::{self, IsTerminal, Write},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, Parser, Subcommand, ValueEnum};
use outbox_crds::{Past, Problem};
use outbox_identity::Hosts;
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

use crate::config::{Config, PROGRAM};

/// Streams a PostgreSQL outbox table to Kafka.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How to write the log, which goes to standard error. RUST_LOG sets its level.
    #[arg(long, global = true, env = "LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Provisions, maintains and streams a pipeline. When halted, it stays up and says why.
    Run {
        #[command(flatten)]
        manifest: Manifest,
        /// Where to serve /healthz, /readyz, /status and /metrics, such as 127.0.0.1:8080.
        /// [::]:8080 is every address, of IPv4 too.
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
        /// Leaves provisioning to the operator, and lets the URI use no file, socket or environment.
        #[arg(long)]
        no_provision: bool,
        /// With --no-provision, the only hosts that may be sent an identity's token, separated by commas.
        #[arg(long, value_name = "HOSTS", requires = "no_provision")]
        identity_hosts: Option<Hosts>,
        /// For a pipeline whose row has vanished for good: the existing rows that it sends are marked as possible repeats.
        #[arg(long, conflicts_with = "no_provision")]
        start_over: bool,
    },
    /// Lists each problem with its remedy, and the SQL that run would execute. Changes nothing.
    /// Exits with 1 if run could not stream.
    Check {
        #[command(flatten)]
        manifest: Manifest,
    },
    /// Asks the running relay to do something once, and waits until it has.
    Task {
        #[command(flatten)]
        manifest: Manifest,
        /// A task is recorded by name and action. Give another name to try a failed one again.
        /// Unset: outbox-relay for a task on a gap, a name that follows from the request for a replay,
        /// and a new name for any other.
        #[arg(long, global = true)]
        name: Option<String>,
        #[command(subcommand)]
        request: task::Request,
    },
}

#[derive(Args)]
struct Manifest {
    /// A YAML file with one OutboxPipeline.
    file: PathBuf,
    /// A secretKeyRef is the file DIR/name/key.
    #[arg(long, value_name = "DIR", default_value = "secrets", global = true)]
    secrets_dir: PathBuf,
}

impl Manifest {
    fn load(&self, managed: Option<Hosts>) -> Result<Config, Problem> {
        Config::load(&self.file, &self.secrets_dir, managed)
    }

    /// The start of a `task` command for the same pipeline, as a shell takes it.
    fn task_command(&self) -> String {
        let [file, directory] = [&self.file, &self.secrets_dir].map(|path| {
            let text = path.display().to_string();
            let plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
            if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
        });
        format!("{PROGRAM} task {file} --secrets-dir {directory}")
    }
}

/// The whole of the program.
pub fn main() -> ExitCode {
    // Any other first use of OpenSSL has it torn down at exit, under librdkafka's running threads.
    openssl::init();
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false);
    let discreet = filter_fn(|line| outbox_wire::may_log(line.target()));
    match cli.log_format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).finish().with(discreet).init(),
        LogFormat::Json => log.json().flatten_event(true).finish().with(discreet).init(),
    }
    execute(cli.command).unwrap_or_else(|error| {
        match cli.log_format {
            LogFormat::Text => drop(writeln!(io::stderr(), "{PROGRAM}: {error:#}")),
            LogFormat::Json => tracing::error!("{error:#}"),
        }
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run { manifest, listen, no_provision, identity_hosts, start_over } => {
                let mut config =
                    manifest.load(no_provision.then(|| identity_hosts.unwrap_or_default()))?;
                if start_over {
                    config.pipeline.past = Past::StartsOver;
                }
                run::run(config, manifest.task_command(), listen, !no_provision).await
            }
            Command::Check { manifest } => {
                check::run(manifest.load(None), &manifest.task_command()).await
            }
            Command::Task { manifest, name, request } => {
                task::run(&manifest.load(None)?, name, request).await
            }
        }
    });
    // A producer may still be waiting for a broker that is gone.
    runtime.shutdown_background();
    outcome
}
