//! A broker with an authorizer, and a listener for each way of securing a connection.

use std::net::TcpStream;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use openssl::ssl::{SslConnector, SslMethod, SslVerifyMode};
use openssl::x509::X509;
use rdkafka::admin::{AdminOptions, AlterConfig, ResourceSpecifier};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::lane::{Lanes, Route};
use super::{Broker, Kafka, Lane};
use crate::process::run;
use crate::{Authority, DEADLINE, Identity, Scratch, eventually, host, tools};

/// What a listener asks of its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Open,
    Tls,
    /// TLS, with a certificate for another host.
    Misnamed,
    /// TLS, for the one test that [replaces the certificate](SecuredKafka::present).
    Renewable,
    MutualTls,
    /// Every mechanism, over TLS.
    SaslTls,
    SaslPlaintext,
}

impl Door {
    pub(super) fn protocol(self) -> &'static str {
        match self {
            Self::Open => "PLAINTEXT",
            Self::Tls | Self::Misnamed | Self::Renewable | Self::MutualTls => "SSL",
            Self::SaslTls => "SASL_SSL",
            Self::SaslPlaintext => "SASL_PLAINTEXT",
        }
    }
}

const DOORS: [Door; 8] = {
    use Door::*;
    [Tls, Misnamed, Renewable, MutualTls, SaslTls, SaslTls, SaslTls, SaslPlaintext]
};

/// Whoever has not logged in is ANONYMOUS, as the harness and the controller are.
const SETTINGS: &str = "\
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
ssl.keystore.type=PEM
ssl.truststore.type=PEM
ssl.truststore.location=clients.pem
";

/// The user `shop` logs in with [`PASSWORD`](Self::PASSWORD) by PLAIN or SCRAM, with a certificate
/// from [`clients_ca`](Self::clients_ca), or with a token. It and `shop-1` may write to `events.*`,
/// and nothing else. `stranger` has the same password by PLAIN, and no ACL.
pub struct SecuredKafka {
    kafka: Kafka,
    /// Signed the listeners' certificates.
    pub cluster_ca: Authority,
    pub clients_ca: Authority,
}

impl SecuredKafka {
    pub const PASSWORD: &str = "kafka-s3cret";

    /// The one that this process's tests share.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<Result<SecuredKafka>> = OnceCell::const_new();
        let started = SHARED.get_or_init(Self::start).await.as_ref();
        started.map_err(|error| anyhow!("the secured broker did not start: {error:#}"))
    }

    async fn start() -> Result<Self> {
        let (cluster_ca, clients_ca) = (Authority::new("cluster")?, Authority::new("clients")?);
        let (lanes, scratch) = (Lanes::reserve(&DOORS)?, Scratch::new("kafka")?);
        scratch.write("clients.pem", clients_ca.certificate()?)?;
        scratch.write("right.pem", keystore(&cluster_ca.server(&[&host().to_string()])?))?;
        scratch.write("misnamed.pem", keystore(&cluster_ca.server(&["other.test"])?))?;
        let settings: String = lanes.routes().iter().map(listener).collect();
        let broker = Broker::start_with(lanes, scratch, &(settings + SETTINGS)).await?;
        let this = Self {
            kafka: Kafka { broker: Arc::new(broker), others: Vec::new() },
            cluster_ca,
            clients_ca,
        };
        tokio::try_join!(
            this.allow(&["shop", "shop-1", "CN=shop"], "Write", "events."),
            this.add_user("shop", "SCRAM-SHA-256", Self::PASSWORD),
            this.add_user("shop", "SCRAM-SHA-512", Self::PASSWORD),
        )?;
        Ok(this)
    }

    /// The same broker through its direct listener, where anything is allowed.
    pub fn direct(&self) -> Kafka {
        self.kafka.share()
    }

    /// Leases a path to a listener of this kind.
    pub async fn door(&self, door: Door) -> Result<Lane> {
        self.broker.lanes().lease(door).await
    }

    /// Allows an operation on the topics whose names start with `prefix`.
    pub async fn allow(&self, users: &[&str], operation: &str, prefix: &str) -> Result<()> {
        self.allow_on("--topic", users, operation, prefix).await
    }

    /// The same for another `kind` of resource, as Kafka's tool names it: `--group`.
    pub async fn allow_on(
        &self,
        kind: &str,
        users: &[&str],
        operation: &str,
        prefix: &str,
    ) -> Result<()> {
        let principals = users.iter().map(|user| format!("--allow-principal=User:{user}"));
        let rule = ["--add", "--operation", operation, kind, prefix];
        let rule = rule.into_iter().chain(["--resource-pattern-type=prefixed"]);
        self.tool("AclCommand", rule.map(String::from).chain(principals)).await
    }

    pub async fn add_user(&self, user: &str, mechanism: &str, password: &str) -> Result<()> {
        self.alter_user(user, format!("--add-config={mechanism}=[password={password}]")).await
    }

    /// Its open connections stay open.
    pub async fn remove_user(&self, user: &str, mechanism: &str) -> Result<()> {
        self.alter_user(user, format!("--delete-config={mechanism}")).await
    }

    /// Has a lane's listener show another certificate to new connections.
    pub async fn present(&self, lane: &Lane, identity: &Identity) -> Result<()> {
        let file = self.broker.scratch().write("renewed.pem", keystore(identity))?;
        let (name, file) = (prefix(&lane.name) + "ssl.keystore.location", file.to_string_lossy());
        let request = AlterConfig::new(ResourceSpecifier::Broker(0)).set(&name, &file);
        for outcome in self.admin()?.alter_configs([&request], &AdminOptions::new()).await? {
            outcome.map_err(|(_, code)| anyhow!("setting {name}: {code}"))?;
        }
        // The broker answers before it has loaded the file.
        let wanted = X509::from_pem(identity.certificate.as_bytes())?;
        eventually("the listener shows the new certificate", DEADLINE, || async {
            let address = lane.bootstrap();
            let shown = spawn_blocking(move || certificate_at(&address)).await??;
            ensure!(shown.as_ref() == Some(&wanted), "it shows another");
            Ok(())
        })
        .await
    }

    async fn alter_user(&self, user: &str, change: String) -> Result<()> {
        self.tool("ConfigCommand", ["--alter".into(), format!("--user={user}"), change]).await
    }

    async fn tool(&self, class: &str, arguments: impl IntoIterator<Item = String>) -> Result<()> {
        let mut command = tools::kafka().await?;
        command.arg(format!("org.apache.kafka.tools.{class}"));
        run(command.args(["--bootstrap-server", &self.bootstrap()]).args(arguments)).await.map(drop)
    }
}

