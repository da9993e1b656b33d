//! `detach` and `attach`. Each sets `spec.detached`, and waits until the database may be changed, or is streamed again.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{ArgAction, Args};
use outbox_crds::{Reason, spec::PipelineSpec, status::ConditionType};
use serde_json::json;

use crate::{
    Outcome,
    cluster::Cluster,
    pipeline::{self, Pipeline},
    task::{self, Request},
    terminal,
};

const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// The pipeline.
    #[arg(value_parser = pipeline::name)]
    name: String,
    /// Shows the progress until it is done, and exits by the outcome.
    #[arg(
        long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true,
        default_value = "true", default_missing_value = "true"
    )]
    wait: bool,
    /// Stops waiting after this long, such as 10m. The work goes on.
    #[arg(long, value_name = "DURATION")]
    timeout: Option<outbox_crds::Duration>,
}

fn has_messages(PipelineSpec { outbox, .. }: &PipelineSpec) -> bool {
    outbox.message_prefix.is_some() || outbox.message_prefixes.is_some()
}

pub async fn detach(cluster: &Cluster, options: &Options) -> Result<Outcome> {
    let name = &options.name;
    let pipeline = Pipeline::from(pipeline::patch(cluster, name, json!({"detached": true})).await?);
    if pipeline.spec.as_ref().is_some_and(has_messages) {
        terminal::say("A logical message that is emitted while the pipeline is detached is lost.");
    }
    let outcome = follow(cluster, options, "detached", |it| it.status.is_detached()).await?;
    if outcome == Outcome::Good && options.wait {
        let attach = cluster.shell.kubectl(&cluster.namespace, &["outbox", "attach", name]);
        terminal::say(&format!("When the database is ready, run: {attach}"));
    }
    Ok(outcome)
}

pub async fn attach(cluster: &Cluster, options: &Options, yes: bool) -> Result<Outcome> {
    let name = &options.name;
    let before = Pipeline::get(cluster, name).await?;
    let spec = before.spec.as_ref();
    let awaits =
        |it: &Pipeline| it.status.gap.clone().filter(|gap| gap.awaits_confirmation == Some(true));
    let asks =
        spec.is_some_and(|spec| has_messages(spec) && spec.detached) || awaits(&before).is_some();
    let confirm = || {
        terminal::say(
            "An event that left no row while the pipeline was detached is lost: a logical message, or a row that was deleted again.",
        );
        task::confirm_by_name(name, "confirm that there was none")
    };
    if asks && !yes {
        confirm()?;
    }
    pipeline::patch(cluster, name, json!({"detached": false})).await?;
    let is_ready = |it: &Pipeline| it.holds(ConditionType::Ready);
    if options.wait {
        let pipeline =
            match wait(cluster, options, |it| is_ready(it) || awaits(it).is_some(), None).await? {
                Ok(pipeline) => pipeline,
                unfinished => return conclude(cluster, options, "attached", unfinished),
            };
        if let Some(gap) = awaits(&pipeline) {
            if !asks && !yes {
                confirm()?;
            }
            let has_table = spec
                .is_some_and(|spec| spec.outbox.table.is_some() || spec.outbox.tables.is_some());
            let request = Request::confirmation(name, &gap.id, has_table, options.timeout);
            let outcome = task::run(cluster, &request).await?;
            if outcome != Outcome::Good {
                return Ok(outcome);
            }
            return conclude(
                cluster,
                options,
                "attached",
                wait(cluster, options, is_ready, Some(&gap.id)).await?,
            );
        }
    }
    follow(cluster, options, "attached", is_ready).await
}

async fn follow(
    cluster: &Cluster,
    options: &Options,
    done: &str,
    is_done: impl Fn(&Pipeline) -> bool,
) -> Result<Outcome> {
    if !options.wait {
        terminal::print(&format!("{} patched\n", pipeline::resource_name(&options.name)))?;
        return Ok(Outcome::Good);
    }
    conclude(cluster, options, done, wait(cluster, options, is_done, None).await?)
}

fn conclude(
    cluster: &Cluster,
    options: &Options,
    done: &str,
    end: Result<Pipeline, Outcome>,
) -> Result<Outcome> {
    let name = &options.name;
    match end {
        Ok(_) => terminal::print(&format!("{} {done}\n", pipeline::resource_name(name)))
            .map(|()| Outcome::Good),
        Err(outcome) => {
            let status = cluster.shell.kubectl(&cluster.namespace, &["outbox", "status", name]);
            terminal::say(&format!("{name} is not {done} yet. See: {status}"));
            Ok(outcome)
        }
    }
}

/// Gives the pipeline once it `is_done`, or else why the wait has ended. Status may still show the `closed` gap.
async fn wait(
    cluster: &Cluster,
    options: &Options,
    is_done: impl Fn(&Pipeline) -> bool,
    closed: Option<&str>,
) -> Result<Result<Pipeline, Outcome>> {
    let (began, mut shown) = (Instant::now(), String::new());
    loop {
        let pipeline = Pipeline::get(cluster, &options.name).await?;
        let is_current = pipeline.status.observed_generation == pipeline.generation
            && pipeline.status.gap.as_ref().is_none_or(|gap| Some(gap.id.as_str()) != closed);
        if let Some(ready) = pipeline.condition(ConditionType::Ready).filter(|_| is_current) {
            if is_done(&pipeline) {
                return Ok(Ok(pipeline));
            }
            let line = format!("{}: {}", ready.reason, ready.message);
            if line != shown {
                terminal::say(&line);
                shown = line;
            }
            if pipeline.holds(ConditionType::Stalled)
                || pipeline::reason(ready) == Reason::Suspended
            {
                return Ok(Err(Outcome::Bad));
            }
        }
        if options.timeout.is_some_and(|timeout| began.elapsed() >= timeout.get()) {
            return Ok(Err(Outcome::Unknown));
        }
        tokio::time::sleep(POLL).await;
    }
}
