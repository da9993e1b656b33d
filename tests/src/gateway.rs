//! HTTPS and a login in front of a plain server, as a managed schema registry has them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslAcceptor, SslMethod, SslVerifyMode};
use openssl::x509::X509;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_openssl::SslStream;

use crate::{Authority, Identity, Port, http};

/// A request's headers by their names in lower case, and its first line under "".
pub type Head = BTreeMap<String, String>;

/// It ends when dropped.
pub struct Gateway {
    port: Port,
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    tls: SslAcceptor,
    target: SocketAddr,
    /// What an `Authorization` must begin with.
    admitted: Mutex<Vec<String>>,
    /// Refused to all, if a path has it.
    forbidden: Mutex<Option<String>>,
    seen: Mutex<Vec<Head>>,
}

impl Gateway {
    /// With `clients`, it takes only a certificate that they have signed. At first it admits no login.
    pub async fn start(
        target: SocketAddr,
        identity: &Identity,
        clients: Option<&Authority>,
    ) -> Result<Self> {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        tls.set_certificate(&*X509::from_pem(identity.certificate.as_bytes())?)?;
        tls.set_private_key(&*PKey::private_key_from_pem(identity.key.as_bytes())?)?;
        if let Some(clients) = clients {
            tls.cert_store_mut().add_cert(X509::from_pem(clients.certificate()?.as_bytes())?)?;
            tls.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
            tls.set_session_id_context(b"gateway")?;
        }
        let state = Arc::new(State {
            tls: tls.build(),
            target,
            admitted: Mutex::default(),
            forbidden: Mutex::default(),
            seen: Mutex::default(),
        });
        let port = Port::reserve()?;
        let (listener, serving) = (TcpListener::bind(port.address()).await?, state.clone());
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serving.clone().answer(stream));
            }
        });
        Ok(Self { port, state, task })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// From now on a request passes if its `Authorization` begins with one of these. "" lets all pass.
    pub fn admit(&self, logins: &[&str]) {
        *lock(&self.state.admitted) = logins.iter().map(|login| login.to_string()).collect();
    }

    /// From now on no request passes that has `part` in its path.
    pub fn forbid(&self, part: &str) {
        *lock(&self.state.forbidden) = Some(part.into());
    }

    /// The requests since the last call.
    pub fn take_seen(&self) -> Vec<Head> {
        std::mem::take(&mut lock(&self.state.seen))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    async fn answer(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        let mut stream = SslStream::new(Ssl::new(self.tls.context())?, stream)?;
        Pin::new(&mut stream).accept().await?;
        let mut lines = BufReader::new(&mut stream).lines();
        let first = lines.next_line().await?.context("no request")?;
        let mut head = Head::from([(String::new(), first.clone())]);
        while let Some((name, value)) =
            lines.next_line().await?.unwrap_or_default().split_once(": ")
        {
            head.insert(name.to_lowercase(), value.into());
        }
        let login = head.get("authorization").cloned().unwrap_or_default();
        lock(&self.seen).push(head);
        let is_admitted = lock(&self.admitted).iter().any(|start| login.starts_with(start));
        let is_forbidden = lock(&self.forbidden).as_ref().is_some_and(|part| first.contains(part));
        let (status, body) = match is_admitted {
            true if is_forbidden => (403, String::new()),
            true => http::get(self.target, first.split(' ').nth(1).context("no path")?).await?,
            // A careless server quotes what it was sent.
            false => (401, serde_json::json!({"error_code": 401, "message": login}).to_string()),
        };
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
        Ok(stream.shutdown().await?)
    }
}
