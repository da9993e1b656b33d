//! `outbox-relay run`.

use std::{
    cell::Cell,
    env,
    future::pending,
    net::SocketAddr,
    process::{self, ExitCode},
    time::Duration,
};

use anyhow::Context;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Notify,
};
use tokio_util::sync::CancellationToken;

use crate::{
    board::Board,
    config::Config,
    http, maintenance,
    replica::Replica,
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
    let board = Board::new(&config.revision);
    let metrics = Metrics::new(&config.pipeline.owner);
    if let Some(address) = listen {
        let listener = TcpListener::bind(address).await;
        let listener = listener
            .with_context(|| format!("cannot listen on {address}; give another --listen"))?;
        tokio::spawn(http::serve(listener, board.clone(), metrics.clone()));
    }
    tracing::info!(pipeline = %config.pipeline.owner, slot = config.pipeline.slot.as_str(), "starting");
    let name = env::var("POD_NAME").unwrap_or_else(|_| format!("pid {}", process::id()));
    let (exporter, tracer) = Exporter::start(&config.pipeline.owner, &name).unzip();
    let replica = Replica {
        config,
        board,
        metrics,
        tracer,
        name,
        task_command,
        stop: CancellationToken::new(),
        survey_wanted: Notify::new(),
        frontier: Cell::new(None),
        standby_wait: Cell::new(None),
    };
    let maintain = async {
        match provision {
            true => maintenance::run(&replica.config, &replica.board, &replica.survey_wanted).await,
            false => pending().await,
        }
    };
    let overdue = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        replica.stop.cancel();
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        () = replica.run() => {}
        never = maintain => match never {},
        () = overdue => tracing::warn!("could not drain in time; the next leader may repeat events"),
    }
    drop(replica);
    if let Some(exporter) = exporter {
        exporter.finish().await;
    }
    Ok(ExitCode::SUCCESS)
}
