//! TLS to PostgreSQL, with libpq's meaning of each `sslmode`.

use std::{fmt, net::IpAddr, pin::Pin};

use openssl::{
    error::ErrorStack,
    hash::MessageDigest,
    nid::Nid,
    pkey::PKey,
    ssl::{
        Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode, SslRef, SslVerifyMode,
        SslVersion,
    },
    x509::{
        X509, X509VerifyResult,
        store::{X509Lookup, X509StoreBuilder},
        verify::{X509CheckFlags, X509VerifyFlags},
    },
};
use outbox_crds::{
    Problem, Reason, Secret, Secrets,
    spec::{TlsSpec, Verify},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_openssl::SslStream;

use super::{local, options::choose, raw_connection::RawConnection, uri::Keywords};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Disable,
    /// Also what `allow` is taken for: both connect either way.
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub(super) struct Tls {
    pub mode: Mode,
    /// Whether only the intended server can pass. Any public certificate would, by the system's roots alone.
    pub is_verified: bool,
    context: SslContext,
    sni: bool,
    direct: bool,
}

impl Tls {
    pub fn new(
        keywords: &mut Keywords,
        spec: Option<&TlsSpec>,
        secrets: &Secrets,
    ) -> std::result::Result<Self, Problem> {
        use Mode::*;
        let names = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
        let modes = [Disable, Prefer, Prefer, Require, VerifyCa, VerifyFull];
        let mut mode = choose(keywords, "sslmode", &names)?.map_or(Prefer, |index| modes[index]);
        let sni = choose(keywords, "sslsni", &["0", "1"])? != Some(0);
        let direct = choose(keywords, "sslnegotiation", &["postgres", "direct"])? == Some(1);
        let only_1_3 =
            choose(keywords, "ssl_min_protocol_version", &["TLSv1.2", "TLSv1.3"])? == Some(1);
        if keywords.get("sslrootcert").is_some_and(|path| path == "system") {
            keywords.remove("sslrootcert");
            mode = VerifyFull;
        }
        let mut file = |key| keywords.remove(key).map(|path| local::read(key, &path)).transpose();
        let mut roots = file("sslrootcert")?;
        let mut identity = file("sslcert")?.zip(file("sslkey")?.map(Secret::new));
        if let Some(spec) = spec {
            mode = mode.max(if spec.verify == Verify::Full { VerifyFull } else { VerifyCa });
            roots = secrets.authorities(&spec.ca)?.or(roots);
            let given = spec.client_certificate.as_ref().map(|source| secrets.identity(source));
            identity = given.transpose()?.or(identity);
        }

        let is_verified = mode == VerifyFull || (mode == VerifyCa && roots.is_some());
        let mut builder = SslContext::builder(SslMethod::tls_client()).map_err(failed)?;
        let oldest = if only_1_3 { SslVersion::TLS1_3 } else { SslVersion::TLS1_2 };
        builder.set_min_proto_version(Some(oldest)).map_err(failed)?;
        builder.set_alpn_protos(b"\x0apostgresql").map_err(failed)?;
        builder.set_read_ahead(true);
        builder.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        if mode >= VerifyCa || roots.is_some() {
            builder.set_verify(SslVerifyMode::PEER);
        }
        // Reading the system's roots takes tens of milliseconds, so it is done only where they count.
        if mode >= VerifyCa && roots.is_none() {
            builder.set_default_verify_paths().map_err(failed)?;
        }
        let unusable = |what: &str, error: String| {
            Problem::new(
                Reason::InvalidSecret,
                format!("{what} for PostgreSQL is unusable: {error}"),
            )
        };
        if let Some(roots) = roots {
            trust(&mut builder, &roots, keywords.remove("sslcrl"))
                .map_err(|error| unusable("the certificate authority", error))?;
        }
        if let Some((chain, key)) = identity {
            let passphrase = keywords.remove("sslpassword").unwrap_or_default();
            present(&mut builder, &chain, &key, &passphrase)
                .map_err(|error| unusable("the client certificate", error))?;
        }
        let mode = if direct { mode.max(Require) } else { mode };
        Ok(Self { mode, is_verified, context: builder.build(), sni, direct })
    }

    /// The connection, encrypted if the server can, and then with the data for channel binding.
    pub async fn negotiate(
        &self,
        mut tcp: TcpStream,
        host: &str,
    ) -> Result<(RawConnection, Option<Vec<u8>>)> {
        if !self.direct {
            let mut request = bytes::BytesMut::new();
            postgres_protocol::message::frontend::ssl_request(&mut request);
            tcp.write_all(&request).await?;
            // One byte only: what followed it would be taken as sent over TLS.
            match tcp.read_u8().await? {
                b'S' => {}
                b'N' if self.mode < Mode::Require => return Ok((RawConnection::new(tcp), None)),
                b'N' => return Err(failed("the server does not offer it").into()),
                _ => {
                    return Err(std::io::Error::other(
                        "the server is not PostgreSQL, or is overloaded",
                    )
                    .into());
                }
            }
        }
        // OpenSSL would make two system calls for each record, and the server sends one for each message.
        let tcp = BufReader::with_capacity(64 << 10, tcp);
        let mut stream = self.ssl(host).and_then(|ssl| SslStream::new(ssl, tcp)).map_err(failed)?;
        if let Err(error) = Pin::new(&mut stream).connect().await {
            return Err(match stream.ssl().verify_result() {
                X509VerifyResult::OK => failed(error),
                refusal => failed(format_args!("the server's certificate was refused: {refusal}")),
            }
            .into());
        }
        let binding = end_point(stream.ssl());
        Ok((RawConnection::new(stream), binding))
    }

    fn ssl(&self, host: &str) -> std::result::Result<Ssl, ErrorStack> {
        let (mut ssl, address) = (Ssl::new(&self.context)?, host.parse::<IpAddr>());
        if self.sni && address.is_err() {
            ssl.set_hostname(host)?;
        }
        if self.mode == Mode::VerifyFull {
            let expected = ssl.param_mut();
            expected.set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
            match address {
                Ok(address) => expected.set_ip(address)?,
                Err(_) => expected.set_host(host)?,
            }
        }
        Ok(ssl)
    }
}

fn failed(why: impl fmt::Display) -> Problem {
    Problem::new(Reason::DatabaseTlsFailed, format!("TLS failed: {why}"))
}

fn certificates(pem: &str) -> std::result::Result<Vec<X509>, String> {
    let found = X509::stack_from_pem(pem.as_bytes()).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| "it holds no certificate in PEM".into())
}

