//! The probes, `/status` and `/metrics`.

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use outbox_crds::status::Role;
use outbox_engine::SharedStatus;
use tokio::net::TcpListener;

use crate::telemetry::Metrics;

/// A halted relay is alive and ready: a restart would mend nothing, and its replacement must be let in.
pub async fn serve(
    listener: TcpListener,
    shared: SharedStatus,
    metrics: Metrics,
) -> std::io::Result<()> {
    let ready = async |State(shared): State<SharedStatus>| match shared.get() {
        status if status.role == Role::Starting => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.activity.detail))
        }
        _ => (StatusCode::OK, "ok\n".into()),
    };
    let scrape = move |State(shared): State<SharedStatus>| {
        let page = metrics.encode(shared.get().role == Role::Leader);
        let answer = page.map(|page| ([(CONTENT_TYPE, Metrics::CONTENT_TYPE)], page));
        std::future::ready(answer.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR))
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/status", get(async |State(shared): State<SharedStatus>| Json(shared.get())));
    axum::serve(listener, routes.with_state(shared)).await
}
