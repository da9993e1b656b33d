//! HTTP/1.1 over OpenSSL. The usual clients bring HTTP/2 or a second TLS library.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response};
use hyper_openssl::client::legacy::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use openssl::{
    pkey::PKey,
    ssl::{SslConnector, SslConnectorBuilder, SslMethod},
    x509::{X509, store::X509StoreBuilder},
};

const MAX_ANSWER_BYTES: usize = 64 << 10;

/// Whom a client trusts, and who it is. All is in PEM.
#[derive(Clone, Copy, Default)]
pub struct Trust<'a> {
    /// They take the place of the system's.
    pub roots: Option<&'a str>,
    pub ignores_host_name: bool,
    /// A certificate chain and its key.
    pub identity: Option<(&'a str, &'a str)>,
}

/// Follows no redirect.
#[derive(Clone, Debug)]
pub struct Client {
    inner: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    timeout: Duration,
    max_answer_bytes: usize,
}

impl Client {
    /// Trusts the system's roots.
    pub fn new(timeout: Duration) -> Result<Self> {
        Self::trusting(Trust::default(), timeout)
    }

    pub fn trusting(trust: Trust<'_>, timeout: Duration) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let mut tls = HttpsConnector::with_connector(tcp, connector(trust)?)?;
        if trust.ignores_host_name {
            tls.set_callback(|connection, _| {
                connection.set_verify_hostname(false);
                Ok(())
            });
        }
        let inner = legacy::Client::builder(TokioExecutor::new()).build(tls);
        Ok(Self { inner, timeout, max_answer_bytes: MAX_ANSWER_BYTES })
    }

    pub fn with_max_answer(self, max_answer_bytes: usize) -> Self {
        Self { max_answer_bytes, ..self }
    }

    /// Gives the whole answer, whatever its status.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let exchange = async {
            let (head, body) = self.inner.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, self.max_answer_bytes).collect().await;
            Ok(Response::from_parts(head, body.map_err(anyhow::Error::from_boxed)?.to_bytes()))
        };
        tokio::time::timeout(self.timeout, exchange).await.context("there was no answer")?
    }
}

fn connector(trust: Trust<'_>) -> Result<SslConnectorBuilder> {
    let mut builder = SslConnector::builder(SslMethod::tls())?;
    if let Some(roots) = trust.roots {
        let mut store = X509StoreBuilder::new()?;
        certificates(roots)?.into_iter().try_for_each(|root| store.add_cert(root))?;
        builder.set_cert_store(store.build());
    }
    if let Some((chain, key)) = trust.identity {
        let mut chain = certificates(chain)?.into_iter();
        chain.next().iter().try_for_each(|own| builder.set_certificate(own))?;
        chain.try_for_each(|issuer| builder.add_extra_chain_cert(issuer))?;
        // With no passphrase given, OpenSSL would ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(key.as_bytes(), b"");
        let key = key.context("the key is encrypted, or no PEM")?;
        let fits = builder.set_private_key(&key).and_then(|()| builder.check_private_key());
        fits.context("the key is not that of the certificate")?;
    }
    Ok(builder)
}

fn certificates(pem: &str) -> Result<Vec<X509>> {
    let all = X509::stack_from_pem(pem.as_bytes()).unwrap_or_default();
    ensure!(!all.is_empty(), "there is no certificate in PEM");
    Ok(all)
}
