//! HTTP/1.1 over OpenSSL. The usual clients bring HTTP/2 or a second TLS library.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response};
use hyper_openssl::client::legacy::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use openssl::ssl::{SslConnector, SslMethod};

const MAX_ANSWER_BYTES: usize = 64 << 10;

/// Trusts the system's roots, and follows no redirect.
#[derive(Clone, Debug)]
pub struct Client {
    inner: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    timeout: Duration,
}

impl Client {
    pub fn new(timeout: Duration) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let tls = HttpsConnector::with_connector(tcp, SslConnector::builder(SslMethod::tls())?)?;
        Ok(Self { inner: legacy::Client::builder(TokioExecutor::new()).build(tls), timeout })
    }

    /// Gives the whole answer, whatever its status.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let exchange = async {
            let (head, body) = self.inner.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
            Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
        };
        tokio::time::timeout(self.timeout, exchange).await.context("there was no answer")?
    }
}
