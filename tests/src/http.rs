//! Plain HTTP to the servers of a test.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Full};
use hyper::{Request, body::Bytes};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The status code and the body.
pub async fn get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    send(Request::get(format!("http://{address}{path}")).body(Full::default())?).await
}

pub async fn post(address: SocketAddr, path: &str, body: &Value) -> Result<(u16, String)> {
    let request =
        Request::post(format!("http://{address}{path}")).header("content-type", "application/json");
    send(request.body(body.to_string().into())?).await
}

async fn send(request: Request<Full<Bytes>>) -> Result<(u16, String)> {
    let what = format!("{} {}", request.method(), request.uri().path());
    let client = Client::builder(TokioExecutor::new()).build_http();
    let exchange = async {
        let (head, body) = client.request(request).await?.into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        Ok((head.status.as_u16(), body))
    };
    timeout(TIMEOUT, exchange).await.with_context(|| format!("no answer to {what}"))?
}
