//! The way to the OTLP collector, as the standard `OTEL_*` variables describe it.

use std::{
    env,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{SpanData, SpanExporter as _},
};
use outbox_http::{Client, Uri};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Collector {
    exporter: SpanExporter,
    transport: Arc<Transport>,
}

impl Collector {
    /// `None` unless an endpoint is given. No error quotes a value, which may hold a credential.
    pub fn from_environment(resource: impl FnOnce() -> Resource) -> Result<Option<Self>> {
        let is_off = variable("OTEL_SDK_DISABLED")
            .is_some_and(|it| it.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|it| !it.contains("otlp"));
        let Some((name, endpoint)) = setting("ENDPOINT").filter(|_| !is_off) else {
            return Ok(None);
        };
        let is_usable = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(|server| !server.as_str().contains('@'))
        };
        ensure!(
            endpoint.parse().is_ok_and(is_usable),
            "{name} must be an http or https URL with no user, such as http://collector:4318"
        );
        if let Some((name, protocol)) = setting("PROTOCOL") {
            ensure!(
                protocol == "http/protobuf",
                "{name} must be http/protobuf, which collectors serve on port 4318"
            );
        }
        let millis = setting("TIMEOUT").and_then(|(_, millis)| millis.parse().ok());
        let client = Client::new(millis.map_or(DEFAULT_TIMEOUT, Duration::from_millis))?;
        let transport = Arc::new(Transport { client, trouble: Mutex::default() });
        let builder =
            SpanExporter::builder().with_http().with_shared_http_client(transport.clone());
        let mut exporter = builder
            .build()
            .map_err(|_| anyhow!("the OTEL_EXPORTER_OTLP variables are unusable"))?;
        exporter.set_resource(&resource());
        Ok(Some(Self { exporter, transport }))
    }

    /// Tries a few times. The error is for the log.
    pub async fn send(&self, spans: Vec<SpanData>) -> Result<(), String> {
        let outcome = self.exporter.export(spans).await;
        let trouble = self.transport.trouble.lock().unwrap_or_else(PoisonError::into_inner).take();
        outcome.map_err(|error| trouble.unwrap_or_else(|| error.to_string()))
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The name and value of the variable for traces, or else of the one for all signals.
fn setting(what: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{what}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

#[derive(Debug)]
struct Transport {
    client: Client,
    /// Why the last request got no answer, which the exporter does not pass on.
    trouble: Mutex<Option<String>>,
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let answer = self.client.send(request).await;
        *self.trouble.lock().unwrap_or_else(PoisonError::into_inner) =
            answer.as_ref().err().map(|error| format!("{error:#}"));
        Ok(answer?)
    }
}
