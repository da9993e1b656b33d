//! `outbox-relay run`.

use std::{
    env,
    future::pending,
    net::SocketAddr,
    process::{self, ExitCode},
    rc::Rc,
    time::Duration,
};

use anyhow::Context;
use outbox_engine::{Identity, Relay};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{
    config::Config,
    environment::Production,
    http, identity, maintenance,
    telemetry::{Exporter, Metrics},
};

/// How long a stop may take. What is not acknowledged by then is sent again by the next leader.
const GRACE: Duration = Duration::from_secs(20);

pub async fn run(
    config: Config,
    task_command: String,
    listen: Option<SocketAddr>,
    provision: bool,
) -> anyhow::Result<ExitCode> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (config, maintenance_requested) = (Rc::new(config), Rc::new(Notify::new()));
    let pipeline = &config.pipeline;
    let listener = match listen {
        Some(address) => Some(
            outbox_http::listen(address)
                .await
                .with_context(|| format!("cannot listen on {address}; give another --listen"))?,
        ),
        None => None,
    };
    tracing::info!(pipeline = %pipeline.owner, slot = pipeline.slot.as_str(), "starting");
    let name = env::var("POD_NAME").unwrap_or_else(|_| format!("pid {}", process::id()));
    let (exporter, tracer) = Exporter::start(&pipeline.owner, &name).unzip();
    let environment = Production {
        config: config.clone(),
        tracer,
        maintenance_requested: maintenance_requested.clone(),
    };
    let identity = Identity { name, revision: config.revision.clone(), task_command };
    let relay = Relay::new(environment, pipeline.clone(), identity);
    if let Some(listener) = listener {
        tokio::spawn(http::serve(
            listener,
            relay.status().clone(),
            Metrics::new(&pipeline.owner, relay.stats()),
        ));
    }
    let maintain = async {
        match provision {
            true => maintenance::run(&config, relay.status(), &maintenance_requested).await,
            false => pending().await,
        }
    };
    let overdue = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        relay.stop();
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        () = relay.run() => {}
        never = maintain => match never {},
        never = identity::report(&config, relay.status()) => match never {},
        () = overdue => tracing::warn!("could not drain in time; the next leader may repeat events"),
    }
    drop(relay);
    if let Some(exporter) = exporter {
        exporter.finish().await;
    }
    Ok(ExitCode::SUCCESS)
}
