//! `make torture`. It tortures the `outbox-relay` that lies beside it, and prints the counts.

use anyhow::Result;
use clap::Parser;
use outbox_crds::spec::Guarantee;
use outbox_tests::torture::{Faults, Torture, table};
use outbox_tests::{NEWEST_POSTGRES, hide_logs};

#[derive(Parser)]
struct Cli {
    /// Unset: a random one.
    #[arg(long)]
    seed: Option<u64>,
    /// How many faults under each guarantee.
    #[arg(long, default_value_t = 200)]
    faults: usize,
    #[arg(long, value_parser = guarantee, default_values = ["AtLeastOnce", "ExactlyOnce"])]
    guarantee: Vec<Guarantee>,
    /// The major version of PostgreSQL.
    #[arg(long, default_value_t = NEWEST_POSTGRES)]
    postgres: u32,
}

fn guarantee(name: &str) -> serde_json::Result<Guarantee> {
    serde_json::from_value(name.into())
}

#[tokio::main]
async fn main() -> Result<()> {
    let Cli { seed, faults, guarantee: guarantees, postgres } = Cli::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    hide_logs();
    let (mut tallies, mut outcome) = (Vec::new(), Ok(()));
    for guarantee in guarantees {
        let torture = Torture { seed, faults: Faults::Dealt(faults), guarantee, postgres };
        eprintln!("== {torture:?}");
        outcome = torture.run().await.map(|tally| tallies.push(tally));
        if outcome.is_err() {
            break;
        }
    }
    if !tallies.is_empty() {
        print!("{}", table(&tallies));
    }
    outcome
}
