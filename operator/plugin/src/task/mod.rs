//! The commands that create an `OutboxTask`, and follow it to its end.

mod follow;
mod request;

use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use kube::{
    Resource,
    api::{DynamicObject, PostParams},
};
use outbox_crds::OutboxTask;
use serde_json::json;

use self::request::DryRun;
pub use self::{follow::progress, request::Request};
use crate::{
    Outcome,
    cluster::{self, Cluster},
    pipeline::Pipeline,
    terminal,
};

pub async fn run(cluster: &Cluster, request: &Request) -> Result<Outcome> {
    let (options, now) = (request.options(), Timestamp::now());
    // A manifest for Git can be written with no cluster at hand, unless an id must be found.
    let pipeline = match options.dry_run == DryRun::Client && !request.needs_status() {
        true => None,
        false => Some(Pipeline::get(cluster, &options.pipeline).await?),
    };
    let gap = pipeline.as_ref().and_then(|pipeline| pipeline.status.gap.as_ref());
    let shown = match request {
        Request::Park { .. } => pipeline.as_ref().and_then(|it| it.status.bad_event.as_deref()),
        _ => gap.map(|gap| gap.id.as_str()),
    };
    let spec = request.spec(shown, now)?;
    if let (Request::AcceptGap { yes: false, .. }, DryRun::None) = (request, options.dry_run) {
        let named = gap.filter(|gap| spec["acceptGap"]["gap"] == gap.id);
        confirm(&cluster.namespace, &options.pipeline, named.map(|gap| gap.cause.as_str()))?;
    }

    let name = request.name(now);
    let mut task: DynamicObject = serde_json::from_value(json!({
        "apiVersion": OutboxTask::api_version(&()),
        "kind": OutboxTask::kind(&()),
        "metadata": {"name": name, "namespace": cluster.namespace},
        "spec": spec,
    }))?;
    let mut done = "created";
    if options.dry_run != DryRun::Client {
        (task, done) = create(cluster, &name, &task, options.dry_run == DryRun::Server).await?;
    }
    let resource = format!("outboxtask.outbox-operator.io/{name}");
    if options.output.is_none() {
        terminal::print(&format!("{resource} {done}{}\n", options.dry_run.suffix()))?;
    }
    let mut outcome = Outcome::Good;
    if options.wait && options.dry_run == DryRun::None {
        outcome = follow::to_end(cluster, &mut task, options).await;
    }
    if let Some(format) = options.output {
        task.metadata.managed_fields = None;
        format.print(&task, [resource])?;
    }
    Ok(outcome)
}

/// The same task under the same name is taken up again, as after an interrupt.
async fn create(
    cluster: &Cluster,
    name: &str,
    task: &DynamicObject,
    dry_run: bool,
) -> Result<(DynamicObject, &'static str)> {
    let api = cluster.api::<OutboxTask>(Some(&cluster.namespace));
    let parameters = PostParams { dry_run, field_manager: Some(cluster::NAME.into()) };
    match cluster.ask(api.create(&parameters, task)).await {
        Ok(created) => Ok((created, "created")),
        Err(failure) if failure.code == Some(409) => {
            let existing = cluster.ask(api.get(name)).await?;
            ensure!(
                existing.data["spec"] == task.data["spec"],
                "the OutboxTask {name} exists and asks for something else. Give another --name."
            );
            Ok((existing, "unchanged"))
        }
        Err(failure) => Err(failure.into()),
    }
}

fn confirm(namespace: &str, pipeline: &str, cause: Option<&str>) -> Result<()> {
    if let Some(cause) = cause {
        terminal::say(&format!("{namespace}/{pipeline} may lack events, because {cause}."));
    }
    terminal::say(
        "accept-gap gives up every event that the slot no longer holds. recover sends those that the table still has.",
    );
    confirm_by_name(pipeline, "give those events up")
}

/// `purpose` follows the word "To".
pub fn confirm_by_name(pipeline: &str, purpose: &str) -> Result<()> {
    if !stdin().is_terminal() {
        bail!("nothing was done. To {purpose}, add --yes.");
    }
    terminal::say(&format!("To {purpose}, type {pipeline} and press Enter:"));
    let mut answer = String::new();
    stdin().read_line(&mut answer).context("cannot read the answer")?;
    ensure!(
        answer.trim() == pipeline,
        "nothing was done, because that is not the pipeline's name."
    );
    Ok(())
}
