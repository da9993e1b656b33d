//! The benchmark. docs/performance.md has its method, and gets its figures from here.

mod back_pressure;
mod bad_events;
mod chart;
mod churn;
mod costs;
mod drain;
mod figures;
mod gauges;
mod handover;
mod latency;
mod network;
mod operator;
mod page;
mod query;
mod readers;
mod recovery;
mod rig;
mod standby;
mod targets;
mod tenants;
mod verify;
mod wal;
mod writers;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use outbox_tests::{Kafka, hide_logs, tools};

use crate::{figures::Figures, network::Network, rig::Bench};

#[derive(Parser)]
struct Cli {
    /// Unset: all but `churn` and `verify-large`, which take long, and `operator`, which runs inside `outbox-dev node`.
    parts: Vec<Part>,
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The size of a backlog.
    #[arg(long, default_value_t = 300_000)]
    events: u32,
    /// Measures only the subjects whose names match this regular expression, and records nothing.
    #[arg(long)]
    only: Option<regex::Regex>,
    /// Drains only in the cases whose names match this regular expression.
    #[arg(long, requires = "only")]
    case: Option<regex::Regex>,
    /// The rows in a transaction of each backlog that is drained.
    #[arg(long, requires = "only", default_values_t = [100, 1])]
    rows: Vec<u32>,
    /// JSON that is merged into the relay's spec, to try a setting.
    #[arg(long, requires = "only", value_parser = |text: &str| text.parse::<serde_json::Value>())]
    spec: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Drain,
    Scale,
    Schemas,
    Latency,
    Start,
    Costs,
    Standby,
    Handover,
    Recovery,
    Verify,
    /// Ten million events.
    VerifyLarge,
    Query,
    Wal,
    BackPressure,
    BadEvents,
    Tenants,
    /// Takes an hour.
    Churn,
    Operator,
    /// Measures nothing, and writes the page from the recorded figures.
    Page,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Cli { mut parts, runs, events, only, case, rows, spec } = Cli::parse();
    ensure!(
        !cfg!(debug_assertions) || only.is_some(),
        "figures come from a release build; run `make bench`"
    );
    if parts.is_empty() {
        parts = Part::value_variants().to_vec();
        parts.retain(|part| ![Part::Churn, Part::VerifyLarge, Part::Operator].contains(part));
    }
    if parts == [Part::Page] {
        return page::write(&Figures::load()?);
    }
    let mut network = None;
    if parts != [Part::Operator] {
        network::enter().await?;
        network = Some(Network::start().await?);
    }
    hide_logs();
    tools::use_server_jvm();
    let (kafka, tls) = Kafka::with_tls().await?;
    let spec = spec.unwrap_or(serde_json::json!({}));
    let authority = tempfile::NamedTempFile::new()?;
    std::fs::write(&authority, tls.authority.certificate()?)?;
    let bench = Bench {
        kafka,
        tls,
        authority,
        network,
        runs,
        events,
        only,
        case,
        rows,
        spec,
        figures: Figures::default().into(),
    };
    for part in parts {
        eprintln!("== {part:?}, at {:.0}", jiff::Timestamp::now());
        match part {
            Part::Drain => drain::compare(&bench).await?,
            Part::Scale => drain::scale(&bench).await?,
            Part::Schemas => drain::encoded(&bench).await?,
            Part::Latency => latency::compare(&bench).await?,
            Part::Start => handover::start(&bench).await?,
            Part::Costs => costs::measure(&bench).await?,
            Part::Standby => standby::measure(&bench).await?,
            Part::Handover => handover::measure(&bench).await?,
            Part::Recovery => recovery::measure(&bench).await?,
            Part::Verify => verify::measure(&bench, 1, runs).await?,
            Part::VerifyLarge => verify::measure(&bench, 10, 1).await?,
            Part::Query => query::measure(&bench).await?,
            Part::Wal => wal::measure(&bench).await?,
            Part::BackPressure => back_pressure::measure(&bench).await?,
            Part::BadEvents => bad_events::measure(&bench).await?,
            Part::Tenants => tenants::measure(&bench).await?,
            Part::Churn => churn::measure(&bench).await?,
            Part::Operator => operator::measure(&bench).await?,
            Part::Page => {}
        }
        if bench.only.is_none() {
            page::write(&bench.figures.take().save()?)?;
        }
    }
    Ok(())
}
