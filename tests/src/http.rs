//! Plain HTTP to the servers of a test.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The status code and the body.
pub async fn get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    let uri = format!("http://{address}{path}").parse()?;
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let exchange = async {
        let (head, body) = client.get(uri).await?.into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        Ok((head.status.as_u16(), body))
    };
    timeout(TIMEOUT, exchange).await.with_context(|| format!("no answer to GET {path}"))?
}
