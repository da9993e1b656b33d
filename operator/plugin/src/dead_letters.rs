//! `dead-letters`, from the list that the operator keeps in status.

use anyhow::{Result, bail};
use clap::Args;
use outbox_crds::status::DeadLetter;
use serde_json::json;

use crate::{
    Outcome,
    cluster::Cluster,
    operator::Operator,
    output::Format,
    pipeline::{self, Pipeline},
    terminal,
};

#[derive(Args)]
pub struct Options {
    /// The pipeline. Default: the namespace's only one.
    #[arg(value_parser = pipeline::name)]
    name: Option<String>,
    /// name prints the ids alone.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(cluster: &Cluster, options: &Options) -> Result<Outcome> {
    let pipeline = match &options.name {
        Some(name) => Pipeline::get(cluster, name).await?,
        None => only(cluster).await?,
    };
    let status = &pipeline.status;
    let (letters, total) = (&status.recent_dead_letters, status.dead_letters.unwrap_or_default());
    match options.output {
        Some(format) => format.print(
            &json!({"total": total, "items": letters}),
            letters.iter().filter_map(|letter| letter.id.clone()),
        )?,
        None if total == 0 => terminal::say(&format!("{} lists no dead letters.", pipeline.name)),
        None => terminal::print(&table(letters))?,
    }
    if usize::try_from(total).is_ok_and(|total| total > letters.len()) {
        terminal::say(&format!(
            "These are the newest {} of {}. The table dead_letters in the database has them all.",
            letters.len(),
            count(total)
        ));
    }
    let doubt = match Operator::probe(cluster, status.operator_lease.as_ref()).await {
        Operator::Running(_) if pipeline.is_surveyed() => return Ok(Outcome::Good),
        Operator::Running(_) => "the operator cannot read the pipeline's row",
        Operator::Down(_) => "the operator is not running",
        Operator::Hidden | Operator::Unverified(_) => "it is not known whether the operator runs",
    };
    let status = cluster.shell.kubectl(&pipeline.namespace, &["outbox", "status", &pipeline.name]);
    terminal::say(&format!("This may be out of date, because {doubt}. See: {status}"));
    Ok(Outcome::Unknown)
}

/// The operator stops counting at 10,000.
pub fn count(total: i64) -> String {
    if total >= 10_000 { format!("{total} or more") } else { total.to_string() }
}

async fn only(cluster: &Cluster) -> Result<Pipeline> {
    let namespace = &cluster.namespace;
    match <[Pipeline; 1]>::try_from(Pipeline::list(cluster, Some(namespace)).await?) {
        Ok([only]) => Ok(only),
        Err(none) if none.is_empty() => bail!("the namespace {namespace} has no OutboxPipeline."),
        Err(several) => {
            let names = Vec::from_iter(several.into_iter().map(|pipeline| pipeline.name));
            bail!("name one of the pipelines in {namespace}: {}", names.join(", "))
        }
    }
}

fn table(letters: &[DeadLetter]) -> String {
    let rows = letters.iter().map(|DeadLetter { id, parked_at, reason }| {
        // The id has a column of its own.
        let why =
            id.as_ref().and_then(|id| reason.strip_prefix(&format!("the event with id {id:?}")));
        let why = why.map_or(reason.clone(), |why| format!("it{why}"));
        vec![id.clone().unwrap_or("<none>".into()), parked_at.clone(), why]
    });
    let heading = ["ID", "PARKED", "REASON"].map(String::from).to_vec();
    terminal::table([heading].into_iter().chain(rows))
}
