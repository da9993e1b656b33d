//! A broker that takes only tokens, over TLS, and ends each session when its token expires.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;

use super::lane::Lanes;
use super::secured::{keystore, prefix};
use super::{Broker, Door, Kafka, Lane};
use crate::process::run;
use crate::{Authority, Cloud, Scratch, cache, host, node, tools};

const VALIDATOR: &str = include_str!("../../cloud/TokenValidator.java");

pub struct ValidatingKafka {
    kafka: Kafka,
    /// Signed the listeners' certificate.
    pub authority: Authority,
}

impl ValidatingKafka {
    /// Takes the tokens of MSK, Event Hubs, Google and Confluent Cloud, as any [`Cloud`] issues them.
    pub async fn for_clouds(checker: &Cloud) -> Result<Self> {
        let options = format!(r#"checker="{}""#, checker.checker());
        Self::start(&compiled_validator().await?, "TokenValidator", &options, 8).await
    }

    /// Takes the tokens of the node's Kubernetes for the audience `kafka`, with Strimzi's validator.
    /// It reads the API server's keys with `token`.
    pub async fn for_kubernetes(token: &Path) -> Result<Self> {
        let options = [
            ("oauth.valid.issuer.uri", "https://kubernetes.default.svc".into()),
            ("oauth.jwks.endpoint.uri", format!("https://{}:6443/openid/v1/jwks", host())),
            ("oauth.server.bearer.token.location", token.display().to_string()),
            (
                "oauth.ssl.truststore.location",
                node::directory()?.join("ca.crt").display().to_string(),
            ),
            ("oauth.ssl.truststore.type", "PEM".into()),
            ("oauth.custom.claim.check", "@.aud anyof ['kafka']".into()),
            ("oauth.username.claim", "sub".into()),
            ("oauth.check.access.token.type", "false".into()),
            ("oauth.include.accept.header", "false".into()),
        ];
        let options = options.map(|(name, value): (_, String)| format!(r#"{name}="{value}""#));
        let class = "io.strimzi.kafka.oauth.server.JaasServerOauthValidatorCallbackHandler";
        Self::start(&strimzi().await?, class, &options.join(" "), 1).await
    }

    async fn start(plugins: &Path, class: &str, options: &str, lanes: usize) -> Result<Self> {
        let (authority, scratch) = (Authority::new("cluster")?, Scratch::new("kafka")?);
        scratch.write("right.pem", keystore(&authority.server(&[&host().to_string()])?))?;
        symlink(plugins, scratch.join(tools::KAFKA_PLUGINS))?;
        let lanes = Lanes::reserve(&vec![Door::SaslTls; lanes])?;
        let module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule";
        let lines = [
            "ssl.keystore.location=right.pem".into(),
            "sasl.enabled.mechanisms=OAUTHBEARER".into(),
            "oauthbearer.connections.max.reauth.ms=3600000".into(),
            format!("oauthbearer.sasl.server.callback.handler.class={class}"),
            format!(
                r#"oauthbearer.sasl.jaas.config={module} required unsecuredLoginStringClaim_sub="broker" {options};"#
            ),
        ];
        let mut settings = String::from("ssl.keystore.type=PEM\nauto.create.topics.enable=false\n");
        for route in lanes.routes() {
            settings.extend(lines.iter().map(|line| format!("{}{line}\n", prefix(&route.name))));
        }
        let broker = Arc::new(Broker::start_with(lanes, scratch, &settings).await?);
        Ok(Self { kafka: Kafka { broker, others: Vec::new() }, authority })
    }

    /// The same broker through its direct listener, which asks for no login.
    pub fn direct(&self) -> Kafka {
        self.kafka.share()
    }

    pub async fn door(&self) -> Result<Lane> {
        self.kafka.broker.lanes().lease(Door::SaslTls).await
    }
}

/// The directory of Strimzi's validator, less the libraries that the broker has too.
pub(crate) async fn strimzi() -> Result<PathBuf> {
    let validator = ("io.strimzi", "kafka-oauth-server", "0.18.1");
    let options = ["-DexcludeGroupIds=com.fasterxml.jackson.core,org.slf4j"];
    Ok(tools::maven("strimzi-oauth", &[validator], &options).await?.join("libs"))
}

/// Any warning of the compiler is an error.
async fn compiled_validator() -> Result<PathBuf> {
    let (java, libraries) = (tools::java().await?, tools::kafka_libraries().await?);
    cache::entry("token-validator", VALIDATOR, |directory| async move {
        std::fs::write(directory.join("TokenValidator.java"), VALIDATOR)?;
        let mut javac = Command::new(java.join("lib/jvm/bin/javac"));
        javac.current_dir(directory).args(["-Xlint:all,-path", "-Werror", "-proc:none", "-cp"]);
        run(javac.arg(libraries.join("*")).arg("TokenValidator.java")).await.map(drop)
    })
    .await
}
