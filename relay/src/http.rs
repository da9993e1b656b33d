//! The probes and `/status`.

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use outbox_crds::status::Role;
use tokio::net::TcpListener;

use crate::board::Board;

/// A halted relay is alive and ready: a restart would mend nothing, and its replacement must be let in.
pub async fn serve(listener: TcpListener, board: Board) -> std::io::Result<()> {
    let ready = async |State(board): State<Board>| match board.status() {
        status if status.role == Role::Starting => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.activity.detail))
        }
        _ => (StatusCode::OK, "ok\n".into()),
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/status", get(async |State(board): State<Board>| Json(board.status())));
    axum::serve(listener, routes.with_state(board)).await
}
