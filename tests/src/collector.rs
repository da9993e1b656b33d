//! A receiver of OTLP over HTTP, which decodes it with OpenTelemetry's own definitions.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use axum::{Router, body::Bytes, http::HeaderMap, http::StatusCode, routing::post};
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslAcceptor, SslMethod};
use openssl::x509::X509;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value::Value};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_openssl::SslStream;

use crate::{DEADLINE, Identity, Port, eventually};

#[derive(Clone, Debug)]
pub struct Received {
    pub span: Span,
    pub resource: Vec<KeyValue>,
    /// Of the request that brought it.
    pub headers: HeaderMap,
}

impl Received {
    /// An attribute of the span or its resource, if it is text or an integer.
    pub fn attribute(&self, key: &str) -> Option<String> {
        let found = self.span.attributes.iter().chain(&self.resource).find(|it| it.key == key)?;
        match found.value.as_ref()?.value.as_ref()? {
            Value::StringValue(text) => Some(text.clone()),
            Value::IntValue(number) => Some(number.to_string()),
            _ => None,
        }
    }
}

/// Stops when dropped.
#[derive(Debug)]
pub struct Collector {
    port: Port,
    received: Arc<Mutex<Vec<Received>>>,
    tasks: JoinSet<Result<()>>,
}

impl Collector {
    pub async fn start() -> Result<Self> {
        let (port, received) = (Port::reserve()?, Arc::<Mutex<Vec<Received>>>::default());
        let store = received.clone();
        let take = move |headers: HeaderMap, body: Bytes| async move {
            let Ok(request) = ExportTraceServiceRequest::decode(body) else {
                return StatusCode::BAD_REQUEST;
            };
            let mut store = store.lock().unwrap_or_else(PoisonError::into_inner);
            for group in request.resource_spans {
                let resource = group.resource.unwrap_or_default().attributes;
                for span in group.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                    store.push(Received {
                        span,
                        resource: resource.clone(),
                        headers: headers.clone(),
                    });
                }
            }
            StatusCode::OK
        };
        let (listener, mut tasks) = (TcpListener::bind(port.address()).await?, JoinSet::new());
        let routes = Router::new().route("/v1/traces", post(take));
        tasks.spawn(async { Ok(axum::serve(listener, routes).await?) });
        Ok(Self { port, received, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Serves HTTPS too, at the port that it returns.
    pub async fn secure(&mut self, identity: &Identity) -> Result<Port> {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
        tls.set_certificate(X509::from_pem(identity.certificate.as_bytes())?.as_ref())?;
        tls.set_private_key(PKey::private_key_from_pem(identity.key.as_bytes())?.as_ref())?;
        let (tls, port, plain) = (tls.build(), Port::reserve()?, self.address());
        let listener = TcpListener::bind(port.address()).await?;
        self.tasks.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (tcp, _) = listener.accept().await?;
                let mut outer = SslStream::new(Ssl::new(tls.context())?, tcp)?;
                connections.spawn(async move {
                    Pin::new(&mut outer).accept().await?;
                    let mut inner = TcpStream::connect(plain).await?;
                    anyhow::Ok(tokio::io::copy_bidirectional(&mut outer, &mut inner).await?)
                });
            }
        });
        Ok(port)
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Waits until it has at least `count` spans, and returns all.
    pub async fn wait_for(&self, count: usize) -> Result<Vec<Received>> {
        eventually(&format!("the collector has {count} spans"), DEADLINE, || async {
            let received = self.received();
            ensure!(received.len() >= count, "it has {}", received.len());
            Ok(received)
        })
        .await
    }
}
