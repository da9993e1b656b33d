//! The controller of `OutboxPipeline` and `OutboxTask`.
//!
//! ```text
//!            ┌─▶ Secrets ──▶ database: inspect, finalizer, maintain ─┐
//! pipeline ──┼─▶ children: ConfigMap, Deployment, disruption budget ─┼─▶ status, Events
//!            └─▶ the relay's Pods, when its row says too little ─────┘
//! ```
//!
//! No event passes through the operator, and it may be killed at any point: relays stream without it,
//! and every reconcile starts from what it observes.

mod conditions;
mod database;
mod election;
mod events;
mod identity;
mod metrics;
mod pipeline;
mod reconcile;
mod settings;
mod sources;
mod task;
mod watch;

use std::{future::ready, sync::Arc};

use anyhow::{Context, Result, bail};
use axum::{Router, routing::get};
use futures::future::select_all;
use kube::{Client, Config};
use tokio::signal::unix::{SignalKind, signal};

pub use crate::settings::Settings;
use crate::{
    database::Databases, election::Election, events::Events, identity::Identities, metrics::Metrics,
};

/// The field manager, the reporter of Events, and the `application_name` in PostgreSQL.
const NAME: &str = "outbox-operator";

/// What every reconcile shares.
struct Operator {
    client: Client,
    settings: Settings,
    databases: Databases,
    events: Events,
    identities: Identities,
    metrics: Arc<Metrics>,
}

/// Runs until a signal asks it to stop, and fails if it can no longer be sure that it leads.
pub async fn run(settings: Settings) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let config = Config::infer().await.context("no Kubernetes cluster is configured")?;
    let client =
        Client::try_from(config.clone()).context("the Kubernetes configuration is unusable")?;
    let identities = Identities::new(&client, &config);
    let election = Election::new(&client, &settings);
    let events = Events::new(&client, &settings.identity);
    let (databases, metrics) = (Databases::default(), Arc::default());
    let operator = Arc::new(Operator { client, settings, databases, events, identities, metrics });
    let outcome = tokio::select! {
        outcome = serve(&operator, election.as_ref()) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    };
    if let (Ok(()), Some(election)) = (&outcome, &election) {
        election.resign().await;
    }
    outcome
}

async fn serve(operator: &Arc<Operator>, election: Option<&Election>) -> Result<()> {
    let scopes = operator.settings.scopes();
    for scope in &scopes {
        watch::require_definitions(&operator.client, *scope).await?;
    }
    let address = operator.settings.listen;
    let listener = outbox_http::listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    // A replica that stands by is ready too, or a rollout would never finish.
    let probes = Router::new().route("/healthz", get("ok")).route("/readyz", get("ok"));
    let metrics = operator.metrics.clone();
    let routes = probes.route("/metrics", get(move || ready(metrics.respond())));
    let control = async {
        // A replica that stops leading ends, so nothing sets this back.
        operator.metrics.leader.set(1);
        select_all(scopes.iter().map(|scope| Box::pin(watch::run(operator, *scope)))).await;
        bail!("a watch has ended")
    };
    let lead = async {
        match election {
            Some(election) => election.lead(control).await,
            None => control.await,
        }
    };
    tokio::select! {
        outcome = axum::serve(listener, routes).into_future() => Ok(outcome?),
        outcome = lead => outcome,
    }
}
