//! TLS, a password and a token for the registry.

use std::time::Duration;

use openssl::base64::encode_block;
use outbox_crds::Reason;

use super::*;
use crate::secured::secret;
use crate::verify::{EVER, counts};

fn basic(password: &str) -> String {
    format!("Basic {}", encode_block(format!("shop:{password}").as_bytes()))
}

#[tokio::test]
async fn a_password_goes_only_to_the_trusted_server_and_is_rotated() -> Result<()> {
    let (mut stage, registry) = Stage::encoding().await?;
    let (authority, stranger) = (Authority::new("registry")?, Authority::new("stranger")?);
    let (server, client) = (authority.server(&[&host().to_string()])?, authority.client("shop")?);
    let gateway = Gateway::start(registry.address(), &server, Some(&authority)).await?;
    gateway.admit(&[&basic("first-s3cret")]);
    stage.reach_registry("https", gateway.address());
    stage.spec(json!({"kafka": {"schemaRegistry": {
        "username": {"value": "shop"},
        "password": secret("registry", "password"),
        "tls": {"ca": [{"secretName": "registry"}], "clientCertificate": {"secretName": "registry"}},
    }}}));
    stage.secret("registry", &[("password", "wrong-s3cret"), ("ca.crt", &stranger.certificate()?)]);
    stage.secret("registry", &[("tls.crt", &client.certificate), ("tls.key", &client.key)]);
    stage.register(&[]).await?;
    let relay = stage.stream().await?;

    stage.emit(json!({"n": 1})).await?;
    assert_names(
        &relay.stopped_by(Reason::RegistryUnreachable).await?,
        "certificate verify failed",
    );
    assert!(gateway.take_seen().is_empty());
    relay.set_secret("registry", "ca.crt", &authority.certificate()?)?;
    assert_names(&relay.stopped_by(Reason::RegistryDenied).await?, "401");
    relay.set_secret("registry", "password", "first-s3cret")?;
    stage.nth_record(1).await?;

    // The Secret changes before the registry takes the new password.
    relay.set_secret("registry", "password", "second-s3cret")?;
    relay.logged("do not work yet, so the old connections stay: the schema registry").await?;
    gateway.admit(&[&basic("second-s3cret")]);
    stage.register(&[note()]).await?;
    stage.emit(json!({"n": 2, "note": "new"})).await?;
    stage.nth_record(2).await?;

    assert!(gateway.take_seen().iter().all(|head| head[""].starts_with("GET ")));
    let log = relay.log();
    assert!(!log.contains("s3cret") && !log.contains(&basic("wrong-s3cret")));
    Ok(())
}

#[tokio::test]
async fn the_token_of_the_pipeline_goes_only_to_a_verified_registry_that_asks_for_one() -> Result<()>
{
    let ((mut stage, broker, _lane), registry) =
        tokio::try_join!(Stage::secured(Door::SaslTls), Registry::shared())?;
    stage.trust_kafka(&broker.cluster_ca)?;
    let authority = Authority::new("login")?;
    let server = authority.server(&[&host().to_string()])?;
    let endpoint =
        TokenEndpoint::start(&server, ("shop", "oauth-s3cret"), Duration::from_secs(600)).await?;
    let gateway =
        Gateway::start(registry.address(), &authority.server(&["elsewhere"])?, None).await?;
    let trust = json!([{"secretName": "oauth"}]);
    stage.secret("oauth", &[("secret", "oauth-s3cret"), ("ca.crt", &authority.certificate()?)]);
    stage.reach_registry("https", gateway.address());
    stage.spec(json!({"record": {"schema": {}}, "kafka": {
        "schemaRegistry": {"tls": {"ca": trust}},
        "sasl": {"mechanism": "OAUTHBEARER", "oauth": {
            "tokenEndpoint": endpoint.url(),
            "clientId": {"value": "shop"},
            "clientSecret": secret("oauth", "secret"),
            "extensions": {"logicalCluster": "lkc-1", "identityPoolId": "pool-1"},
            "ca": trust,
        }},
    }}));
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "certificate verify failed");

    stage.spec(json!({"kafka": {"schemaRegistry": {"tls": {"verify": "Ca"}}}}));
    gateway.admit(&[""]);
    stage.register(&[]).await?;
    let relay = stage.stream().await?;
    stage.emit(json!({"n": 1})).await?;
    stage.nth_record(1).await?;
    assert!(gateway.take_seen().iter().all(|head| !head.contains_key("authorization")));

    gateway.admit(&["Bearer ey"]);
    stage.register(&[note()]).await?;
    stage.emit(json!({"n": 2, "note": "new"})).await?;
    stage.nth_record(2).await?;
    let head = gateway.take_seen().pop().context("no request")?;
    assert_eq!(
        [&head["target-sr-cluster"], &head["confluent-identity-pool-id"]],
        ["lkc-1", "pool-1"]
    );
    assert!(!relay.log().contains(&head["authorization"]["Bearer ".len()..]));
    Ok(())
}

#[tokio::test]
async fn a_gateway_need_not_list_the_types_and_verify_asks_within_the_context() -> Result<()> {
    let (mut stage, registry) = Stage::encoding().await?;
    let authority = Authority::new("registry")?;
    let gateway =
        Gateway::start(registry.address(), &authority.server(&[&host().to_string()])?, None)
            .await?;
    gateway.admit(&[""]);
    gateway.forbid("/schemas/types");
    stage.reach_registry("https", gateway.address());
    stage.secret("registry", &[("ca.crt", &authority.certificate()?)]);
    stage.spec(json!({
        "record": {"schema": {"subject": ":.shop:$(aggregate_type)"}},
        "kafka": {"schemaRegistry": {"tls": {"ca": [{"secretName": "registry"}]}}},
    }));
    let subject = format!(":.shop:{}", stage.outbox.aggregate_type);
    let id = registry.register(&subject, ("AVRO", &order(&subject, &[])), &[]).await?;
    let _relay = stage.stream().await?;
    stage.emit(json!({"n": 1})).await?;
    stage.nth_record(1).await?;
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "fit version 1");

    assert_eq!(counts(&stage.verify(&[EVER]).await?), "matched 1");
    let request = format!("/schemas/ids/{id}?subject=%3A.shop%3A ");
    assert!(gateway.take_seen().iter().any(|head| head[""].contains(&request)));
    Ok(())
}
