//! TLS to PostgreSQL. The server lets the pipeline's role in no other way, on either kind of connection.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// A server with a certificate for `name`, and a pipeline that trusts its authority.
async fn stage(authority: &Authority, name: &str, method: &str) -> Result<Stage> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.postgres.enable_tls(&authority.server(&[name])?, authority).await?;
    stage.postgres.set_hba(&format!("hostssl all app all {method}")).await?;
    stage.spec(json!({"postgres": {"tls": {"ca": [{"secretName": "ca"}]}}}));
    stage.manifest = stage.manifest.secret("ca", "ca.crt", &authority.certificate()?);
    Ok(stage)
}

#[tokio::test]
async fn a_server_is_trusted_only_once_its_authority_is() -> Result<()> {
    let authority = Authority::new("real")?;
    let mut stage = stage(&authority, &host().to_string(), "scram-sha-256").await?;
    stage.manifest =
        stage.manifest.secret("ca", "ca.crt", &Authority::new("other")?.certificate()?);
    // The stricter of the URI and the spec wins.
    stage.set_uri(&format!("{}?sslmode=require&channel_binding=require", stage.postgres.uri()));

    let relay = stage.start()?;
    relay.stopped_by(Reason::DatabaseTlsFailed).await?;

    relay.set_secret("ca", "ca-2027.crt", &authority.certificate()?)?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_certificate_for_another_name_passes_only_with_verify_ca() -> Result<()> {
    let mut stage = stage(&Authority::new("real")?, "other.test", "scram-sha-256").await?;
    stage.start()?.stopped_by(Reason::DatabaseTlsFailed).await?;

    stage.spec(json!({"postgres": {"tls": {"verify": "Ca"}}}));
    stage.set_uri(&format!("{}?sslmode=verify-full", stage.postgres.uri()));
    stage.start()?.stopped_by(Reason::DatabaseTlsFailed).await?;

    stage.set_uri(&stage.postgres.uri());
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn a_client_certificate_logs_in_with_no_password() -> Result<()> {
    let authority = Authority::new("real")?;
    let mut stage = stage(&authority, &host().to_string(), "cert").await?;
    stage.set_uri(&format!("postgresql://app@{}/app", stage.postgres.address()));
    stage.start()?.stopped_by(Reason::AuthenticationFailed).await?;

    let Identity { certificate, key } = authority.client("app")?;
    stage.spec(json!({"postgres": {"tls": {"clientCertificate": {"secretName": "app"}}}}));
    stage.manifest =
        stage.manifest.secret("app", "tls.crt", &certificate).secret("app", "tls.key", &key);
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn a_server_without_tls_is_refused_when_the_spec_asks_for_it() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"postgres": {"tls": {}}}));
    stage.set_uri(&format!("{}?sslmode=disable", stage.postgres.uri()));

    stage.start()?.stopped_by(Reason::DatabaseTlsFailed).await?;
    assert!(stage.postgres.value::<bool>("SELECT to_regclass('outbox_events') IS NULL").await?);
    Ok(())
}

#[tokio::test]
async fn a_server_that_would_not_bind_the_channel_is_given_no_password() -> Result<()> {
    let mut stage = stage(&Authority::new("real")?, &host().to_string(), "password").await?;
    stage.set_uri(&format!("{}?channel_binding=require", stage.postgres.uri()));

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::AuthenticationFailed).await?, "channel_binding");

    stage.postgres.set_hba("hostssl all app all scram-sha-256").await?;
    stage.flows(&relay).await?.exactly_once()
}
