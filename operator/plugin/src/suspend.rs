//! `suspend` and `resume`.

use anyhow::Result;
use clap::Args;
use kube::api::{Patch, PatchParams};
use outbox_crds::OutboxPipeline;
use serde_json::json;

use crate::{
    Outcome,
    cluster::{self, Cluster},
    output::Format,
    pipeline, terminal,
};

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
    let (name, api) = (&options.name, cluster.api::<OutboxPipeline>(Some(&cluster.namespace)));
    let patch = Patch::Merge(json!({"spec": {"suspend": suspend}}));
    let parameters =
        PatchParams { field_manager: Some(cluster::NAME.into()), ..Default::default() };
    let patched = cluster.ask(api.patch(name, &parameters, &patch)).await;
    let mut patched = patched.map_err(|failure| pipeline::explain(failure, cluster, name))?;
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
