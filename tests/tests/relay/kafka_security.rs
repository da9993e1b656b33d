//! TLS, SASL and ACLs towards Kafka. Each refusal shows its reason, and heals once mended.

use std::time::Duration;

use anyhow::{Result, ensure};
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::{secured::secret, stage::*};

const PASSWORD: &str = SecuredKafka::PASSWORD;

#[tokio::test]
async fn a_broker_is_trusted_only_once_its_authority_is() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::Tls).await?;
    stage.spec(json!({"kafka": {"tls": {}}}));
    let by_system_roots = stage.manifest.clone();
    stage.trust_kafka(&broker.clients_ca)?;
    stage.secret("kafka-ca", &[("ca.crt", "not a certificate")]);

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::InvalidSecret).await?, "not in PEM");
    relay.set_secret("kafka-ca", "ca.crt", &broker.clients_ca.certificate()?)?;
    let (message, checked) =
        tokio::try_join!(relay.stopped_by(Reason::KafkaTlsFailed), Relay::check(&by_system_roots))?;
    assert_names(&message, "is not trusted");
    assert_names(&checked.stdout, "KafkaTlsFailed");

    relay.set_secret("kafka-ca", "ca.crt", &broker.cluster_ca.certificate()?)?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_certificate_for_another_name_passes_only_with_verify_ca() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::Misnamed).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.start()?.stopped_by(Reason::KafkaTlsFailed).await?;

    stage.spec(json!({"kafka": {"tls": {"verify": "Ca"}}}));
    stage.trust_kafka(&broker.clients_ca)?;
    let relay = stage.start()?;
    relay.stopped_by(Reason::KafkaTlsFailed).await?;

    relay.set_secret("kafka-ca", "ca.crt", &broker.cluster_ca.certificate()?)?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn mutual_tls_takes_only_a_certificate_that_the_broker_trusts() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::MutualTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.spec(json!({"kafka": {"tls": {"clientCertificate": {"secretName": "me"}}}}));
    let untrusted = broker.cluster_ca.client("shop")?;
    stage.secret("me", &[("tls.crt", &untrusted.certificate), ("tls.key", &untrusted.key)]);

    let relay = stage.start()?;
    relay.stopped_by(Reason::KafkaTlsFailed).await?;

    let trusted = broker.clients_ca.client("shop")?;
    relay.set_secret("me", "tls.crt", &trusted.certificate)?;
    relay.stopped_by(Reason::InvalidSecret).await?;
    relay.set_secret("me", "tls.key", &trusted.key)?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn each_password_mechanism_refuses_a_wrong_password_and_takes_the_right_one() -> Result<()> {
    let scenario = async |door, mechanism| {
        let (mut stage, broker, _lane) = Stage::secured(door).await?;
        if door == Door::SaslTls {
            stage.trust_kafka(&broker.cluster_ca)?;
        }
        stage.log_in_to_kafka(mechanism, "shop", "wrong");

        let relay = stage.start()?;
        assert_names(&relay.stopped_by(Reason::KafkaDenied).await?, "kafka.sasl");
        stage.write(10).await?;
        relay.set_secret("kafka-user", "password", &format!("{PASSWORD}\n"))?;
        stage.flows(&relay).await?.exactly_once()
    };
    tokio::try_join!(
        scenario(Door::SaslTls, "PLAIN"),
        scenario(Door::SaslPlaintext, "SCRAM-SHA-256"),
        scenario(Door::SaslTls, "SCRAM-SHA-512"),
    )
    .map(drop)
}

#[tokio::test]
async fn tokens_come_from_a_trusted_endpoint_and_are_renewed() -> Result<()> {
    let (mut stage, broker, lane) = Stage::secured(Door::SaslTls).await?;
    let authority = Authority::new("login")?;
    let identity = authority.server(&[&host().to_string()])?;
    let lifetime = Duration::from_secs(5);
    let endpoint = TokenEndpoint::start(&identity, ("shop", "oauth-s3cret"), lifetime).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.spec(json!({"kafka": {"sasl": {"mechanism": "OAUTHBEARER", "oauth": {
        "tokenEndpoint": endpoint.url(),
        "clientId": {"value": "shop"},
        "clientSecret": secret("oauth", "secret"),
        "scope": "kafka a&b",
        "ca": [{"secretName": "oauth"}],
    }}}}));
    let untrusting = broker.cluster_ca.certificate()?;
    stage.secret("oauth", &[("secret", "wrong-s3cret"), ("ca.crt", &untrusting)]);

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::KafkaDenied).await?, "certificate");
    relay.set_secret("oauth", "ca.crt", &authority.certificate()?)?;
    relay.logged("invalid_client").await?;
    relay.set_secret("oauth", "secret", "oauth-s3cret")?;
    stage.flows(&relay).await?;

    // By the second renewal, the token that the connection was made with has expired.
    let issued = endpoint.granted().len();
    eventually("the token is renewed twice", DEADLINE, || async {
        ensure!(endpoint.granted().len() >= issued + 2, "not yet");
        Ok(())
    })
    .await?;
    lane.cut();
    let report = stage.flows(&relay).await?;
    assert_eq!(endpoint.granted()[0], "grant_type=client_credentials&scope=kafka%20a%26b");
    assert!(!relay.log().contains("s3cret"));
    report.exactly_once()
}

#[tokio::test]
async fn a_topic_that_may_not_be_written_holds_its_events_until_it_may() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("PLAIN", "stranger", PASSWORD);
    let topic = stage.outbox.topic();
    // With no right to write to any topic, Kafka would refuse the producer itself.
    broker.allow(&["stranger"], "Write", "elsewhere").await?;

    let relay = stage.stream().await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::KafkaDenied).await?, &topic);
    assert_eq!(stage.kafka.count(&topic).await?, 0);

    broker.allow(&["stranger"], "Write", &topic).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_user_with_no_acl_at_all_is_denied_until_it_has_one() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::MutualTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.spec(json!({"kafka": {"tls": {"clientCertificate": {"secretName": "me"}}}}));
    let Identity { certificate, key } = broker.clients_ca.client("newcomer")?;
    stage.secret("me", &[("tls.crt", &certificate), ("tls.key", &key)]);

    let relay = stage.start()?;
    stage.postgres.until(&slot_is("true")).await?;
    stage.write(10).await?;
    relay.stopped_by(Reason::KafkaDenied).await?;

    broker.allow(&["CN=newcomer"], "Write", &stage.outbox.topic()).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn records_are_compressed_as_asked_beside_every_other_setting() -> Result<()> {
    let (postgres, kafka) =
        tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::shared())?;
    let mut stage = Stage::on(postgres, kafka, Table::Own).await?;
    // Each event fits only when compressed.
    stage.kafka.create_topic(&stage.outbox.topic(), 3, &[("max.message.bytes", "10000")]).await?;
    stage.spec(json!({"kafka": {"producer": {
        "compression.type": "zstd",
        "client.id": "shop",
        "linger.ms": 500,
        "batch.size": 1_000_000,
        "batch.num.messages": 20_000,
        "request.timeout.ms": 300_000,
        "connections.max.idle.ms": 180_000,
        "metadata.max.age.ms": 10_000,
        "socket.send.buffer.bytes": 4_194_304,
    }}}));

    let relay = stage.stream().await?;
    stage.write_padded(10, 50_000).await?;
    stage.flows(&relay).await?.exactly_once()
}
