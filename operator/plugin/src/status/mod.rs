//! `status`.
//!
//! ```text
//! API server ──▶ Observed ──▶ Diagnosis ──▶ one screen, a table, or JSON
//! ```
//!
//! Only the first arrow does I/O.

mod advice;
mod checks;
mod diagnosis;
mod observed;
mod screen;
#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use self::{
    diagnosis::{Diagnosis, Health},
    observed::Observed,
};
use crate::{
    Outcome,
    cluster::Cluster,
    output::Format,
    pipeline::{self, Pipeline},
    terminal,
};

#[derive(Args)]
pub struct Options {
    /// The pipeline. Default: the namespace's only one, or else a line for each.
    #[arg(value_parser = pipeline::name)]
    name: Option<String>,
    /// A line for each pipeline of every namespace.
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// With no NAME, json and yaml print a list of items.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(cluster: &Cluster, options: &Options) -> Result<Outcome> {
    let scope = (!options.all_namespaces).then_some(cluster.namespace.as_str());
    let pipelines = match &options.name {
        Some(name) => vec![Pipeline::get(cluster, name).await?],
        None => Pipeline::list(cluster, scope).await?,
    };
    let sights = Observed::gather(cluster, pipelines).await;
    let all =
        Vec::from_iter(sights.iter().map(|observed| Diagnosis::new(observed, &cluster.shell)));
    let names = all.iter().map(|one| pipeline::resource_name(&one.name));
    match (options.output, all.as_slice()) {
        (Some(format), [one]) if options.name.is_some() => format.print(one, names)?,
        (Some(format), _) => format.print(&json!({"items": all}), names)?,
        (None, []) => terminal::say(&match scope {
            Some(namespace) => {
                format!("The namespace {namespace} has no OutboxPipeline. -A looks in all.")
            }
            None => "The cluster has no OutboxPipeline.".into(),
        }),
        (None, [one]) if scope.is_some() => terminal::print(&screen::whole(one))?,
        (None, _) => {
            terminal::print(&screen::table(&all, scope.is_none()))?;
            if let Some(ill) = all.iter().find(|one| one.health != Health::Healthy) {
                let more = cluster.shell.kubectl(&ill.namespace, &["outbox", "status", &ill.name]);
                terminal::say(&format!("For a pipeline's cause and remedy, run: {more}"));
            }
        }
    }
    // Finding nothing, as in the wrong namespace, must not pass for health.
    Ok(all.iter().map(|one| one.health.outcome()).max().unwrap_or(Outcome::Unknown))
}
