//! An OAuth 2 token endpoint over HTTPS, for one client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use openssl::base64::encode_block;
use openssl::pkey::PKey;
use openssl::ssl::{SslAcceptor, SslMethod};
use openssl::x509::X509;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::{DEADLINE, Identity, Port, unsigned_jwt};

/// Issues unsigned JWTs whose subject is the client. It ends when dropped.
pub struct TokenEndpoint {
    port: Port,
    issuer: Arc<Issuer>,
    task: JoinHandle<()>,
}

struct Issuer {
    tls: SslAcceptor,
    client: String,
    authorization: String,
    lifetime: Duration,
    granted: Mutex<Vec<String>>,
}

impl TokenEndpoint {
    pub async fn start(
        identity: &Identity,
        (client, secret): (&str, &str),
        lifetime: Duration,
    ) -> Result<Self> {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        tls.set_certificate(&*X509::from_pem(identity.certificate.as_bytes())?)?;
        tls.set_private_key(&*PKey::private_key_from_pem(identity.key.as_bytes())?)?;
        let issuer = Arc::new(Issuer {
            tls: tls.build(),
            client: client.into(),
            authorization: format!(
                "Basic {}",
                encode_block(format!("{client}:{secret}").as_bytes())
            ),
            lifetime,
            granted: Mutex::default(),
        });
        let port = Port::reserve()?;
        let (listener, serving) = (TcpListener::bind(port.address()).await?, issuer.clone());
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let issuer = serving.clone();
                spawn_blocking(move || issuer.answer(stream.into_std()?));
            }
        });
        Ok(Self { port, issuer, task })
    }

    pub fn url(&self) -> String {
        format!("https://{}/token", self.port.address())
    }

    /// The form of each request that was given a token.
    pub fn granted(&self) -> Vec<String> {
        self.issuer.granted.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drop for TokenEndpoint {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Issuer {
    fn answer(&self, stream: TcpStream) -> Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        let mut stream = BufReader::new(self.tls.accept(stream)?);
        let lines = stream.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let fields = || head.iter().filter_map(|line| line.split_once(": "));
        let header = |name| fields().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1);
        let mut form = vec![0; header("Content-Length").unwrap_or("0").parse()?];
        stream.read_exact(&mut form)?;

        let (status, body) = if header("Authorization") == Some(&self.authorization) {
            let mut granted = self.granted.lock().unwrap_or_else(PoisonError::into_inner);
            granted.push(String::from_utf8(form)?);
            ("200 OK", json!({"access_token": self.token(), "token_type": "Bearer"}))
        } else {
            ("401 Unauthorized", json!({"error": "invalid_client"}))
        };
        let body = body.to_string();
        let head = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        Ok(write!(stream.get_mut(), "HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}")?)
    }

    fn token(&self) -> String {
        let expiry = (jiff::Timestamp::now() + self.lifetime).as_second();
        unsigned_jwt(&json!({"sub": self.client, "exp": expiry}))
    }
}
