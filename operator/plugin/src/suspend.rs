//! `suspend` and `resume`.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::{Outcome, cluster::Cluster, output::Format, pipeline, terminal};

#[derive(Args)]
pub struct Options {
    /// The pipeline.
    #[arg(value_parser = pipeline::name)]
    name: String,
    /// Prints the changed pipeline.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(cluster: &Cluster, options: &Options, suspend: bool) -> Result<Outcome> {
    let name = &options.name;
    let mut patched = pipeline::patch(cluster, name, json!({"suspend": suspend})).await?;
    patched.metadata.managed_fields = None;
    let (resource, done) =
        (pipeline::resource_name(name), if suspend { "suspended" } else { "resumed" });
    match options.output {
        Some(format) => format.print(&patched, [resource])?,
        None => terminal::print(&format!("{resource} {done}\n"))?,
    }
    if suspend {
        let resume = cluster.shell.kubectl(&cluster.namespace, &["outbox", "resume", name]);
        terminal::say(&format!("WAL piles up behind the slot until you run: {resume}"));
    }
    Ok(Outcome::Good)
}