/// A TLS listener with no proxy before it.
pub struct TlsListener {
    pub bootstrap: String,
    pub authority: Authority,
    pub identity: Identity,
}

impl Kafka {
    /// A private broker with no authorizer, which frees a deleted topic's disk at once.
    pub async fn with_tls() -> Result<(Self, TlsListener)> {
        let (authority, scratch) = (Authority::new("cluster")?, Scratch::new("kafka")?);
        let identity = authority.server(&[&host().to_string()])?;
        let lanes =
            Lanes::first_direct(&[Door::Tls, Door::Open, Door::Open, Door::Open, Door::Open])?;
        scratch.write("right.pem", keystore(&identity))?;
        let route = &lanes.routes()[0];
        let bootstrap = route.inner.address().to_string();
        let settings = listener(route) + "ssl.keystore.type=PEM\nlog.segment.delete.delay.ms=100\n";
        let broker = Arc::new(Broker::start_with(lanes, scratch, &settings).await?);
        Ok((Self { broker, others: Vec::new() }, TlsListener { bootstrap, authority, identity }))
    }
}

impl Deref for SecuredKafka {
    type Target = Kafka;

    fn deref(&self) -> &Kafka {
        &self.kafka
    }
}

fn certificate_at(address: &str) -> Result<Option<X509>> {
    let mut connector = SslConnector::builder(SslMethod::tls_client())?;
    connector.set_verify(SslVerifyMode::NONE);
    let stream = connector.build().connect("kafka", TcpStream::connect(address)?)?;
    Ok(stream.ssl().peer_certificate())
}

pub(super) fn keystore(identity: &Identity) -> String {
    format!("{}{}", identity.key, identity.certificate)
}

pub(super) fn prefix(listener: &str) -> String {
    format!("listener.name.{}.", listener.to_lowercase())
}

/// The properties of one listener.
fn listener(Route { name, door, .. }: &Route) -> String {
    let certificate = if *door == Door::Misnamed { "misnamed" } else { "right" };
    let mut lines = vec![format!("ssl.keystore.location={certificate}.pem")];
    if *door == Door::MutualTls {
        lines.push("ssl.client.auth=required".into());
    }
    if door.protocol().starts_with("SASL") {
        let login = |mechanism, module, options: &str| {
            let module = format!("org.apache.kafka.common.security.{module}LoginModule");
            format!("{mechanism}.sasl.jaas.config={module} required {options};")
        };
        let users = format!(r#"user_shop="{0}" user_stranger="{0}""#, SecuredKafka::PASSWORD);
        lines.extend([
            "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER".into(),
            login("plain", "plain.Plain", &users),
            login("scram-sha-256", "scram.Scram", ""),
            login("scram-sha-512", "scram.Scram", ""),
            // Kafka's own validator for unsigned tokens, which checks subject and expiry.
            login(
                "oauthbearer",
                "oauthbearer.OAuthBearer",
                r#"unsecuredLoginStringClaim_sub="broker""#,
            ),
        ]);
    }
    lines.iter().map(|line| format!("{}{line}\n", prefix(name))).collect()
}