fn trust(
    builder: &mut SslContextBuilder,
    roots: &str,
    revoked: Option<String>,
) -> std::result::Result<(), String> {
    let roots = certificates(roots)?;
    let store = || {
        let mut store = X509StoreBuilder::new()?;
        roots.into_iter().try_for_each(|root| store.add_cert(root))?;
        if let Some(path) = revoked {
            store.add_lookup(X509Lookup::file())?.load_crl_file(path, SslFiletype::PEM)?;
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        Ok(store.build())
    };
    builder.set_cert_store(store().map_err(|error: ErrorStack| error.to_string())?);
    Ok(())
}

fn present(
    builder: &mut SslContextBuilder,
    chain: &str,
    key: &Secret,
    passphrase: &str,
) -> std::result::Result<(), String> {
    let key = PKey::private_key_from_pem_passphrase(key.expose().as_bytes(), passphrase.as_bytes())
        .map_err(|_| "its key is not a private key in PEM, or is encrypted")?;
    for (index, certificate) in certificates(chain)?.into_iter().enumerate() {
        let added = match index {
            0 => builder.set_certificate(&certificate),
            _ => builder.add_extra_chain_cert(certificate),
        };
        added.map_err(|error| error.to_string())?;
    }
    (builder.set_private_key(&key).and_then(|()| builder.check_private_key()))
        .map_err(|_| "its key belongs to another certificate".into())
}

/// `tls-server-end-point` of RFC 5929.
fn end_point(ssl: &SslRef) -> Option<Vec<u8>> {
    let certificate = ssl.peer_certificate()?;
    let digest =
        match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
            Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
            other => MessageDigest::from_nid(other)?,
        };
    Some(certificate.digest(digest).ok()?.to_vec())
}
